"""One epoch of a data set, and reading it ahead of the consumer."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from meshloom.data.order.permutation import Indices
from meshloom.data.order.sampler import BatchRange
from meshloom.data.streaming.trace import Trace

T = TypeVar("T")


class EpochReader(ABC):
    """Fetches undecoded samples by position. It lives in the process that iterates."""

    length: int | None
    """None if endless, or not known yet."""
    rows_per_read: int
    seekable = True

    @abstractmethod
    def fetch(self, positions: Indices) -> Any:
        """Return something that can be sliced and pickled, and that `_decode` makes samples of."""

    def reach(self, position: int) -> int:
        """Return the position, or the length if that is less."""
        return position if self.length is None else min(position, self.length)

    def snapshot(self, position: int) -> Any:
        """Return what resuming needs beyond the position. Earlier positions may be forgotten."""
        return None

    def close(self) -> None:  # noqa: B027
        """Stop any work in the background."""


def read_ahead(
    reader: EpochReader, steps: Iterator[BatchRange], batch_size: int, trace: Trace | None = None
) -> Generator[tuple[list[BatchRange], Any], None, None]:
    """Yield runs of steps with their samples, fetching the next run while one is consumed."""
    runs = _runs(reader, steps, max(reader.rows_per_read // batch_size, 1), trace)
    try:
        # A user's iterable may not be safe to run on another thread.
        yield from _one_ahead(runs) if reader.seekable else runs
    finally:
        reader.close()


def read_range_ahead(reader: EpochReader, positions: range) -> Iterator[tuple[range, Any]]:
    """Like `read_ahead`, for evenly spaced positions of a reader that can seek and stays open."""

    def runs() -> Iterator[tuple[range, Any]]:
        done, count = 0, 1
        while run := positions[done : done + count]:
            yield run, reader.fetch(np.arange(run.start, run.stop, run.step))
            done, count = done + count, min(4 * count, max(reader.rows_per_read, 1))

    return _one_ahead(runs())


def _runs(
    reader: EpochReader, steps: Iterator[BatchRange], most: int, trace: Trace | None
) -> Iterator[tuple[list[BatchRange], Any]]:
    # Runs start short, so that the first batch does not wait for thousands of others.
    count = 1
    while run := list(islice(steps, count)):
        starts = np.array([step.start for step in run])
        sizes = np.array([step.stop for step in run]) - starts
        ends = sizes.cumsum()
        positions = np.repeat(starts - (ends - sizes), sizes) + np.arange(ends[-1])
        began = Trace.now()
        fetched = reader.fetch(positions)
        if trace:
            trace.add(Trace.event("read", began, samples=len(positions)))
        yield run, fetched
        count = min(4 * count, most)


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    thread = ThreadPoolExecutor(1, "meshloom-read")
    try:
        # Nothing is read ahead for a caller that only looks at the first batch.
        yield from islice(items, 1)
        item = next(items, None)
        while item is not None:
            upcoming = thread.submit(next, items, None)
            yield item
            item = upcoming.result()
    finally:
        thread.shutdown(wait=False)
