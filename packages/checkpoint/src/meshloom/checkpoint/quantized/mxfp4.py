"""MXFP4, as gpt-oss is published: 4-bit floats, with a power of two for each 32 of them."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from meshloom.checkpoint.quantized.method import Dequantized, Method, PackedTensors, covering
from meshloom.core import api

BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Mxfp4(Method):
    """`NAME_blocks` is [experts, outputs, blocks, 16], and `NAME` is [experts, inputs, outputs]."""

    fits_bfloat16: ClassVar[bool] = True

    def dequantize(self, packed: PackedTensors) -> dict[str, Dequantized]:
        plain = {}
        for key in packed.stems("_blocks", "_scales"):
            codes = packed.take(f"{key}_blocks", [torch.uint8], (None, None, None, BLOCK // 2))
            scales = packed.take(f"{key}_scales", [torch.uint8], codes.shape[:-1])
            experts, outputs, blocks = scales.shape
            shape, read = (experts, blocks * BLOCK, outputs), partial(_read, codes, scales)
            plain[key] = Dequantized(shape, read, packed.name(key), torch.bfloat16)
        return plain


def _read(codes: api.LazyTensor, scales: api.LazyTensor, box: api.Box) -> Tensor:
    experts, inputs, outputs = box
    blocks, within = covering(inputs, BLOCK)
    values = unpack_e2m1(codes.read((experts, outputs, blocks, slice(0, BLOCK // 2))))
    values *= unpack_e8m0(scales.read((experts, outputs, blocks))).unsqueeze(-1)
    return values.flatten(2)[..., within].mT


def unpack_e2m1(data: Tensor) -> Tensor:
    """Two 4-bit floats from each byte, the low one first, in fp32."""
    levels = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=data.device)
    data = data.view(torch.uint8)
    return levels[torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).int()]


def unpack_e8m0(data: Tensor) -> Tensor:
    """2 ** (byte - 127) in fp32, and NaN for 255."""
    return data.view(torch.float8_e8m0fnu).float()
