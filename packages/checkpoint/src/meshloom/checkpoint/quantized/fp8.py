"""Block FP8, as DeepSeek and Qwen publish it: 8-bit floats, with a scale for each block."""

import math
from functools import partial

import torch
from torch import Tensor

from meshloom.checkpoint.files import StoredTensor
from meshloom.checkpoint.quantized import mxfp4
from meshloom.checkpoint.quantized.method import (
    FLOATS,
    Dequantized,
    Method,
    PackedTensors,
    blocks_in,
    covering,
)
from meshloom.core import api

_FP4 = torch.int8
"""DeepSeek-V4's experts are pairs of 4-bit floats, stored under this type."""
_CODES = (torch.float8_e4m3fn, torch.float8_e5m2, _FP4)
_SCALES = (*FLOATS, torch.float8_e8m0fnu, torch.uint8)


class Fp8(Method):
    """A weight's scales are `KEY_scale_inv`, `LAYER.scale` or `LAYER.qscale_weight`."""

    weight_block_size: tuple[api.Count, api.Count] | None = (128, 128)

    def dequantize(self, packed: PackedTensors) -> dict[str, Dequantized]:
        packed.drop("activation_scale", ".qscale_act")
        scales = {key: f"{key}_scale_inv" for key in packed.stems("_scale_inv")}
        for ending in (".scale", ".qscale_weight"):
            for layer in packed.stems(ending):  # a norm may have a weight called `scale`
                weight = packed.rest.get(f"{layer}.weight")
                if weight and weight.dtype in _CODES:
                    scales.setdefault(f"{layer}.weight", layer + ending)
        return {key: self._weight(packed, key, scale) for key, scale in scales.items()}

    def _weight(self, packed: PackedTensors, key: str, scale_key: str) -> Dequantized:
        codes, scales = packed.take(key, _CODES), packed.take(scale_key, _SCALES)
        if len(codes.shape) < 2 or 0 in codes.shape:
            raise packed.damaged(f"{key} has the shape {list(codes.shape)}, and is no matrix")
        *experts, rows, columns = codes.shape
        block = self.weight_block_size or (rows, columns)
        if codes.dtype == _FP4:
            columns, block = 2 * columns, (1, mxfp4.BLOCK)
        elif len(scales.shape) < len(codes.shape):
            block = rows, columns
        shape = *experts, rows, columns
        grid = *experts, blocks_in(rows, block[0]), blocks_in(columns, block[1])
        is_one_each = math.prod(scales.shape) == math.prod(grid) == math.prod(experts)
        if scales.shape != grid and not is_one_each:
            raise packed.damaged(
                f"{scale_key} has the shape {list(scales.shape)}, and {list(shape)} values in "
                f"blocks of {list(block)} need {list(grid)}"
            )
        on_grid = api.Computed(grid, lambda box: scales.whole().view(grid)[box])
        read = partial(_read, codes, scales if scales.shape == grid else on_grid, block)
        return Dequantized(shape, read, packed.name(key))


class Mxfp8(Fp8):
    """The same layout, with a power of two for each 32 values of a row."""

    weight_block_size: tuple[api.Count, api.Count] | None = (1, 32)


def _read(
    codes: StoredTensor, scales: api.LazyTensor, block: tuple[int, int], box: api.Box
) -> Tensor:
    *experts, rows, columns = box
    if codes.dtype == _FP4:
        pairs, within = covering(columns, 2)
        values = mxfp4.unpack_e2m1(codes.read((*experts, rows, pairs)))[..., within]
    else:
        values = codes.read(box).float()
    factors = scales.read((*experts, covering(rows, block[0])[0], covering(columns, block[1])[0]))
    factors = mxfp4.unpack_e8m0(factors) if factors.dtype == torch.uint8 else factors.float()
    for dim, side, size in ((-1, columns, block[1]), (-2, rows, block[0])):
        places = torch.arange(side.start, side.stop, device=factors.device) // size
        factors = factors.index_select(dim, places - side.start // size)
    return values * factors
