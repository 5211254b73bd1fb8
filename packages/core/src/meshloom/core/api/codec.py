"""Frozen weights that are held as bytes, such as quantised ones."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from meshloom.core.api.weights import Box, LazyTensor

if TYPE_CHECKING:
    from torch import Tensor

_VALUES_PER_READ = 1 << 22


class Codec(ABC):
    """How one weight is encoded, a tile at a time.

    Its parameter is then uint8, with a size for each dimension in tiles, and a last one in bytes.
    That is what is sharded, gathered and stored. Tiles are laid over the whole weight, so they
    are the same on every layout, and a layout that would cut through one is refused.
    """

    shape: tuple[int, ...]
    """Of the weight. Tiles that reach past it are filled with zeros."""

    @property
    @abstractmethod
    def tile(self) -> tuple[int, ...]:
        """The shape of the values that are encoded together."""

    @property
    @abstractmethod
    def tile_bytes(self) -> int:
        """What one tile takes."""

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """From whole tiles, in fp32 on the CPU, to their bytes."""

    @abstractmethod
    def decode(self, data: Tensor) -> Tensor:
        """From the bytes of some tiles to their values in fp32."""

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        tiles = (math.ceil(size / side) for size, side in zip(self.shape, self.tile, strict=True))
        return *tiles, self.tile_bytes

    def encoded(self, weight: LazyTensor) -> LazyTensor:
        """The bytes of a weight. What `decoded` made is not rounded a second time."""
        if isinstance(weight, _Decoded) and weight.codec == self:
            return weight.data
        return _Encoded(self.encoded_shape, self, weight)

    def decoded(self, data: LazyTensor) -> LazyTensor:
        """The weight that bytes stand for."""
        return _Decoded(self.shape, self, data)

    def rounded(self, weight: LazyTensor) -> LazyTensor:
        """A weight as the model computes with it."""
        return self.decoded(self.encoded(weight))


@dataclass
class _Encoded(LazyTensor):
    shape: tuple[int, ...]
    codec: Codec
    weight: LazyTensor

    def read(self, box: Box) -> Tensor:
        import torch

        first, *rest, within = box
        row = math.prod(self.codec.tile) * math.prod(side.stop - side.start for side in rest)
        step = max(_VALUES_PER_READ // row, 1)  # the values are several times their bytes
        starts = range(first.start, first.stop, step)
        runs = [self._encode((slice(at, min(at + step, first.stop)), *rest)) for at in starts]
        return torch.cat(runs)[..., within]

    def _encode(self, tiles: Box) -> Tensor:
        import torch

        sides = list(zip(tiles, self.codec.tile, self.weight.shape, strict=True))
        values = torch.zeros([(s.stop - s.start) * side for s, side, _ in sides])
        box = tuple(slice(s.start * side, min(s.stop * side, size)) for s, side, size in sides)
        values[tuple(slice(s.stop - s.start) for s in box)] = self.weight.read(box)
        return self.codec.encode(values)


@dataclass
class _Decoded(LazyTensor):
    shape: tuple[int, ...]
    codec: Codec
    data: LazyTensor

    def read(self, box: Box) -> Tensor:
        sides = list(zip(box, self.codec.tile, strict=True))
        tiles = (slice(s.start // side, math.ceil(s.stop / side)) for s, side in sides)
        values = self.codec.decode(self.data.read((*tiles, slice(0, self.codec.tile_bytes))))
        within = (slice(s.start % side, s.start % side + s.stop - s.start) for s, side in sides)
        return values[tuple(within)].contiguous()
