"""Frozen weights that are held as bytes, such as quantised ones."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from meshloom.core.api.weights import Box, LazyTensor

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_VALUES_PER_READ = 1 << 22


class Codec(ABC):
    """The encoding of one frozen weight as bytes, a tile at a time.

    The weight's parameter becomes uint8, of shape [tiles along each dimension..., bytes of a tile].
    Ranks shard, gather and store those bytes. Tiles are laid over the whole weight, so they are the
    same on every layout, and a layout that would cut through a tile is refused.
    """

    shape: tuple[int, ...]
    """The weight's shape. Tiles that reach past its edge are filled with zeros."""
    encodes_on_device: ClassVar[bool] = False
    """Whether `encode` takes values on any device, and gives the CPU's bytes there."""

    @property
    @abstractmethod
    def tile(self) -> tuple[int, ...]:
        """The shape of the values that are encoded together."""

    @property
    @abstractmethod
    def tile_bytes(self) -> int:
        """The number of bytes in one encoded tile."""

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """Encode whole tiles, given in fp32: on the CPU, unless `encodes_on_device`."""

    @abstractmethod
    def decode(self, data: Tensor) -> Tensor:
        """Decode the bytes of some tiles to fp32."""

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        tiles = (math.ceil(size / side) for size, side in zip(self.shape, self.tile, strict=True))
        return *tiles, self.tile_bytes

    def encoded(self, weight: LazyTensor, device: torch.device | None = None) -> LazyTensor:
        """Return a weight's bytes. A weight that `decoded` made is not rounded a second time."""
        if isinstance(weight, _Decoded) and weight.codec == self:
            return weight.data
        return _Encoded(
            self.encoded_shape, self, weight, device if self.encodes_on_device else None
        )

    def decoded(self, data: LazyTensor) -> LazyTensor:
        """Return the weight that `data` encodes."""
        return _Decoded(self.shape, self, data)

    def rounded(self, weight: LazyTensor) -> LazyTensor:
        """Return a weight with the rounding that encoding adds."""
        return self.decoded(self.encoded(weight))


@dataclass
class _Encoded(LazyTensor):
    shape: tuple[int, ...]
    codec: Codec
    weight: LazyTensor
    device: torch.device | None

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
        values = torch.zeros(
            [(s.stop - s.start) * side for s, side, _ in sides], device=self.device
        )
        box = tuple(slice(s.start * side, min(s.stop * side, size)) for s, side, size in sides)
        stored = self.weight.read(box)
        sent = stored.to(self.device, stored.dtype if stored.itemsize < 4 else torch.float32)
        values[tuple(slice(s.stop - s.start) for s in box)] = sent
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
