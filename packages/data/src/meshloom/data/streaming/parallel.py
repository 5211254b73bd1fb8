"""`ParallelStreamingDataset`: several data sets side by side."""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from meshloom.data.errors import OptionError
from meshloom.data.order.permutation import Indices, derive_key
from meshloom.data.streaming.base import IterableStream
from meshloom.data.streaming.composite import CompositeReader, CompositeStream
from meshloom.data.streaming.cursor import Cursor
from meshloom.data.streaming.dataset import StreamingDataset
from meshloom.data.streaming.epoch_reader import EpochReader


class ParallelStreamingDataset(CompositeStream):
    """Yields tuples with one sample of each data set, or what `transform` makes of them.

    Without `length`, an epoch ends with the shortest source. With it (infinity too), sources cycle,
    and each epoch carries on where the last one stopped, unless `resume` is false. `transform`
    takes `(samples)` or `(samples, rng)`. `rng` maps "random", "numpy" and "torch" to generators
    that depend only on the seed and the sample's place; with `reset_rngs`, not on the epoch.
    """

    def __init__(
        self,
        datasets: Sequence[Iterable[Any]],
        length: int | float | None = None,
        force_override_state_dict: bool = False,
        transform: Callable[..., Any] | None = None,
        seed: int = 42,
        resume: bool = True,
        reset_rngs: bool = False,
    ) -> None:
        super().__init__(datasets, force_override_state_dict)
        if length not in (None, math.inf) and not (isinstance(length, int) and length >= 0):
            raise OptionError(f"length must be None, an integer or float('inf'). Found {length!r}.")
        if transform is not None:
            _takes_rng(transform)
            self.transform = transform
        self.seed, self.resume, self._length, self._reset_rngs = seed, resume, length, reset_rngs
        for stream in self._streams if length else ():
            if isinstance(stream, CompositeStream):
                raise OptionError("length cannot cycle a combined or parallel data set.")
            if isinstance(stream, StreamingDataset) and not stream._size:
                raise OptionError(f"length cannot cycle {stream.input_dir}, which is empty.")

    def set_epoch(self, current_epoch: int) -> None:
        if self._length is None:
            super().set_epoch(current_epoch)
        self.current_epoch = current_epoch

    def _track(self, cursor: Cursor) -> None:
        super()._track(cursor)
        for stream in self._streams if self._length else ():
            if isinstance(stream, StreamingDataset):
                stream.set_epoch(max(cursor.offset + cursor.position - 1, 0) // stream._size + 1)

    def _next_epoch(self, cursor: Cursor) -> Cursor:
        if self._length is None:
            return super()._next_epoch(cursor)
        start = Cursor(cursor.epoch + 1, samples_per_step=cursor.samples_per_step)
        if not self.resume or not cursor.position:
            return start._replace(offset=cursor.offset)
        if self._length == math.inf or (not cursor.finished and cursor.position < self._length):
            return cursor._replace(epoch=start.epoch)
        return start._replace(offset=cursor.offset + int(self._length), iterables=cursor.iterables)

    def _epoch_reader(self, cursor: Cursor) -> EpochReader:
        pairs = list(zip(self._streams, self._cursors(cursor), strict=True))
        if self._length is None:
            key = derive_key(int(self.seed), 0 if self._reset_rngs else cursor.epoch)
            return _ZippedReader([stream._epoch_reader(own) for stream, own in pairs], None, 0, key)
        readers = [
            stream._epoch_reader(own._replace(epoch=1), cycle=True)
            for stream, own in pairs
            if isinstance(stream, StreamingDataset | IterableStream)
        ]
        key = derive_key(int(self.seed), 0 if self._reset_rngs else cursor.offset)
        length = None if self._length == math.inf else int(self._length)
        return _ZippedReader(readers, length, cursor.offset, key)

    def _decode(self, fetched: _Zipped) -> list[Any]:
        columns = (s._decode(part) for s, part in zip(self._streams, fetched.parts, strict=True))
        tuples = list(zip(*columns, strict=True))
        transform = getattr(self, "transform", None)
        if transform is None:
            return tuples
        if not _takes_rng(transform):
            return list(map(transform, tuples))
        generators = (_Generators(fetched.key, at) for at in fetched.positions.tolist())
        return list(map(transform, tuples, generators))

    def _identity(self) -> Any:
        options = [int(self.seed), str(self._length), self.resume, self._reset_rngs]
        return ["parallel", options, [stream._identity() for stream in self._streams]]


def _takes_rng(transform: Callable[..., Any]) -> bool:
    if not callable(transform):
        raise OptionError(f"A transform must be callable. Found {transform!r}.")
    try:
        parameters = inspect.signature(transform).parameters.values()
    except ValueError:
        return False
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in named)
    if required > 2 or not (named or any(p.kind is p.VAR_POSITIONAL for p in parameters)):
        raise OptionError("transform must take 1 or 2 arguments: (samples) or (samples, rng).")
    # An optional second parameter may be something else, as in `sum(samples, start=0)`.
    return required == 2 or (len(named) > 1 and named[1].name in ("rng", "rngs"))


class _Generators(Mapping[str, Any]):
    """One sample's generators, each seeded when it is first asked for."""

    _MAKERS: Mapping[str, Callable[[int], Any]] = {
        "random": random.Random,
        "numpy": np.random.default_rng,
        "torch": lambda seed: torch.Generator().manual_seed(seed),
    }

    def __init__(self, key: int, position: int) -> None:
        self._place = key, position
        self._made: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._made:
            self._made[name] = self._MAKERS[name](derive_key(*self._place, name))
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._MAKERS)

    def __len__(self) -> int:
        return len(self._MAKERS)


@dataclass(slots=True)
class _Zipped:
    key: int
    positions: Indices
    parts: list[Any]

    def __getitem__(self, span: slice) -> _Zipped:
        return _Zipped(self.key, self.positions[span], [part[span] for part in self.parts])


class _ZippedReader(CompositeReader):
    def __init__(
        self, readers: list[EpochReader], length: int | None, offset: int, key: int
    ) -> None:
        super().__init__(readers)
        self._offset, self._key = offset, key
        lengths = [n for n in (length, *(reader.length for reader in readers)) if n is not None]
        self._end = min(lengths, default=None)
        certain = length is not None or all(p.seekable or p.length is not None for p in readers)
        self.length = self._end if certain else None

    def reach(self, position: int) -> int:
        reached = position if self._end is None else min(position, self._end)
        for reader in () if self.seekable else self._readers:
            reached = reader.reach(self._offset + reached) - self._offset
        if reached < position:
            self.length = self._end = reached
        return reached

    def fetch(self, positions: Indices) -> _Zipped:
        parts = [reader.fetch(self._offset + positions) for reader in self._readers]
        return _Zipped(self._key, positions, parts)

    def snapshot(self, position: int) -> Any:
        if self.seekable:
            return None
        return [reader.snapshot(self._offset + position) for reader in self._readers]
