"""Splits the global order into each rank's batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from meshloom.data.order.topology import Topology


class BatchRange(NamedTuple):
    """The positions `start` to `stop` of the global order: one rank's batch in one step."""

    start: int
    stop: int
    end: int
    """The position that all ranks have reached after this step."""
    last: bool = False


@dataclass(frozen=True)
class RankSampler:
    """Gives rank r the r-th run of `batch_size` positions of each step. All take every step.

    Without `drop_last`, the positions left at the end are shared out evenly. If they are fewer than
    the ranks, they are pooled with the step before, so that no batch is empty.
    """

    topology: Topology
    batch_size: int
    drop_last: bool

    @property
    def step_size(self) -> int:
        """The positions in a full step."""
        return self.topology.size * self.batch_size

    def steps(self, position: int, reach: Callable[[int], int]) -> Iterator[BatchRange]:
        """Yield the steps from a position on. `reach(p)` is p, or the length if that is less."""
        size, own = self.step_size, self.topology.rank * self.batch_size
        # Going one step at a time lets sources that cannot seek save a state at each.
        reach(position + size)
        while (limit := reach(position + 2 * size)) == position + 2 * size:
            yield BatchRange(position + own, position + own + self.batch_size, position + size)
            position += size
        yield from self._tail(position, limit)

    def full_steps(self, left: int) -> int:
        """Return how many steps over `left` positions come before those that may be uneven."""
        return max(left // self.step_size - 1, 0)

    def count(self, length: int) -> tuple[int, int]:
        """Return this rank's batches and samples in a whole epoch."""
        full = self.full_steps(length)
        tail = self._tail(full * self.step_size, length)
        return full + len(tail), full * self.batch_size + sum(s.stop - s.start for s in tail)

    def _tail(self, position: int, length: int) -> list[BatchRange]:
        (rank, ranks), steps = self.topology, []
        sizes = self._tail_sizes(max(length - position, 0))
        for number, size in enumerate(sizes, 1):
            share, extra = divmod(size, ranks)
            start = position + rank * share + min(rank, extra)
            position += size
            steps.append(
                BatchRange(start, start + share + (rank < extra), position, number == len(sizes))
            )
        return steps

    def _tail_sizes(self, left: int) -> list[int]:
        full, rest = divmod(left, self.step_size)
        ranks = self.topology.size
        if self.drop_last or not rest:
            return [self.step_size] * full
        if rest >= ranks or not full:
            return [self.step_size] * full + [rest]
        return [left] if self.batch_size == 1 else [left - ranks, ranks]
