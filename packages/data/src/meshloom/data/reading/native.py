"""Reading our own shards."""

from pathlib import Path

import numpy as np
import xxhash
import zstandard

from meshloom.data.errors import CorruptDataError, OptionError
from meshloom.data.format.decode import read_column, read_fixed
from meshloom.data.format.manifest import ShardManifest, ShardTable, digest
from meshloom.data.format.rows import SampleColumns
from meshloom.data.format.schema import NONE, Field
from meshloom.data.format.shardfile import Bytes, ShardFile
from meshloom.data.order.permutation import Indices
from meshloom.data.reading.source import Blob, OpenShard, ShardSource, check_size
from meshloom.data.storage.memory_map import SMALL


class NativeSource(ShardSource):
    """A shard folder. With `block_size`, its samples are blocks of each shard's tokens."""

    kind = "meshloom"

    def __init__(
        self,
        manifest: ShardManifest,
        shards: ShardTable,
        folder: Path | None,
        block_size: int | None,
        allow_pickle: bool,
    ) -> None:
        self._shards, self.schema = shards, manifest.schema or NONE
        self._folder, self.block_size, self.allow_pickle = folder, block_size, allow_pickle
        self.rows, self.stored_bytes = shards.rows, int(shards.sizes.sum())
        self.raw_bytes = int(np.where(shards.raw_sizes, shards.raw_sizes, shards.sizes).sum())
        self.fingerprint, self.metadata = manifest.fingerprint(shards), manifest.metadata
        self.aligned, self.pickled = manifest.aligned, manifest.pickled
        self.leaves = [field for _, field in self.schema.leaves()]
        if block_size:
            if manifest.schema and self.schema.ndim != 1:
                raise OptionError(f"block_size needs samples of 1-D tokens, not {self.schema}.")
            self.rows = shards.tokens // block_size
            self.fingerprint = digest([self.fingerprint, block_size])

    def is_mapped(self, shard: int) -> bool:
        return bool(not self._shards.raw_sizes[shard] and self._shards.sizes[shard] >= SMALL)

    def blob(self, shard: int) -> Blob:
        entry = self._shards[shard]
        return Blob(entry.name, entry.checksum, entry.size)

    def open(self, shard: int, data: Bytes) -> OpenShard:
        entry, rows = self._shards[shard], int(self.rows[shard])
        check_size(data, entry.size)
        if not entry.raw_size:
            path = self._folder / entry.name if self._folder and not self.block_size else None
            return _NativeShard(self, ShardFile(data, entry.checksum, path), rows, in_memory=False)
        if xxhash.xxh3_128_hexdigest(data) != entry.checksum:
            raise CorruptDataError("it does not match its checksum")
        raw = zstandard.decompress(memoryview(data), max_output_size=entry.raw_size)
        return _NativeShard(self, ShardFile(raw, None), rows, in_memory=True)


class _NativeShard(OpenShard):
    def __init__(self, source: NativeSource, file: ShardFile, rows: int, in_memory: bool) -> None:
        self._source, self._file, self._rows, self.in_memory = source, file, rows, in_memory

    def take(self, rows: Indices) -> SampleColumns:
        source, entries = self._source, self._file.header["columns"]
        if source.block_size:
            return self._blocks(source.schema, entries[0]["data"], source.block_size, rows)
        columns = [
            read_column(self._file, entry, field, rows, source.allow_pickle)
            for entry, field in zip(entries, source.leaves, strict=True)
        ]
        return SampleColumns(source.schema, columns)

    def check(self) -> None:
        self._file.check_range(0, len(self._file.body))

    def warm(self) -> None:
        if not self._file.cell_file:
            self._file.check_in_one_go()

    def _blocks(self, field: Field, start: int, size: int, rows: Indices) -> SampleColumns:
        column = read_fixed(self._file, start, field, self._rows, [size], rows)
        return SampleColumns(field, [column])
