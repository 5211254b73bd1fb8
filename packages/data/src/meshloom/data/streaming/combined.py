"""`CombinedStreamingDataset`: a weighted mixture of data sets."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshloom.data.errors import OptionError
from meshloom.data.order.mixture import Mixture, check_weights
from meshloom.data.order.permutation import Indices
from meshloom.data.order.sampler import RankSampler
from meshloom.data.streaming.composite import CompositeReader, CompositeStream
from meshloom.data.streaming.cursor import Cursor
from meshloom.data.streaming.epoch_reader import EpochReader

Sizes = list[int | None]


class CombinedStreamingDataset(CompositeStream):
    """A weighted mixture of streaming data sets or plain iterables.

    Args:
        weights: Each source's share of the samples. By default, in proportion to its length.
        iterate_over_all: Whether an epoch holds every sample once. Otherwise it ends when one
            source does.
        batching_method: With "per_stream", all samples of a step come from one source.
        weight_changes: Maps a step, counted from 0 across epochs, to the weights from then on.
        samples_per_step: A step's size. By default, the global batch size with which the run began.
    """

    def __init__(
        self,
        datasets: Sequence[Iterable[Any]],
        seed: int = 42,
        weights: Sequence[float] | None = None,
        iterate_over_all: bool = True,
        batching_method: str = "stratified",
        force_override_state_dict: bool = False,
        *,
        weight_changes: Mapping[int, Sequence[float]] | None = None,
        samples_per_step: int | None = None,
    ) -> None:
        super().__init__(datasets, force_override_state_dict)
        if iterate_over_all and (weights is not None or weight_changes):
            raise OptionError(
                "With iterate_over_all=True every sample comes once, whatever the weights. "
                "Pass iterate_over_all=False to mix by weight."
            )
        if batching_method not in ("stratified", "per_stream"):
            raise OptionError(f"batching_method={batching_method!r}: use stratified or per_stream.")
        if samples_per_step is not None and samples_per_step < 1:
            raise OptionError(f"samples_per_step={samples_per_step} must be at least 1.")
        self._schedule = {} if weights is None else {0: [float(weight) for weight in weights]}
        for step, entry in sorted((weight_changes or {}).items()):
            if not isinstance(step, int) or step < 0:
                raise OptionError(f"Weights cannot change at step {step!r}: steps count from 0.")
            self._schedule[step] = [float(weight) for weight in entry]
        for entry in self._schedule.values():
            check_weights(entry, len(self.datasets))
        self.seed, self._iterate_over_all = seed, iterate_over_all
        self._per_stream, self._samples_per_step = batching_method == "per_stream", samples_per_step

    def _begin(self, cursor: Cursor, sampler: RankSampler) -> Cursor:
        step = self._samples_per_step or cursor.samples_per_step
        return super()._begin(cursor._replace(samples_per_step=step), sampler)

    def _epoch_reader(self, cursor: Cursor) -> EpochReader:
        readers = [
            s._epoch_reader(c) for s, c in zip(self._streams, self._cursors(cursor), strict=True)
        ]
        step = self._samples_per_step or cursor.samples_per_step
        run = step if self._per_stream else 1
        lengths = [reader.length for reader in readers]
        known = [float(length) for length in lengths if length is not None]
        default = known if len(known) == len(readers) and any(known) else [1.0] * len(readers)
        schedule = {0: default, **self._schedule}
        # Later steps overwrite earlier ones, so position 0 gets the weights now in force.
        changes = {
            max(at * step - cursor.offset, 0) // run: schedule[at] for at in sorted(schedule)
        }
        # Not seeded by the epoch: its length would then vary, and Lightning asks for it only once.
        seed = int(self.seed)
        if left_out := sum(int(length) % run for length in known) * self._iterate_over_all:
            warnings.warn(
                f"per_stream leaves out {left_out} samples an epoch that fill no whole step.",
                stacklevel=1,
            )

        def mix(sizes: Sizes) -> Mixture:
            runs = [None if size is None else size // run for size in sizes]
            return Mixture(
                changes[0], seed, changes, runs, "drop" if self._iterate_over_all else "stop"
            )

        return _MixedReader(readers, mix, run)

    def _decode(self, fetched: _Mixed) -> list[Any]:
        parts = {n: iter(self._streams[n]._decode(part)) for n, part in fetched.parts.items()}
        return [next(parts[source]) for source in fetched.sources.tolist()]

    def _identity(self) -> Any:
        options = [int(self.seed), self._iterate_over_all, self._per_stream, self._samples_per_step]
        sources = [stream._identity() for stream in self._streams]
        return ["combined", options, sorted(self._schedule.items()), sources]


@dataclass(slots=True)
class _Mixed:
    sources: Indices
    parts: dict[int, Any]

    def __getitem__(self, span: slice) -> _Mixed:
        sources, parts = self.sources[span], {}
        counts = np.bincount(sources)
        before = np.bincount(self.sources[: span.start], minlength=len(counts))
        for source in np.flatnonzero(counts).tolist():
            parts[source] = self.parts[source][before[source] : before[source] + counts[source]]
        return _Mixed(sources, parts)


class _MixedReader(CompositeReader):
    """Mixes runs of `run` samples. When a source without a length ends, it lays out the rest anew.

    That changes no earlier position: a mixture looks at a size only on drawing past it.
    """

    def __init__(
        self, readers: list[EpochReader], mix: Callable[[Sizes], Mixture], run: int
    ) -> None:
        super().__init__(readers)
        self._mix, self._run = mix, run
        self._lay_out()

    def reach(self, position: int) -> int:
        while not self.seekable:
            wanted = -(-self._counts(self._clip(position)) // self._run) * self._run
            pairs = zip(self._readers, wanted.tolist(), strict=True)
            if all(reader.reach(count) == count for reader, count in pairs):
                break
            self._lay_out()
        reached = self._clip(position)
        if reached < position:
            self.length = reached
        return reached

    def fetch(self, positions: Indices) -> _Mixed:
        runs, within = np.divmod(positions, self._run)
        sources, offsets = self._mixture.locate(runs)
        offsets = offsets * self._run + within
        used = np.unique(sources).tolist()
        return _Mixed(sources, {n: self._readers[n].fetch(offsets[sources == n]) for n in used})

    def snapshot(self, position: int) -> Any:
        if self.seekable:
            return None
        pairs = zip(self._readers, self._counts(position).tolist(), strict=True)
        return [reader.snapshot(count) for reader, count in pairs]

    def _lay_out(self) -> None:
        sizes = [reader.length for reader in self._readers]
        self._mixture = self._mix(sizes)
        self._end = None if self._mixture.length is None else self._mixture.length * self._run
        # An iterable of unknown length may end the epoch sooner.
        certain = all(reader.seekable or reader.length is not None for reader in self._readers)
        self.length = self._end if certain else None

    def _clip(self, position: int) -> int:
        return position if self._end is None else min(position, self._end)

    def _counts(self, position: int) -> Indices:
        runs, within = divmod(position, self._run)
        counts = self._mixture.counts(runs) * self._run
        if within:
            counts[self._mixture.locate([runs])[0]] += within
        return counts
