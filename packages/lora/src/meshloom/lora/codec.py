"""Quantised weights: bitsandbytes' codes and scales, laid out so that they can be sharded."""

import math
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.lora.section import Quantization

BLOCK = 64
"""This many consecutive weights of an [outputs, inputs] matrix share one fp32 scale."""

_CODE_BYTES = {"nf4": BLOCK // 2, "int8": BLOCK}
_SCALE_BYTES = 4


def kernels() -> ModuleType:
    """Import and return bitsandbytes' functions."""
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise api.UserError(
            f"A quantised base needs bitsandbytes ({error}). Run: pip install 'meshloom[qlora]'"
        ) from None
    return functional


@dataclass(frozen=True)
class BlockCodec(api.Codec):
    """The codec of one nf4 or int8 weight, in blocks of `BLOCK` values.

    Each block's codes are followed by its scale, so sharding cannot part them.
    """

    kind: Quantization
    shape: tuple[int, ...]
    """The weight's shape: [outputs, inputs], or [experts, outputs, inputs]."""
    transposed: bool = False
    """Whether the matrix is stored as [inputs, outputs]."""

    @property
    def tile(self) -> tuple[int, ...]:
        inputs = self.shape[0 if self.transposed else -1]
        # As in bitsandbytes, a block runs on into the next row. A tile ends where both do.
        sides = (BLOCK // math.gcd(inputs, BLOCK), inputs) if inputs % BLOCK else (1, BLOCK)
        return sides[::-1] if self.transposed else (*[1] * (len(self.shape) - 2), *sides)

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.tile) // BLOCK * (_CODE_BYTES[self.kind] + _SCALE_BYTES)

    def encode(self, values: Tensor) -> Tensor:
        blocks = (values.T if self.transposed else values).reshape(-1, BLOCK).contiguous()
        if self.kind == "nf4":
            codes, state = kernels().quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
            scales = state.absmax
        else:
            codes, scales, _ = kernels().int8_vectorwise_quant(blocks)
        parts = [part.reshape(len(blocks), -1).view(torch.uint8) for part in (codes, scales)]
        tiles = [size // side for size, side in zip(values.shape, self.tile, strict=True)]
        if self.transposed:
            return torch.cat(parts, dim=1).view(*tiles[::-1], -1).transpose(0, 1)
        return torch.cat(parts, dim=1).view(*tiles, -1)

    def decode(self, data: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the weight in `data`, without its padding. Every device gives the same values."""
        sizes = [count * side for count, side in zip(data.shape, self.tile, strict=False)]
        if self.transposed:
            values = self._blocks(data.transpose(0, 1), dtype).view(sizes[::-1]).T
        else:
            values = self._blocks(data, dtype).view(sizes)
        return values[tuple(map(slice, self.shape))]

    def _blocks(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        # Codes and scales are copied apart in words, which is faster than in bytes.
        words = data.contiguous().view(-1, _CODE_BYTES[self.kind] + _SCALE_BYTES).view(torch.int32)
        codes, scales = words[:, :-1].contiguous(), words[:, -1].contiguous().view(torch.float32)
        if self.kind == "nf4":
            shape = torch.Size([len(words), BLOCK])
            written = torch.float32 if dtype == torch.float64 else dtype
            state = kernels().QuantState(scales, shape, None, BLOCK, "nf4", written)
            values: Tensor = kernels().dequantize_4bit(codes.view(torch.uint8).view(-1, 1), state)
        else:
            values = kernels().int8_vectorwise_dequant(codes.view(torch.int8), scales)
        return values.to(dtype)
