"""Checking every byte of a data set."""

import tempfile
from dataclasses import dataclass
from operator import methodcaller

from meshloom.data.errors import CorruptDataError
from meshloom.data.progress import progress_bar
from meshloom.data.reading.detect import open_source
from meshloom.data.reading.pool import ShardPool
from meshloom.data.storage.cache import DownloadCache
from meshloom.data.storage.store import LocalStore, Location, Options


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`: a data set's size, and its damaged shards."""

    kind: str
    """The format. Only "meshloom" is sure to have checksums; others get a check of structure."""
    shards: int
    rows: int
    bytes: int
    """The size when decompressed."""
    problems: list[str]
    """A message for each shard that is missing or damaged."""

    @property
    def ok(self) -> bool:
        """Whether every shard is sound."""
        return not self.problems


def verify(
    input_dir: Location, storage_options: Options = None, verbose: bool = False
) -> Verification:
    """Read every shard from where it is stored, never from a cache, and report the bad ones."""
    store, source = open_source(input_dir, storage_options, None, False)
    count, problems = len(source.rows), []
    with tempfile.TemporaryDirectory() as empty, progress_bar("Verifying", count, verbose) as step:
        # A cache of one byte keeps nothing, so remote shards pass through memory.
        cache = None if isinstance(store, LocalStore) else DownloadCache(empty, 1)
        for shard in range(count):
            try:
                ShardPool(store, source, cache, 1).use(shard, methodcaller("check"))
            except CorruptDataError as error:
                problems.append(str(error))
            step(1)
    rows, size = int(source.rows.sum()), source.raw_bytes
    return Verification(kind=source.kind, shards=count, rows=rows, bytes=size, problems=problems)
