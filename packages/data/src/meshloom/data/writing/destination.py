"""Where a write goes, and the one step that makes it visible."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from meshloom.data.errors import DataError, OptionError, SampleError, WriteError
from meshloom.data.format.manifest import (
    FORMAT,
    INDEX,
    ShardInfo,
    ShardManifest,
    digest,
    parse_index,
)
from meshloom.data.format.schema import unify
from meshloom.data.reading.detect import is_index
from meshloom.data.storage.cache import cache_home
from meshloom.data.storage.data_files import data_files, shard_indexes
from meshloom.data.storage.remote import RemoteStore
from meshloom.data.storage.store import Location, Options, open_store

_LOCK = "lock"


class Destination:
    """A folder or URL that is being written.

    Shards gather in `staging`. Until `publish` replaces the index, readers see what was there
    before. A write that names a `job` finds the files that a killed write of that name left.
    """

    def __init__(
        self, location: Location, mode: str | None, options: Options = None, job: str = ""
    ) -> None:
        if mode not in (None, "append", "overwrite"):
            raise OptionError(f"mode={mode!r} is unknown. Use None, 'append' or 'overwrite'.")
        store = self.store = open_store(location, options)
        if store.url.startswith("http"):
            raise OptionError(f"Cannot write to {store.url}. Use a folder, s3://, gs:// or az://.")
        self._remote = store if isinstance(store, RemoteStore) else None
        self._previous = store.read_if_present(INDEX)
        self._refuse_to_cover()
        self.base = self._base(mode)
        """What the new shards are added to."""
        self._root = Path(store.url, ".writing")
        if self._remote:
            self._root = cache_home() / "uploads" / digest(store.url)
        self.staging = self.staging_of(job or uuid.uuid4().hex)
        # The workers of a killed job may hold its lock for a moment longer.
        self._lock = FileLock(self.staging / _LOCK, timeout=1, thread_local=False)
        self._claim()

    def staging_of(self, job: str) -> Path:
        """Return where a job's shards gather."""
        return self._root / digest([job, self.base.fingerprint()])

    def upload(self, shard: ShardInfo) -> None:
        """Upload a finished shard and free its disk space. A local one waits for `publish`."""
        path = self.staging / shard.name
        if self._remote and path.exists():
            self._remote.upload(shard.name, path)
            path.unlink()

    def publish(self, manifest: ShardManifest) -> None:
        """Make the manifest current, then remove the shards that it no longer lists."""
        index, names = manifest.to_bytes(), {shard.name for shard in manifest.shards}
        for shard in manifest.shards:
            self.upload(shard)
        if self._remote:
            self._remote.swap(INDEX, self._previous, index)
            for name in self._previous_names() - names:
                self._remote.delete(name)
        with self._exclusive():
            if not self._remote:
                self._publish_locally(Path(self.store.url), index, names)
            self._lock.release()
            self._remove_abandoned()
        self._remove_root()

    def close(self, keep: bool = False) -> None:
        """Give up without publishing. With `keep`, the same job can carry on later."""
        self._lock.release()
        if not keep:
            shutil.rmtree(self.staging, ignore_errors=True)
            self._remove_root()

    def _refuse_to_cover(self) -> None:
        """An index stands for its whole folder, so it would hide the data files there."""
        if self._previous is not None and is_index(self._previous):
            return
        names = []
        with contextlib.suppress(DataError):  # Some keys may write to a bucket, but not list it.
            names = [entry.name for entry in self.store.entries()]
        if self._previous is not None and INDEX not in shard_indexes(names):
            cause = f"an {INDEX} that meshloom did not write, which the shards' own would replace"
        elif files := data_files(names):
            cause = f"data files such as {files[0]}, which shards there would hide"
        else:
            return
        raise WriteError(
            f"{self.store.url} holds {cause}. Name a folder of their own, such as "
            f"{self.store.url}/shards."
        )

    def _base(self, mode: str | None) -> ShardManifest:
        if self._previous is None or mode == "overwrite":
            return ShardManifest()
        if mode is None:
            raise WriteError(
                f"{self.store.url} already holds a data set. "
                "Choose another folder, or use mode='append' or mode='overwrite'."
            )
        index = parse_index(self._previous, self.store.url)
        if index.get("format") != FORMAT:
            raise WriteError(
                f"{self.store.url} is in another format. Run `meshloom data convert` to append."
            )
        return ShardManifest.from_json(index, self.store.url)

    def _previous_names(self) -> set[str]:
        with contextlib.suppress(DataError):
            index = parse_index(self._previous or b"", self.store.url)
            return {shard.name for shard in ShardManifest.from_json(index, self.store.url).shards}
        return set()

    def _claim(self) -> None:
        try:
            with self._exclusive():
                self.staging.mkdir(exist_ok=True)
                self._lock.acquire()
        except Timeout:
            raise WriteError(f"Another process is doing this write to {self.store.url}.") from None
        except OSError as error:
            raise WriteError(f"Cannot write to {self.store.url}: {error.strerror}.") from None

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        self._root.mkdir(parents=True, exist_ok=True)
        with FileLock(self._root / _LOCK):
            yield

    def _publish_locally(self, folder: Path, index: bytes, names: set[str]) -> None:
        if self.store.read_if_present(INDEX) != self._previous:
            raise WriteError(f"Another job published to {folder} during this write. Run it again.")
        (self.staging / INDEX).write_bytes(index)
        staged = [path for name in names if (path := self.staging / name).exists()]
        if missing := names - {p.name for p in [*staged, *folder.iterdir()]}:
            raise WriteError(f"The shard {min(missing)} is missing from {folder}. Write it again.")
        if self._previous is not None:
            # The old data is about to go, so the new must first survive a power cut.
            _sync([*staged, self.staging / INDEX])
        for path in staged:
            path.replace(folder / path.name)
        (self.staging / INDEX).replace(folder / INDEX)
        for name in self._previous_names() - names:
            (folder / name).unlink(missing_ok=True)

    def _remove_abandoned(self) -> None:
        for folder in filter(Path.is_dir, list(self._root.glob("[0-9a-f]" * 32))):
            with contextlib.suppress(Timeout), FileLock(folder / _LOCK, timeout=0):
                shutil.rmtree(folder, ignore_errors=True)

    def _remove_root(self) -> None:
        with contextlib.suppress(OSError):
            if all(path.name == _LOCK for path in self._root.iterdir()):
                shutil.rmtree(self._root)


def extend(manifest: ShardManifest, more: ShardManifest, label: object) -> None:
    """Add a run of shards to a manifest. `label` names the run's first sample."""
    if more.schema:
        try:
            manifest.schema = unify(manifest.schema or more.schema, more.schema)
        except SampleError as error:
            raise SampleError(f"Sample {label}: {error}.") from None
    manifest.shards += more.shards
    manifest.pickled |= more.pickled


def _sync(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
