"""Which part of each parameter a rank holds. Loading, saving and the summary all follow this."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from meshloom.core.api import Box, Split
from meshloom.core.distributed.parallel_dims import Coordinates, ParallelDims

Ranges = tuple[range, ...]
"""The indices held along one dimension; the local tensor has them one after the other."""


@dataclass(frozen=True)
class ShardingRule:
    """The facts that decide how one parameter is cut among the ranks."""

    shape: tuple[int, ...]
    split: Split | None = None
    of_experts: bool = False
    of_tower: bool = False
    buffer: bool = False
    """FSDP leaves a buffer whole."""


@dataclass(frozen=True)
class Placement:
    """A rank's part of a parameter."""

    shape: tuple[int, ...]
    """Of the whole parameter."""
    spans: tuple[Ranges, ...]

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, spans)) for spans in self.spans)

    @property
    def count(self) -> int:
        return math.prod(self.local_shape)

    def in_blocks(self, size: int) -> "Placement":
        """That of a tensor with one value for each `size` of a row. No block may be cut."""
        last = tuple(range(s.start // size, math.ceil(s.stop / size)) for s in self.spans[-1])
        shape = *self.shape[:-1], math.ceil(self.shape[-1] / size)
        return Placement(shape, (*self.spans[:-1], last))

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Yield each contiguous piece: where it is in the whole, and in the local tensor."""
        for sides in itertools.product(*map(_paired, self.spans)):
            yield tuple(whole for whole, _ in sides), tuple(local for _, local in sides)


def _paired(spans: Ranges) -> list[tuple[slice, slice]]:
    starts = itertools.accumulate(map(len, spans), initial=0)
    return [
        (slice(span.start, span.stop), slice(start, start + len(span)))
        for span, start in zip(spans, starts, strict=False)
        if span
    ]


def even_part(size: int, parts: int, index: int) -> range:
    """Part `index` of `range(size)` cut into parts whose lengths differ by at most one."""
    return range(size * index // parts, size * (index + 1) // parts)


def model_parallel(rule: ShardingRule, layout: ParallelDims, at: Coordinates) -> Placement:
    """The part that tensor and expert parallelism leave a rank, before FSDP."""
    spans: list[Ranges] = [(range(size),) for size in rule.shape]
    if rule.split and layout.tp > 1:
        spans[rule.split.dim] = _of_each_fused(rule.shape[rule.split.dim], rule.split, layout, at)
    if rule.of_experts:
        spans[0] = (even_part(rule.shape[0], layout.ep, at.ep),)
    return Placement(rule.shape, tuple(spans))


def _of_each_fused(size: int, split: Split, layout: ParallelDims, at: Coordinates) -> Ranges:
    shares = (1,) * split.fused if isinstance(split.fused, int) else split.fused
    edges = [size * edge // sum(shares) for edge in itertools.accumulate(shares, initial=0)]
    parts = ((a, even_part(b - a, layout.tp, at.tp)) for a, b in itertools.pairwise(edges))
    return tuple(range(start + part.start, start + part.stop) for start, part in parts)


def place(rule: ShardingRule, layout: ParallelDims, at: Coordinates) -> Placement:
    """The part that a rank stores. FSDP cuts dimension 0 as `torch.chunk` does."""
    before = model_parallel(rule, layout, at)
    if (shards := _shards(rule, layout)) == 1:
        return before
    size = math.ceil(before.local_shape[0] / shards)
    index = at.expert_shard if rule.of_experts else at.tower_shard if rule.of_tower else at.shard
    start = size * index
    kept = []
    for span in before.spans[0]:
        kept.append(span[max(start, 0) : max(start + size, 0)])
        start -= len(span)
    return Placement(rule.shape, (tuple(kept), *before.spans[1:]))


def copies(rule: ShardingRule, layout: ParallelDims) -> int:
    """How many ranks of one pipeline stage hold each value of the parameter."""
    pieces = _shards(rule, layout) * (layout.ep if rule.of_experts else 1)
    return layout.data_ranks // pieces * (1 if rule.split else layout.tp)


def _shards(rule: ShardingRule, layout: ParallelDims) -> int:
    if rule.buffer:
        return 1
    if rule.of_tower:
        return layout.tower_shards
    return layout.expert_shards if rule.of_experts else layout.shards
