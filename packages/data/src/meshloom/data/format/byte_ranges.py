"""Cells that stay in their shard's map until their batch is made, and so are copied only once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from meshloom.data.format.arrays import Array
from meshloom.data.format.shardfile import Bytes


class ByteRanges:
    """Byte ranges of buffers. `table` has a row for each: (buffer, start, stop).

    One array serves for thousands of cells; an object for each would keep the collector busy.
    """

    __slots__ = ("_buffers", "_table", "_views")

    def __init__(self, buffers: list[Bytes], views: list[memoryview], table: Array) -> None:
        self._buffers, self._views, self._table = buffers, views, table

    @classmethod
    def of(cls, buffer: Bytes, starts: Array, stops: Array) -> ByteRanges:
        """Refer to ranges of one buffer."""
        table = np.zeros((len(starts), 3), np.int64)
        table[:, 1], table[:, 2] = starts, stops
        return cls([buffer], [memoryview(buffer)], table)

    @classmethod
    def join(cls, parts: Sequence[ByteRanges], order: Array) -> ByteRanges:
        """Put parts of one buffer each end to end, then take their cells in `order`."""
        table = np.concatenate([part._table for part in parts])
        table[:, 0] = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        buffers, views = [p._buffers[0] for p in parts], [p._views[0] for p in parts]
        return cls(buffers, views, table.take(order, 0))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, span: slice) -> ByteRanges:
        return ByteRanges(self._buffers, self._views, self._table[span])

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the cells travel to a worker."""
        return _unpickle, (b"".join(self.views()), self._table[:, 2] - self._table[:, 1])

    def copies(self) -> list[bytes]:
        """Return each cell's bytes."""
        buffers = self._buffers
        return [buffers[n][a:b] for n, a, b in zip(*self._table.T.tolist(), strict=True)]

    def texts(self) -> list[str]:
        """Return each cell as text."""
        buffers, spans = self._buffers, zip(*self._table.T.tolist(), strict=True)
        return [buffers[n][a:b].decode("utf-8", "surrogatepass") for n, a, b in spans]

    def views(self) -> list[memoryview]:
        """Return each cell, uncopied."""
        views = self._views
        return [views[n][a:b] for n, a, b in zip(*self._table.T.tolist(), strict=True)]


def _unpickle(data: bytes, sizes: Array) -> ByteRanges:
    stops = sizes.cumsum()
    return ByteRanges.of(data, stops - sizes, stops)
