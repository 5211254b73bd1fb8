"""Chooses the rows of a source that are read: its first ones, or a random draw."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from meshloom.data.errors import DataError
from meshloom.data.order.shuffle import ShuffleOrder
from meshloom.data.text.options import TextOptions
from meshloom.data.text.rows import Passage, Row


def count_rows(rows: Iterable[Row]) -> int:
    """A document that comes as several passages is one row."""
    return sum(map(_ends_row, rows))


def _ends_row(row: Row) -> bool:
    return not isinstance(row.value, Passage) or row.value.last


class RowSelection:
    """Filters the rows of a source's files, which pass through `of` in their order.

    `total` counts the source's rows. That takes a pass over them, so it is called only if needed.
    """

    def __init__(self, options: TextOptions, total: Callable[[], int], name: str) -> None:
        cap, self._at = options.max_rows, 0
        self._drawn: NDArray[np.int64] | None = None
        size = total() if isinstance(cap, str) or options.sample_rows else 0
        if isinstance(cap, str):
            cap = round(float(cap[:-1]) * size / 100)  # As `datasets` rounds a slice.
            if size and not cap:
                raise DataError(
                    f"{options.max_rows} of the {size:,} rows of {name} is no row. Raise max_rows."
                )
        self._stop = cap
        if options.sample_rows and size:
            among = min(size, cap or size)
            self._drawn = _draw(options.sample_rows, among, options.sample_with_replacement)

    @property
    def is_done(self) -> bool:
        return self._stop is not None and self._at >= self._stop

    def of(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the chosen rows. Nothing past the last of them is read."""
        passages: list[Row] = []
        for row in rows:
            times = self._times()
            if times:
                yield row
            if times > 1:
                passages.append(row)
            if _ends_row(row):
                for _ in range(times - 1):
                    yield from passages
                passages, self._at = [], self._at + 1
                if self.is_done:
                    return

    def _times(self) -> int:
        if self._drawn is None:
            return 1
        return int(self._drawn[self._at]) if self._at < len(self._drawn) else 0


def _draw(count: int, among: int, with_replacement: bool) -> NDArray[np.int64]:
    """How often each row is drawn. No release may change it: a run's examples depend on it."""
    distinct = 0 if with_replacement else min(count, among)
    once = ShuffleOrder(among, 0).indices(2**41, np.arange(distinct))
    # numpy keeps the stream of RandomState as it is, and not that of its Generator.
    again = np.random.RandomState(0).randint(among, size=count - distinct, dtype=np.int64)
    return np.bincount(np.concatenate([once, again]), minlength=among)
