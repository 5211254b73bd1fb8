"""The base class of the streaming data sets: iteration, length, epochs and state."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from meshloom.data.errors import OptionError
from meshloom.data.format.manifest import digest
from meshloom.data.format.rows import SampleColumns
from meshloom.data.order.sampler import BatchRange, RankSampler
from meshloom.data.order.topology import Topology, detect_topology, worker_topology
from meshloom.data.streaming.cursor import Cursor, parse_state
from meshloom.data.streaming.epoch_reader import EpochReader, read_ahead, read_range_ahead
from meshloom.data.streaming.iterable_cursor import IterableCursor, length_of

_DECODED_AT_ONCE = 64


class Stream(IterableDataset[Any]):
    """The base class of data sets whose order is the same for any number of ranks and workers.

    A sample is read in two stages. An `EpochReader` fetches its bytes, in the process that
    iterates. `_decode` then decodes and transforms it, in a worker if there are any.
    """

    def __init__(self, drop_last: bool | None, force_override_state_dict: bool) -> None:
        self.current_epoch = 1
        self.drop_last = drop_last
        """Whether to leave out an epoch's last, partial step. None: only with several ranks."""
        self._force_override = force_override_state_dict
        self._topology: Topology | None = None
        self._parent_topology: Topology | None = None
        self._cursor, self._resuming = Cursor(), False
        self._iterator: Iterator[Any] | None = None

    @property
    def _cursor(self) -> Cursor:
        """The position is kept apart, because a new cursor costs as much as a small sample."""
        return self._last_cursor._replace(position=self._position)

    @_cursor.setter
    def _cursor(self, cursor: Cursor) -> None:
        self._last_cursor, self._position = cursor, cursor.position

    @abstractmethod
    def _epoch_reader(self, cursor: Cursor) -> EpochReader:
        """Lay out the cursor's epoch."""

    @abstractmethod
    def _decode(self, fetched: Any) -> list[Any]:
        """Make samples of what an `EpochReader` fetched."""

    @abstractmethod
    def _identity(self) -> Any:
        """Describe, as JSON, all that decides the global order."""

    @abstractmethod
    def set_shuffle(self, shuffle: bool) -> None:
        """Turn shuffling on or off."""

    def set_drop_last(self, drop_last: bool) -> None:
        """Choose whether to leave out an epoch's last, partial step."""
        self.drop_last = drop_last

    def set_epoch(self, current_epoch: int) -> None:
        """Choose the epoch, from 1, that iteration gives next. `StreamingDataLoader` does this."""
        self.current_epoch = current_epoch

    def __len__(self) -> int:
        """The samples that this rank reads in an epoch."""
        sampler = self._rank_sampler(1)
        return sampler.count(known_length(self._epoch_reader(self._upcoming(sampler))))[1]

    def __iter__(self) -> Iterator[Any]:
        self._iterator = self._samples()
        return self._iterator if type(self).__next__ is Stream.__next__ else self

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = self._samples()
        return next(self._iterator)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return {**vars(self), "_iterator": None, "_parent_topology": detect_topology()}

    def state_dict(
        self, num_samples_yielded: int | None = None, num_workers: int = 0, batch_size: int = 1
    ) -> dict[str, Any]:
        """Return how far direct iteration has come, or the state after so many samples a rank."""
        cursor = self._cursor
        if num_samples_yielded is not None:
            step = self._rank_sampler(1).step_size
            cursor = Cursor(self.current_epoch, num_samples_yielded * step, samples_per_step=step)
        return cursor.to_state(self._fingerprint())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next direct iteration carry on from a state."""
        cursor = self._resume_cursor(state_dict, "error")
        if cursor.epoch:
            self._cursor, self._resuming = cursor, cursor.mid_epoch
            self.set_epoch(cursor.epoch + cursor.finished)

    def _fingerprint(self) -> str:
        return digest(self._identity())

    def _resume_cursor(self, state: Mapping[str, Any], policy: str) -> Cursor:
        """Return the cursor from which this data set carries on after a saved state."""
        cursor, fingerprint = parse_state(state)
        if not cursor.epoch or fingerprint == self._fingerprint():
            return cursor
        if self._force_override and policy == "error":
            return cursor
        if cursor.mid_epoch and policy == "error":
            raise OptionError(
                f"This state was saved in the middle of epoch {cursor.epoch} of another dataset: "
                "the data, or its seed, shuffle, subsample or weights, have changed. Restore them, "
                "or give the loader dataset_change_policy='next_epoch' to start the next epoch."
            )
        return Cursor(cursor.epoch, finished=True)

    def _next_epoch(self, cursor: Cursor) -> Cursor:
        """Return the start of the pass that follows `cursor`, finished or not."""
        step = cursor.samples_per_step
        offset = cursor.offset + -(-cursor.position // step) * step
        return Cursor(cursor.epoch + 1, offset=offset, samples_per_step=step)

    def _begin(self, cursor: Cursor, sampler: RankSampler) -> Cursor:
        step = cursor.samples_per_step or sampler.step_size
        return self._next_epoch(cursor._replace(samples_per_step=step))

    def _track(self, cursor: Cursor) -> None:
        """Show the user which epoch is being read."""
        self.set_epoch(cursor.epoch)

    def _plain_rows(self, fetched: Any) -> SampleColumns | None:
        """Return the samples as columns, if `_decode` would only decode them."""
        return None

    def _rank_sampler(self, batch_size: int, topology: Topology | None = None) -> RankSampler:
        inherited = self._parent_topology if get_worker_info() else None
        topology = topology or self._topology or inherited or detect_topology()
        drop_last = topology.size > 1 if self.drop_last is None else self.drop_last
        return RankSampler(topology, batch_size, drop_last)

    def _upcoming(self, sampler: RankSampler) -> Cursor:
        if self._resuming:
            return self._cursor
        return self._begin(self._cursor, sampler)._replace(epoch=self.current_epoch)

    def _samples(self) -> Iterator[Any]:
        sampler, (worker, workers) = self._rank_sampler(1), worker_topology()
        cursor = self._cursor = self._upcoming(sampler)
        self._resuming = False
        self._track(cursor)
        reader, position, size = self._epoch_reader(cursor), cursor.position, sampler.step_size
        if self._topology is not None:
            worker, workers = 0, 1
        with closing(reader):
            if reader.seekable and reader.length is not None:
                # Each step but the last ones has one sample, so it needs no `BatchRange`.
                rank, full = sampler.topology.rank, sampler.full_steps(reader.length - position)
                own = range(position + rank, position + full * size, size)
                own = own[(worker - own.start // size) % workers :: workers]
                for span, fetched in read_range_ahead(reader, own):
                    ends = range(span.start - rank + size, span.stop - rank + size, span.step)
                    samples = self._decoded_lazily(fetched, len(span))
                    for self._position, sample in zip(ends, samples, strict=True):
                        yield sample
                position += full * size
            steps = sampler.steps(position, reader.reach)
            if workers > 1:
                steps = (s for s in steps if s.start // size % workers == worker)
            for run, fetched in read_ahead(reader, steps, 1):
                yield from self._run_samples(reader, run, fetched)
        self._cursor = self._cursor._replace(finished=True)
        self.set_epoch(cursor.epoch + 1)

    def _decoded_lazily(self, fetched: Any, count: int) -> Iterator[Any]:
        parts = (fetched[at : at + _DECODED_AT_ONCE] for at in range(0, count, _DECODED_AT_ONCE))
        return chain.from_iterable(self._decode(part) for part in parts)

    def _run_samples(
        self, reader: EpochReader, run: list[BatchRange], fetched: Any
    ) -> Iterator[Any]:
        samples = self._decoded_lazily(fetched, sum(step.stop - step.start for step in run))
        epoch, _, _, offset, per_step, _ = self._cursor
        for step in run:
            for position in range(step.start + 1, step.stop + 1):
                sample = next(samples)
                if position == step.stop:
                    states = reader.snapshot(step.end)
                    self._cursor = Cursor(epoch, step.end, False, offset, per_step, states)
                yield sample


def known_length(reader: EpochReader) -> int:
    """Return an epoch's length. TypeError tells `list()` and Lightning that there is none."""
    if reader.length is None:
        raise TypeError("This data set is endless, or has a source without a length.")
    return reader.length


def as_stream(source: Iterable[Any]) -> Stream:
    """Return a source itself if it can seek, or else a stream that plays it."""
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise OptionError(f"Expected a data set or an iterable. Found {type(source).__name__}.")
    if isinstance(source, str | bytes):
        raise OptionError(f"Expected a data set. For a path, use StreamingDataset({source!r}).")
    if not isinstance(source, Stream):
        return IterableStream(source)
    custom = type(source).__iter__ is not Stream.__iter__
    custom = custom or type(source).__next__ is not Stream.__next__
    return IterableStream(source) if custom else source


class IterableStream(Stream):
    """A plain iterable, or one of our data sets whose subclass has its own `__iter__`."""

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__(None, False)
        self.source, self._forwarded_epoch = source, 0

    def set_shuffle(self, shuffle: bool) -> None:
        self._forward("set_shuffle", shuffle)

    def set_epoch(self, current_epoch: int) -> None:
        super().set_epoch(current_epoch)
        # This is called for every batch, and the source may take it as a cue to start over.
        if self._forwarded_epoch != current_epoch:
            self._forwarded_epoch = current_epoch
            self._forward("set_epoch", current_epoch)

    def _forward(self, method: str, value: Any) -> None:
        if hasattr(self.source, method):
            getattr(self.source, method)(value)

    def _rank_sampler(self, batch_size: int, topology: Topology | None = None) -> RankSampler:
        if isinstance(self.source, Stream):
            return self.source._rank_sampler(batch_size, topology)
        return super()._rank_sampler(batch_size, topology)

    def _epoch_reader(self, cursor: Cursor, cycle: bool = False) -> EpochReader:
        source = self.source
        if isinstance(source, Stream):
            # It must give every rank's samples, and may give more or fewer than its `len`.
            whole = copy.copy(source)
            whole._topology, whole._resuming, whole.current_epoch = Topology(), False, cursor.epoch
            source = _Unsized(whole)
        return IterableCursor(source, cursor.iterables, cycle)

    def _decode(self, fetched: Any) -> list[Any]:
        return list(fetched)

    def _identity(self) -> Any:
        if isinstance(self.source, Stream):
            return ["played", self.source._identity()]
        return ["iterable", length_of(self.source)]


class _Unsized:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[Any]:
        yield from self._stream
