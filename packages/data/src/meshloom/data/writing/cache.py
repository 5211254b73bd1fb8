"""`Cache`: writing a data set by assigning samples to indices."""

import copy
import heapq
import time
from collections.abc import Callable
from functools import cached_property
from operator import index as as_index
from typing import Any

from meshloom.data.errors import OptionError, WriteError
from meshloom.data.format.manifest import INDEX, ShardManifest, parse_index
from meshloom.data.litdata_options import check_litdata_options, token_loader
from meshloom.data.order.topology import detect_topology, worker_topology
from meshloom.data.reading.detect import is_dataset
from meshloom.data.reading.reader import ShardReader
from meshloom.data.storage.store import Location, Options, normalize
from meshloom.data.writing.builder import ShardBuilder, ShardLimits
from meshloom.data.writing.destination import Destination, extend

_IGNORED = ("compression_level", "compression_batch_size", "max_cache_size", "max_pre_download")
_REFUSED = ("encryption", "serializers")
_MAX_WAITING = 10_000


class Cache:
    """`cache[i] = sample`, then `done()`, then `merge()` to publish. It reads the result too.

    Samples are stored in the order of their indices; up to 10,000 may arrive early. Several ranks
    or loader workers may each write their own `Cache` to one shared folder. Their samples follow
    each other in the order of the writers.
    """

    def __init__(
        self,
        input_dir: Location,
        *,
        chunk_size: int | None = None,
        chunk_bytes: int | str | None = None,
        compression: str | None = None,
        mode: str | None = None,
        item_loader: Any = None,
        storage_options: Options = None,
        allow_pickle: bool = False,
        **litdata_options: Any,
    ) -> None:
        check_litdata_options(litdata_options, _IGNORED, _REFUSED)
        self.cache_dir = normalize(input_dir)
        self._limits = ShardLimits.parse(chunk_size, chunk_bytes, compression)
        self._mode, self._options, self._allow_pickle = mode, storage_options, allow_pickle
        self._tokens = token_loader(item_loader)
        self._waiting: dict[int, Any] = {}
        self._waiting_order: list[int] = []
        self._next, self._done, self._merged = 0, False, False

    @property
    def filled(self) -> bool:
        """Whether the folder holds a published data set."""
        return is_dataset(self.cache_dir, self._options)

    def __setitem__(self, index: int, sample: Any) -> None:
        if self._done:
            raise WriteError("done() has been called. Open another Cache with mode='append'.")
        if (index := as_index(index)) < self._next or index in self._waiting:
            raise OptionError(f"Index {index} is negative, was already written, or came too late.")
        builder = self._builder
        if index == self._next:
            builder.add(sample, index)
            self._next += 1
        else:
            self._waiting[index] = copy.deepcopy(sample)
            heapq.heappush(self._waiting_order, index)
        if self._waiting:
            self._write_waiting(_MAX_WAITING)

    def done(self) -> list[str]:
        """Write this process's last shard, and return the names of all its shards."""
        if not self._done:
            self._write_waiting(0)
            self._builder.flush()
            partial = self._target.staging / "index.partial"
            partial.write_bytes(self._builder.manifest().to_bytes())
            partial.replace(self._target.staging / INDEX)
            self._target.close(keep=True)
            self._done = True
        return [shard.name for shard in self._builder.shards]

    def merge(self, num_workers: int = 1, *, timeout: float = 600) -> None:
        """Wait for the `done()` of `num_workers` writers on each rank, and publish.

        Rank 0 publishes; the other ranks wait for it.
        """
        if self._merged:
            return
        if "_target" in vars(self):
            self.done()
        rank, ranks = detect_topology()
        if rank == 0:
            self._publish(ranks * max(num_workers, 1), timeout)
        else:
            part = self._target.staging if self._done else None
            _wait(lambda: self.filled and not (part and part.exists()), timeout, "rank 0 to merge")
        self._merged = True
        vars(self).pop("_reader", None)

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> Any:
        return self._reader[index]

    @cached_property
    def _reader(self) -> ShardReader:
        return ShardReader(
            self.cache_dir,
            storage_options=self._options,
            block_size=self._tokens.block_size if self._tokens else None,
            allow_pickle=self._allow_pickle,
        )

    @cached_property
    def _target(self) -> Destination:
        worker, workers = worker_topology()
        job = f"writer {detect_topology().rank * workers + worker}"
        target = Destination(self.cache_dir, self._mode, self._options, job)
        # It may be left from a run that was cancelled before its merge.
        (target.staging / INDEX).unlink(missing_ok=True)
        return target

    @cached_property
    def _builder(self) -> ShardBuilder:
        target, tokens = self._target, self._tokens is not None
        return ShardBuilder(target.staging, self._limits, target.base.schema, target.upload, tokens)

    def _write_waiting(self, most: int) -> None:
        order = self._waiting_order
        while order and (order[0] == self._next or len(order) > most):
            index = heapq.heappop(order)
            self._next = index + 1
            self._builder.add(self._waiting.pop(index), index)

    def _publish(self, writers: int, timeout: float) -> None:
        target = Destination(self.cache_dir, self._mode, self._options)
        try:
            parts = [target.staging_of(f"writer {writer}") for writer in range(writers + 1)]
            if parts.pop().exists() and not self._done:
                raise WriteError(f"More than {writers} processes wrote. Pass merge(num_workers).")
            manifest = copy.deepcopy(target.base)
            for writer, part in enumerate(parts):
                _wait((part / INDEX).exists, timeout, f"done() of writer {writer}")
                index = parse_index((part / INDEX).read_bytes(), str(part))
                extend(manifest, ShardManifest.from_json(index, str(part)), f"0 of writer {writer}")
            for path in (path for part in parts for path in part.glob("shard-*")):
                path.replace(target.staging / path.name)
            manifest.aligned = False
            target.publish(manifest)
        finally:
            target.close()


def _wait(ready: Callable[[], bool], timeout: float, what: str) -> None:
    deadline = time.monotonic() + timeout
    while not ready():
        if time.monotonic() > deadline:
            raise WriteError(f"Waited {timeout:g} s for {what}. Nothing was published.")
        time.sleep(0.02)
