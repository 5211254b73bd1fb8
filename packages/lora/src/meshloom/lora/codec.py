"""Quantised weights: bitsandbytes' codes and scales, laid out so that they can be sharded."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeGuard

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.lora.blocks import kernels
from meshloom.lora.blocks.reference import BLOCK, BLOCK_BYTES, nf4_levels
from meshloom.lora.section import Quantization


@dataclass(frozen=True)
class BlockCodec(api.Codec):
    """The codec of one nf4 or int8 weight, in blocks of `BLOCK` values.

    Each block's codes are followed by its scale, so sharding cannot part them.
    """

    encodes_on_device: ClassVar[bool] = True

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
        return math.prod(self.tile) // BLOCK * BLOCK_BYTES[self.kind]

    def encode(self, values: Tensor) -> Tensor:
        blocks = (values.T if self.transposed else values).reshape(-1, BLOCK).contiguous()
        data = kernels.encode(blocks, self.kind)
        tiles = [size // side for size, side in zip(values.shape, self.tile, strict=True)]
        if self.transposed:
            return data.view(*tiles[::-1], -1).transpose(0, 1)
        return data.view(*tiles, -1)

    def encoded(self, weight: api.LazyTensor, device: torch.device | None = None) -> api.LazyTensor:
        """Return a weight's bytes. One that is stored in nf4 keeps its codes and scales."""
        fits = self.kind == "nf4" and len(self.shape) == 2 and weight.shape == self.shape
        if fits and is_stored_in_nf4(weight) and weight.transposed == self.transposed:
            return api.Computed(self.encoded_shape, partial(self._stored_bytes, weight))
        return super().encoded(weight, device)

    def _stored_bytes(self, weight: api.BlockQuantized, box: api.Box) -> Tensor:
        rows, columns = (box[1], box[0]) if self.transposed else box[:2]
        across = self.encoded_shape[0 if self.transposed else 1]
        in_a_row = across * math.prod(self.tile) // BLOCK
        data = _stored_blocks(weight, rows.start * in_a_row, rows.stop * in_a_row)
        tiles = data.view(-1, across, self.tile_bytes)[:, columns, box[2]]
        return (tiles.transpose(0, 1) if self.transposed else tiles).contiguous()

    def decode(self, data: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the weight in `data`, without its padding. Every device gives the same values."""
        sizes = [count * side for count, side in zip(data.shape, self.tile, strict=False)]
        if self.transposed:
            values = self._blocks(data.transpose(0, 1), dtype).view(sizes[::-1]).T
        else:
            values = self._blocks(data, dtype).view(sizes)
        return values[tuple(map(slice, self.shape))]

    def _blocks(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        blocks = data.contiguous().view(-1, BLOCK_BYTES[self.kind])
        written = torch.float32 if dtype == torch.float64 else dtype
        values: Tensor = kernels.decode(blocks, self.kind, written)
        return values.to(dtype)


def is_stored_in_nf4(weight: api.LazyTensor | None) -> TypeGuard[api.BlockQuantized]:
    """Whether a weight's stored codes and scales can be held as they are."""
    if not isinstance(weight, api.BlockQuantized) or weight.block_size % BLOCK:
        return False
    return weight.levels().equal(nf4_levels(torch.device("cpu")))


def _stored_blocks(weight: api.BlockQuantized, start: int, stop: int) -> Tensor:
    """The bytes of some blocks. A stored block may be several of ours, which repeat its scale."""
    parts, stored = weight.block_size // BLOCK, math.ceil(math.prod(weight.shape) / BLOCK)
    codes, scales = weight.blocks(start // parts, math.ceil(min(stop, stored) / parts))
    repeated = scales.repeat_interleave(parts).unsqueeze(1).view(torch.uint8)
    data = torch.cat([codes.view(-1, BLOCK // 2), repeated], dim=1)[start % parts :][: stop - start]
    return torch.nn.functional.pad(data, (0, 0, 0, stop - start - len(data)))
