"""`StreamingDataLoader`: batches, workers and a state that fits any topology."""

import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torchdata.stateful_dataloader import StatefulDataLoader

from meshloom.data.errors import OptionError
from meshloom.data.litdata_options import check_litdata_options
from meshloom.data.order.sampler import RankSampler
from meshloom.data.order.topology import detect_topology, topology_of
from meshloom.data.storage.store import Location
from meshloom.data.streaming.base import Stream, as_stream, known_length
from meshloom.data.streaming.collate import BatchCollator, BatchRequest
from meshloom.data.streaming.cursor import Cursor
from meshloom.data.streaming.epoch_reader import read_ahead
from meshloom.data.streaming.trace import Trace


class StreamingDataLoader(StatefulDataLoader):  # type: ignore[misc]
    """A data loader for streaming data sets, whose state resumes on any ranks and workers.

    Keywords that are not listed here are those of torch's `DataLoader`.

    Args:
        batch_size: Samples for each rank in a step.
        shuffle: If given, it is set on the data set and its sources. So is `drop_last`.
        data_parallel: The ranks that read different samples: a process group, a device mesh or a
            (rank, size) pair. By default all ranks do.
        dataset_change_policy: What loading a mid-epoch state of other data does: "error" or
            "next_epoch".
        profile_batches: The number of batches to record in `result.json`, a Chrome trace.
    """

    def __init__(
        self,
        dataset: Stream,
        batch_size: int = 1,
        *,
        num_workers: int = 0,
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        data_parallel: Any = None,
        dataset_change_policy: str = "error",
        profile_batches: bool | int = False,
        profile_skip_batches: int = 0,
        profile_dir: Location | None = None,
        profile_cprofile: bool = False,
        **kwargs: Any,
    ) -> None:
        _check_arguments(dataset, batch_size, dataset_change_policy)
        check_litdata_options({"profile_cprofile": profile_cprofile}, (), ("profile_cprofile",))
        # A position says which batches were consumed only if they come in order.
        kwargs["in_order"] = True
        with _without_torchdata_noise():
            super().__init__(
                dataset, batch_size, num_workers=num_workers, collate_fn=collate_fn, **kwargs
            )
        if shuffle is not None:
            dataset.set_shuffle(shuffle)
        if drop_last is not None:
            dataset.set_drop_last(drop_last)
        self.dataset_change_policy = dataset_change_policy
        self.restore = False
        """True from loading a mid-epoch state until that epoch is finished."""
        self._stream, self._cursor, self._pass = as_stream(dataset), Cursor(), 0
        self._topology = None if data_parallel is None else topology_of(data_parallel)
        self._default_collate_fn = None if collate_fn else self.collate_fn
        self._requests = _RequestSampler()
        self._worker_loader: Any = None
        self._trace: Trace | None = None
        if profile_batches:
            count = None if profile_batches is True else profile_batches
            self._trace = Trace(Path(profile_dir or ".").absolute(), count, profile_skip_batches)

    @property
    def current_epoch(self) -> int:
        """0 before the first pass, 1 during it, and so on."""
        return self._cursor.epoch

    @current_epoch.setter
    def current_epoch(self, epoch: int) -> None:
        self._cursor, self.restore = self._cursor._replace(epoch=epoch, finished=True), False

    def __len__(self) -> int:
        """The batches in a whole epoch, the same on every rank."""
        sampler, cursor = self._rank_sampler(), self._cursor
        if not cursor.mid_epoch:
            cursor = self._stream._begin(cursor, sampler)
        return sampler.count(known_length(self._stream._epoch_reader(cursor)))[0]

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that an iterator that is never advanced does not cost an epoch.
        sampler = self._rank_sampler()
        if not self.restore:
            self._cursor = self._stream._begin(self._cursor, sampler)
        self._pass = this_pass = self._pass + 1
        self._stream._track(self._cursor)
        trace = self._trace if self._trace and detect_topology().rank == 0 else None
        with closing(self._batches(sampler, trace)) as batches:
            for cursor, batch in batches:
                self._cursor = cursor
                # Lightning stops at `len` batches and never sees the end of the iterator.
                if cursor.finished:
                    self.restore = False
                yield batch
                if self._pass != this_pass and not cursor.finished:
                    raise RuntimeError("This iterator was replaced by a later one or by a state.")
        if self._pass == this_pass:
            self._cursor, self.restore = self._cursor._replace(finished=True), False

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches handed out so far. It is the same on every rank."""
        return self._cursor.to_state(self._stream._fingerprint())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Carry on from a state, saved with any number of ranks and workers and any batch size."""
        cursor = self._stream._resume_cursor(state_dict, self.dataset_change_policy)
        if not cursor.epoch:
            return
        if cursor.finished and not state_dict["finished"]:
            warnings.warn(
                f"The dataset has changed: leaving epoch {cursor.epoch} after "
                f"{state_dict['position']} samples and starting the next.",
                stacklevel=2,
            )
        self._cursor, self.restore, self._pass = cursor, cursor.mid_epoch, self._pass + 1
        self._stream._track(cursor)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_worker_loader": None, "_requests": _RequestSampler()}

    def _rank_sampler(self) -> RankSampler:
        return self._stream._rank_sampler(self.batch_size, self._topology)

    def _batch_requests(self, sampler: RankSampler, trace: Trace | None) -> Generator[BatchRequest]:
        epoch, position, _, offset, per_step, _ = self._cursor
        reader = self._stream._epoch_reader(self._cursor)
        steps = sampler.steps(position, reader.reach)
        with closing(read_ahead(reader, steps, sampler.batch_size, trace)) as runs:
            for run, fetched in runs:
                stop = 0
                for step in run:
                    start, stop = stop, stop + step.stop - step.start
                    empty = start == stop
                    part = reader.fetch(np.array([step.end - 1])) if empty else fetched[start:stop]
                    states = reader.snapshot(step.end)
                    after = Cursor(epoch, step.end, step.last, offset, per_step, states)
                    yield BatchRequest(part, after, empty, trace is not None)

    def _batches(
        self, sampler: RankSampler, trace: Trace | None
    ) -> Generator[tuple[Cursor, Any], None, None]:
        cursors: deque[Cursor] = deque()

        def note(request: BatchRequest) -> BatchRequest:
            cursors.append(request.after)
            return request

        with closing(self._batch_requests(sampler, trace)) as requests:
            try:
                began = Trace.now()
                for batch, event in self._serve(map(note, requests)):
                    cursor = cursors.popleft()
                    if self.num_workers:
                        self._stream._track(cursor)
                    if trace:
                        trace.add(event, Trace.event("wait", began, position=cursor.position))
                        trace.end_batch()
                    yield cursor, batch
                    began = Trace.now()
            finally:
                if trace and not sys.is_finalizing():
                    trace.write()

    def _serve(self, requests: Iterator[BatchRequest]) -> Iterator[Any]:
        """Turn requests into batches: here, or through torchdata for its workers and pinning."""
        collate_fn = None if self.collate_fn is self._default_collate_fn else self.collate_fn
        collator = BatchCollator(self._stream, collate_fn)
        if not self.num_workers and not self.pin_memory:
            return map(collator.__getitem__, requests)
        self._requests.current = requests
        worker_loader: Iterable[Any] | None = self._worker_loader
        if worker_loader is None:
            with _without_torchdata_noise():
                worker_loader = StatefulDataLoader(
                    collator,
                    batch_size=None,
                    sampler=self._requests,
                    collate_fn=tuple,
                    snapshot_every_n_steps=None,
                    **{name: getattr(self, name) for name in _WORKER_OPTIONS},
                )
        self._worker_loader = worker_loader if self.persistent_workers else None
        return iter(worker_loader)


@contextmanager
def _without_torchdata_noise() -> Iterator[None]:
    """torchdata 0.11 calls a function that torch deprecates, which users can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'set_vital' is deprecated")
        yield


_WORKER_OPTIONS = (
    *("num_workers", "prefetch_factor", "persistent_workers", "worker_init_fn", "timeout"),
    *("multiprocessing_context", "generator", "pin_memory", "pin_memory_device"),
)


class _RequestSampler:
    """Outlives an epoch, as persistent workers keep their sampler."""

    def __init__(self) -> None:
        self.current: Iterator[BatchRequest] = iter(())

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.current


def _check_arguments(dataset: Any, batch_size: Any, policy: str) -> None:
    if not isinstance(dataset, Stream):
        raise OptionError(
            "dataset must be a StreamingDataset, a CombinedStreamingDataset or a "
            f"ParallelStreamingDataset of meshloom.data. Found {type(dataset).__name__}."
        )
    if not isinstance(batch_size, int) or batch_size < 1:
        raise OptionError(f"batch_size={batch_size!r} must be a whole number, at least 1.")
    if policy not in ("error", "next_epoch"):
        raise OptionError(f"dataset_change_policy={policy!r} must be 'error' or 'next_epoch'.")
