"""Cutting a run of samples into shard files."""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from operator import index
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
import zstandard

from meshloom.data.errors import OptionError, SampleError
from meshloom.data.format.encode import SampleEncoder, write_column
from meshloom.data.format.manifest import ShardInfo, ShardManifest
from meshloom.data.format.schema import Field, infer
from meshloom.data.format.shardfile import ShardFileWriter
from meshloom.data.sizes import parse_size


@dataclass(frozen=True)
class ShardLimits:
    """Where a shard ends, and how hard it is compressed (0: not at all)."""

    rows: int | None
    size: int | None
    level: int

    @classmethod
    def parse(
        cls, chunk_size: int | None, chunk_bytes: int | str | None, compression: str | None
    ) -> ShardLimits:
        """Check the user's arguments."""
        match = re.fullmatch(r"zstd(?::([1-9]|1\d|2[0-2]))?", str(compression))
        if compression is not None and not match:
            raise OptionError(
                f"compression={compression!r} is unknown. Use 'zstd', or 'zstd:1' to 'zstd:22'."
            )
        level = int(match[1] or 3) if match else 0
        if chunk_size is None:
            size = "64MB" if chunk_bytes is None else chunk_bytes
            return cls(None, parse_size(size, "chunk_bytes"), level)
        if chunk_bytes is not None:
            raise OptionError("Give chunk_size or chunk_bytes, not both.")
        if not hasattr(chunk_size, "__index__") or chunk_size < 1:
            raise OptionError(f"chunk_size={chunk_size!r} must be a number of samples, at least 1.")
        return cls(index(chunk_size), None, level)


class ShardBuilder:
    """Writes shards into a folder, and tells `on_shard` of each. It publishes nothing.

    With `count_tokens`, the limit on rows counts the elements of 1-D samples instead.
    """

    def __init__(
        self,
        folder: Path,
        limits: ShardLimits,
        schema: Field | None = None,
        on_shard: Callable[[ShardInfo], None] | None = None,
        count_tokens: bool = False,
    ) -> None:
        self._folder, self._limits, self._on_shard = folder, limits, on_shard
        self._tokens = count_tokens
        self._encoder: SampleEncoder | None = None
        self.expect(schema)
        self._limit = limits.rows or limits.size or 0
        self._cells: list[list[Any]] = []
        self._filled = 0
        self.shards: list[ShardInfo] = []

    def expect(self, schema: Field | None) -> None:
        """Hold samples to this schema and not to the first one's, unless they have one already."""
        if schema and self._encoder is None:
            self._encoder = SampleEncoder(schema)

    def add(self, sample: Any, label: object) -> None:
        """Take one sample, which `label` names in errors. A refused sample changes nothing."""
        encoder = self._encoder or SampleEncoder(infer(sample))
        try:
            if self._tokens and getattr(sample, "ndim", 0) != 1:
                raise SampleError(f"TokensLoader needs a 1-D array or tensor, not {infer(sample)}")
            cells, size = encoder.encode(sample)
        except SampleError as error:
            raise SampleError(f"Sample {label}: {error}.") from None
        self._encoder = encoder
        if self._limits.rows:
            size = len(sample) if self._tokens else 1
        if self._filled + size > self._limit:
            self.flush()
        self._cells.append(cells)
        self._filled += size

    @property
    def full(self) -> bool:
        """Whether the current shard has no room for another sample."""
        return self._filled >= self._limit

    def flush(self) -> None:
        """End the current shard, if it has any rows."""
        if not self._cells or self._encoder is None:
            return
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        with partial.open("wb") as file:
            shard = self._write(file, self._encoder)
        partial.replace(self._folder / shard.name)
        self._cells, self._filled = [], 0
        self.shards.append(shard)
        if self._on_shard:
            self._on_shard(shard)

    def manifest(self) -> ShardManifest:
        """Describe the shards written so far."""
        if self._encoder is None:
            return ShardManifest()
        pickled = any(leaf.pickled for leaf in self._encoder.leaves)
        return ShardManifest(self._encoder.schema, self.shards, pickled=pickled)

    def _write(self, file: BinaryIO, encoder: SampleEncoder) -> ShardInfo:
        compressor = _Compressor(file, self._limits.level) if self._limits.level else None
        writer = ShardFileWriter(compressor.write if compressor else file.write)
        columns = zip(encoder.leaves, zip(*self._cells, strict=True), strict=True)
        entries = [write_column(writer, leaf.field, cells) for leaf, cells in columns]
        rows, tokens = len(self._cells), 0
        checksum = writer.finish({"rows": rows, "columns": entries})
        if encoder.schema.ndim == 1:
            tokens = sum(cell[0][0] for (cell,) in self._cells if cell)
        if compressor:
            return ShardInfo(compressor.finish(), rows, file.tell(), writer.size, tokens)
        return ShardInfo(checksum, rows, writer.size, 0, tokens)


class _Compressor:
    """Compresses a whole file. It can only be read whole, so one checksum covers what is stored."""

    def __init__(self, file: BinaryIO, level: int) -> None:
        self._file, self._hash = file, xxhash.xxh3_128()
        self._zstd = zstandard.ZstdCompressor(level).compressobj()

    def write(self, data: bytes) -> None:
        self._store(self._zstd.compress(data))

    def finish(self) -> str:
        self._store(self._zstd.flush())
        return self._hash.hexdigest()

    def _store(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)
