"""The contract between `ShardReader` and a storage format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import xxhash

from meshloom.data.errors import CorruptDataError, NotFoundError
from meshloom.data.format.rows import SampleColumns
from meshloom.data.format.shardfile import Bytes
from meshloom.data.order.permutation import Indices
from meshloom.data.storage.store import FileInfo, Store

_SAMPLED_FILES, _SAMPLED_BYTES = 8, 1 << 16


class Blob(NamedTuple):
    """The place of one shard's bytes in a store."""

    name: str
    key: str
    """Names the content in the download cache."""
    size: int
    """The exact size, or else an upper bound."""
    span: tuple[int, int] | None = None
    """Where in the file they are, if not the whole of it."""
    is_mapped: bool = False
    """Whether a span of a local file is mapped, and so may come as a memoryview."""


class OpenShard(ABC):
    """One shard, mapped or in memory. Its methods raise `CorruptDataError` on damage."""

    in_memory = False
    """Whether it holds a decoded copy of its data."""

    @abstractmethod
    def take(self, rows: Indices) -> SampleColumns:
        """Copy out these rows."""

    @abstractmethod
    def check(self) -> None:
        """Check all that the format allows, without running code from it."""

    def warm(self) -> None:  # noqa: B027
        """Do now, on a spare thread, what would otherwise slow `take` down."""


class ShardSource(ABC):
    """A data set in one storage format, as a list of shards.

    A subclass sets the attributes from the data set's index, and implements `blob` and `open`. It
    fetches no shard itself: `ShardPool` reads the bytes that `blob` names and passes them to
    `open`.
    """

    kind: str
    rows: Indices
    """The samples in each shard."""
    raw_bytes: int
    """The size of all shards when decompressed."""
    fingerprint: str
    metadata: dict[str, Any]
    aligned = False
    pickled = False

    @property
    def revision(self) -> str:
        """Changes whenever a file is written again, even if `fingerprint` does not notice."""
        return self.fingerprint

    def is_mapped(self, shard: int) -> bool:
        """Whether opening a shard is free, and warming it worthwhile."""
        return False

    @cached_property
    def stored_bytes(self) -> int:
        """The size of all shards in the download cache."""
        return sum(self.blob(shard).size for shard in range(len(self.rows)))

    @abstractmethod
    def blob(self, shard: int) -> Blob:
        """Say where a shard is stored."""

    @abstractmethod
    def open(self, shard: int, data: Bytes) -> OpenShard:
        """Interpret a shard's bytes."""


def check_size(data: Bytes, size: int) -> None:
    """Refuse a file that was cut short or added to."""
    if len(data) != size:
        raise CorruptDataError(f"it has {len(data)} bytes instead of {size}")


def sampled_digest(store: Store, files: Sequence[FileInfo]) -> str:
    """Digest the start, middle and end of a few files, for formats that have no checksums."""
    content = xxhash.xxh3_128()
    for file in files[:: len(files) // _SAMPLED_FILES + 1]:
        with suppress(NotFoundError):  # That is reported when the shard is read.
            size = store.stat(file.name).size
            for start in sorted({0, size // 2, max(size - _SAMPLED_BYTES, 0)}) if size else ():
                content.update(store.read(file.name, (start, min(start + _SAMPLED_BYTES, size))))
    return content.hexdigest()
