"""Plain iterables as sources. They cannot seek, so their items are buffered by position."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from copy import deepcopy
from typing import Any

from meshloom.data.errors import DataError
from meshloom.data.order.permutation import Indices
from meshloom.data.streaming.epoch_reader import EpochReader


class IterableCursor(EpochReader):
    """Buffers an iterable's items by position. With `cycle`, it starts over when it ends.

    States follow torchdata's protocol: `state_dict` and `load_state_dict` on the iterable, on its
    iterator, or on both. An iterable with neither is replayed from its start.
    """

    seekable = False
    rows_per_read = 64

    def __init__(
        self, iterable: Iterable[Any], snapshot: dict[str, Any] | None, cycle: bool = False
    ) -> None:
        self._iterable, self._cycle = iterable, cycle
        self.length = None if cycle else length_of(iterable)
        start = {"count": 0, "iterable": None, "iterator": None}
        self._marks: deque[dict[str, Any]] = deque([snapshot["mark"] if snapshot else start])
        self._pulled: int = self._marks[0]["count"]
        self._first: int = snapshot["position"] if snapshot else 0
        self._items: deque[Any] = deque()
        self._iterator: Iterator[Any] | None = None

    def reach(self, position: int) -> int:
        position = super().reach(position)
        if self._pulled >= position:
            return position
        while self._pulled < position:
            try:
                item = self._next()
            except StopIteration:
                return self._end()
            self._pulled += 1
            if self._pulled > self._first:
                self._items.append(item)
        states = _save(self._iterable), _save(self._iterator)
        if any(state is not None for state in states):
            self._marks.append({"count": position, "iterable": states[0], "iterator": states[1]})
        return position

    def fetch(self, positions: Indices) -> list[Any]:
        return [self._items[position - self._first] for position in positions.tolist()]

    def snapshot(self, position: int) -> dict[str, Any]:
        while self._first < position and self._items:
            self._items.popleft()
            self._first += 1
        while len(self._marks) > 1 and self._marks[1]["count"] <= position:
            self._marks.popleft()
        return {"position": position, "mark": self._marks[0]}

    def _next(self) -> Any:
        if self._iterator is None:
            _load(self._iterable, self._marks[0]["iterable"])
            self._iterator = iter(self._iterable)
            _load(self._iterator, self._marks[0]["iterator"])
        try:
            return next(self._iterator)
        except StopIteration:
            if not self._cycle:
                raise
        self._iterator = iter(self._iterable)
        return next(self._iterator)

    def _end(self) -> int:
        name = type(self._iterable).__name__
        if self._cycle:
            raise DataError(f"Cannot cycle a {name}: iterating over it again gives nothing.")
        if self.length is not None:
            raise DataError(f"A {name} ended after {self._pulled} items; its len is {self.length}.")
        self.length = self._pulled
        return self.length


def length_of(iterable: Iterable[Any]) -> int | None:
    """Return `len(iterable)`, or None if it has none."""
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:
        return None


def _save(holder: Any) -> Any:
    if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
        return None
    if "num_samples_yielded" in inspect.signature(holder.state_dict).parameters:
        # Written for LitData, where the loader does the counting. Replaying is always right.
        return None
    return deepcopy(holder.state_dict())


def _load(holder: Any, state: Any) -> None:
    if state is not None:
        holder.load_state_dict(deepcopy(state))
