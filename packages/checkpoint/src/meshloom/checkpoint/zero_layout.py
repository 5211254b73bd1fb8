"""Where each parameter's values lie in the flat partitions of ZeRO's ranks."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from meshloom.checkpoint.zero_files import MappedFiles, Stored
from meshloom.core import api

Shapes = Mapping[str, Sequence[int]]

_ALIGNMENT = 64
"""More than DeepSpeed ever pads one rank's partition of stage 1 or 2 with."""
_SAMPLED_VALUES = 1024


class Span(NamedTuple):
    """Consecutive values of a flat tensor."""

    place: Stored
    start: int
    size: int


class Scattered(api.LazyTensor):
    """A tensor whose values, row after row, are those of `spans`."""

    def __init__(self, files: MappedFiles, shape: Sequence[int], spans: Sequence[Span]) -> None:
        self.shape, self._files, self._spans = tuple(map(int, shape)), files, spans
        self._dtype = files.tensor(spans[0].place).dtype if spans else torch.float32
        if sum(span.size for span in spans) < math.prod(self.shape):
            raise ValueError(f"a tensor of the shape {list(self.shape)} lacks values")

    def read(self, box: api.Box) -> torch.Tensor:
        rows, width = box[0] if box else slice(0, 1), math.prod(self.shape[1:])
        values = self._flat(rows.start * width, rows.stop * width)
        return (
            values.view(rows.stop - rows.start, *self.shape[1:])[:, *box[1:]] if box else values[0]
        )

    def sample(self) -> bytes:
        """The first values, which any step of training changes."""
        values = self._flat(0, min(math.prod(self.shape), _SAMPLED_VALUES))
        return values.view(torch.uint8).numpy().tobytes()

    def _flat(self, start: int, stop: int) -> torch.Tensor:
        values, at = torch.empty(stop - start, dtype=self._dtype), 0
        for span in _cut(self._spans, start, stop):
            self._files.read(span.place, span.start, values[at : at + span.size])
            at += span.size
        return values


def whole(files: MappedFiles, place: Stored) -> Span:
    return Span(place, 0, files.tensor(place).numel())


def _cut(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    """The values from `start` to `stop` of the spans, joined."""
    offsets = itertools.accumulate((span.size for span in spans), initial=0)
    return [
        Span(span.place, span.start + low - offset, high - low)
        for span, offset in zip(spans, offsets, strict=False)
        if (low := max(start, offset)) < (high := min(stop, offset + span.size))
    ]


def joined_then_cut(
    files: MappedFiles, ranks: Sequence[Stored], shapes: Shapes, paddings: Sequence[int] | None
) -> dict[str, Scattered]:
    """A group of stage 1 or 2: the parameters follow each other, across the ranks."""
    spans, found, start = [whole(files, place) for place in ranks], {}, 0
    for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
        found[name] = Scattered(files, shape, _cut(spans, start, start + math.prod(shape)))
        start += math.prod(shape) + padding
    if sum(span.size for span in spans) - start > _ALIGNMENT * len(ranks):
        raise ValueError("the ranks hold more values than the parameters have")
    return found


def cut_then_joined(
    files: MappedFiles, ranks: Sequence[Sequence[Stored]], shapes: Shapes
) -> dict[str, Scattered]:
    """Stage 3: each rank holds an equal share of every parameter in turn, over all its groups."""
    held = [[whole(files, place) for place in groups] for groups in ranks]
    found, start = {}, 0
    for name, shape in shapes.items():
        stop = start + math.ceil(math.prod(shape) / len(ranks))
        spans = [span for groups in held for span in _cut(groups, start, stop)]
        found[name], start = Scattered(files, shape, spans), stop
    if any(sum(span.size for span in groups) != start for groups in held):
        raise ValueError("a rank's partition has another size than its share of the parameters")
    return found


def identity(tensors: Mapping[str, Scattered]) -> str:
    """A digest of each tensor's name, shape and first values. Every rank computes it."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.shape}".encode("utf-8", "replace") + tensor.sample())
    return digest.hexdigest()
