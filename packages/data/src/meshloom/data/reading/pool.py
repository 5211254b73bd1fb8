"""Fetches and opens shards for a reader."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from meshloom.data.errors import CorruptDataError, NotFoundError
from meshloom.data.format.shardfile import Bytes
from meshloom.data.reading.source import Blob, OpenShard, ShardSource
from meshloom.data.storage.cache import DownloadCache
from meshloom.data.storage.memory_map import SMALL, map_file
from meshloom.data.storage.remote import RemoteStore
from meshloom.data.storage.store import Store

T = TypeVar("T")

_DOWNLOADS = 3
"""How often a remote shard is fetched before its damage is believed."""
_THREADS = 4
_MAX_MAPS = 512
_POOLS: "weakref.WeakSet[ShardPool]" = weakref.WeakSet()


class ShardPool:
    """Keeps the most recently used shards open."""

    def __init__(
        self, store: Store, source: ShardSource, cache: DownloadCache | None, capacity: int
    ) -> None:
        self._store, self._source, self._cache, self._capacity = store, source, cache, capacity
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._open: OrderedDict[int, OpenShard] = OrderedDict()
        self._opening: dict[int, Future[OpenShard]] = {}
        self._ahead: dict[tuple[int, str], Future[None]] = {}
        self._focus: int | None = None
        self._urgent = ThreadPoolExecutor(_THREADS, "meshloom-open")
        self._background = ThreadPoolExecutor(_THREADS, "meshloom-prefetch")
        _POOLS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardPool, (self._store, self._source, self._cache, self._capacity)

    @property
    def capacity(self) -> int:
        """How many shards that cost memory or cache stay open."""
        return self._focus + 1 if self._focus else self._capacity

    @property
    def _roomy(self) -> bool:
        """Whether the cache keeps what is open. If not, shards are held in memory instead.

        A mapped file would keep its disk space after eviction, and a prefetched one might be
        evicted before its turn.
        """
        shards = max(len(self._source.rows), 1)
        needed = min(2 * self.capacity, shards) * self._source.stored_bytes // shards
        return self._cache is None or self._cache.max_size >= needed

    def use(self, shard: int, action: Callable[[OpenShard], T]) -> T:
        """Call `action` on a shard, fetching it again if it proves damaged."""
        attempts = _DOWNLOADS if self._cache else 1
        while True:
            try:
                return action(self._get(shard))
            except NotFoundError:
                raise self._failure(shard, "is missing") from None
            except CorruptDataError as error:
                with self._lock:
                    self._open.pop(shard, None)
                if self._cache:
                    self._cache.discard(self._source.blob(shard).key)
                if not (attempts := attempts - 1):
                    raise self._failure(shard, f"is damaged: {error}") from None

    def is_open(self, shard: int) -> bool:
        """Whether using the shard would need no fetching."""
        return shard in self._open

    def prepare(self, shards: list[int]) -> None:
        """Start opening, side by side, shards that are about to be used and are slow to open."""
        source = self._source
        if len(shards) > 1 and (self._cache or source.raw_bytes >= SMALL * len(source.rows)):
            with self._lock:
                for shard in shards[: self.capacity]:
                    slow = self._cache or not source.is_mapped(shard)
                    if slow and shard not in self._open and shard not in self._opening:
                        self._opening[shard] = self._urgent.submit(self._load, shard)

    def prefetch(self, shards: Iterable[int], warm: bool) -> None:
        """Download shards in the background, as far as the cache will keep them.

        With `warm`, also read and check them whole, and the open ones. That is far cheaper than a
        block at a time, if a good part of each is going to be read.
        """
        room, jobs = self._cache.max_size // 3 if self._cache and self._roomy else 0, {}
        with self._lock:
            opened = list(self._open)
        for shard in [*opened, *shards]:
            if self._cache and shard not in opened:
                if (room := room - self._source.blob(shard).size) >= 0:
                    jobs[shard, "download"] = self._download
            elif warm and self._source.is_mapped(shard):
                jobs[shard, "warm"] = self._warm
        self._ahead = {
            key: self._ahead.get(key) or self._background.submit(self._unless_exiting, job, key[0])
            for key, job in jobs.items()
        }

    def focus(self, shards: int | None) -> None:
        """Keep no more open than a pass needs that reads `shards` at a time. None ends the pass."""
        self._focus = shards
        if shards is None:
            ahead, self._ahead = self._ahead, {}
            for job in ahead.values():
                job.cancel()

    def _get(self, shard: int) -> OpenShard:
        with self._lock:
            if shard in self._open:
                self._open.move_to_end(shard)
                return self._open[shard]
            opening = self._opening.pop(shard, None)
        opened = opening.result() if opening else self._load(shard)
        # Local maps are nearly free, and a pass also has the next shards open to warm them.
        maps = 3 * self.capacity if self._focus else max(self.capacity, _MAX_MAPS)
        limit = self.capacity if opened.in_memory or self._cache else maps
        with self._lock:
            opened = self._open.setdefault(shard, opened)
            while len(self._open) > limit:
                self._open.popitem(last=False)
        return opened

    def _load(self, shard: int) -> OpenShard:
        return self._source.open(shard, self._bytes(self._source.blob(shard)))

    def _bytes(self, blob: Blob) -> Bytes:
        if self._cache is None and (blob.span is None or blob.is_mapped):
            return map_file(Path(self._store.url, blob.name), blob.span)
        # In a tight cache, the next download may evict this one as soon as it is complete.
        arrived: list[bytes] = []
        keep = None if self._roomy else lambda path: arrived.append(path.read_bytes())
        if self._cache and (path := self._cached(blob, keep)):
            if arrived:
                return arrived[0]
            with suppress(FileNotFoundError):
                return map_file(path) if self._roomy else path.read_bytes()
        return self._store.read(blob.name, blob.span)

    def _unless_exiting(self, job: Callable[[int], None], shard: int) -> None:
        """A job's failure is met again, and reported, when the shard is read."""
        # At exit, Python runs all queued work but refuses new. Asking makes this give up then.
        self._background.submit(int)
        job(shard)

    def _download(self, shard: int) -> None:
        self._cached(self._source.blob(shard))

    def _warm(self, shard: int) -> None:
        (self._open.get(shard) or self._get(shard)).warm()

    def _cached(self, blob: Blob, on_arrival: Callable[[Path], None] | None = None) -> Path | None:
        store = self._store
        assert self._cache
        assert isinstance(store, RemoteStore)

        def download(path: Path) -> None:
            store.download(blob.name, path, blob.span)
            if on_arrival:
                on_arrival(path)

        return self._cache.get(blob.key, blob.size, download)

    def _failure(self, shard: int, symptom: str) -> CorruptDataError:
        return CorruptDataError(
            f"The shard {self._store.url}/{self._source.blob(shard).name} {symptom}. "
            "Restore it from a copy or write the data again."
        )


def _reset_after_fork() -> None:
    """Threads do not survive a fork, and their locks and futures would never be released."""
    for pool in list(_POOLS):
        pool._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
