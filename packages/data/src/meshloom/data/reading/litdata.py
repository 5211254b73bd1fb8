"""Reading the chunks that LitData writes, in place."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import zstandard

from meshloom.data.errors import CorruptDataError, DataError, OptionError
from meshloom.data.format.arrays import Array, storage_dtype
from meshloom.data.format.manifest import damaged_index, digest
from meshloom.data.format.rows import Column, SampleColumns
from meshloom.data.format.schema import Field
from meshloom.data.format.shardfile import Bytes
from meshloom.data.order.permutation import Indices
from meshloom.data.reading.litdata_items import ItemDecoder, token_field
from meshloom.data.reading.source import Blob, OpenShard, ShardSource, check_size

_PACKED_NAME = re.compile(r".*\.zstd(:\d+)?\.bin")
_ARROW_MARK, _FRAMED_MARK, _ZSTD_MARK = b"LDARW01\0", b"LDFZ01\0\0", b"\x28\xb5\x2f\xfd"
_FRAME = np.dtype(
    [("first", "<u4"), ("count", "<u4"), ("start", "<u8"), ("size", "<u4"), ("raw", "<u4")]
)


class LitDataSource(ShardSource):
    """A LitData data set. Token chunks give blocks of `block_size`, or else whole documents."""

    kind = "litdata"

    def __init__(
        self, index: dict[str, Any], url: str, block_size: int | None, allow_pickle: bool
    ) -> None:
        self._url, self._block_size, self.metadata = url, block_size, {}
        self._version = digest([url, index])
        try:
            config, self._chunks = index["config"] or {}, index["chunks"]
            _refuse_unsupported(config, url, block_size)
            self._tokens = (
                token_field(config) if config.get("item_loader") == "TokensLoader" else None
            )
            self._decode = ItemDecoder(config, allow_pickle)
            self._packed_items = config.get("compression_level") == "sample"
            self._tally()
        except DataError:
            raise
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise damaged_index(url, error) from None
        # Without checksums, the time of writing is all that tells two data sets of one size apart.
        self.fingerprint = digest([index, block_size])

    def blob(self, shard: int) -> Blob:
        name, size = self._chunks[shard]["filename"], self._chunks[shard]["chunk_bytes"]
        # LitData, reading a local folder, replaces each compressed chunk by its expansion.
        if _PACKED_NAME.fullmatch(name) and not Path(self._url, name).exists():
            expanded = name[: name.rindex(".zstd")] + ".bin"
            name = expanded if Path(self._url, expanded).exists() else name
        # The index gives the size before compression, which zstd can exceed by a little.
        bound = size + size // 128 + 64 if _PACKED_NAME.fullmatch(name) else size
        return Blob(name, digest([self._version, name]), bound)

    def open(self, shard: int, data: Bytes) -> OpenShard:
        chunk = self._chunks[shard]
        with _symptoms():
            packed = bool(_PACKED_NAME.fullmatch(chunk["filename"])) and data[:4] == _ZSTD_MARK
            data = _expand(data, chunk["chunk_bytes"]) if packed else data
            check_size(data, chunk["chunk_bytes"])
            opened = self._interpret(data, chunk["chunk_size"], int(self.rows[shard]))
        opened.in_memory |= packed
        return opened

    def _tally(self) -> None:
        for chunk in self._chunks:
            name = PurePosixPath(chunk["filename"].replace("\\", "/"))
            if name.is_absolute() or ".." in name.parts:
                raise ValueError(f"the file {str(name)!r} lies outside the folder")
        counts = [chunk["dim" if self._block_size else "chunk_size"] for chunk in self._chunks]
        if not all(type(count) is int and 0 <= count < 2**32 for count in counts):
            raise ValueError("a chunk's count is not valid")
        self.rows = np.array(counts, np.int64) // (self._block_size or 1)
        self.raw_bytes = sum(chunk["chunk_bytes"] for chunk in self._chunks)

    def _interpret(self, data: Bytes, count: int, rows: int) -> OpenShard:
        if not self._tokens and data[-8:] == _ARROW_MARK:
            return _arrow_chunk(data, count)
        if not self._tokens and data[:8] == _FRAMED_MARK:
            return _Items(*_unframe(data, count), self._decode, in_memory=True)
        bounds = _bounds(data, 0, 4, count)
        if bounds[0] != 4 * (count + 2) or bounds[-1] != len(data):
            raise CorruptDataError("its offsets do not span the file")
        if self._tokens and self._block_size:
            dtype = storage_dtype(self._tokens.dtype)
            tokens = np.frombuffer(data, dtype, rows * self._block_size, bounds[0])
            return _Blocks(tokens.reshape(rows, self._block_size), self._tokens)
        return _Items(data, bounds, self._decode, packed=self._packed_items)


class _Items(OpenShard):
    def __init__(
        self,
        data: Bytes,
        bounds: Array,
        decode: ItemDecoder,
        packed: bool = False,
        in_memory: bool = False,
    ) -> None:
        self._data, self._bounds, self._decode = data, bounds, decode
        self._packed, self.in_memory = packed, in_memory

    def take(self, rows: Indices) -> SampleColumns:
        spans = zip(self._bounds[rows].tolist(), self._bounds[rows + 1].tolist(), strict=True)
        items = [self._data[start:stop] for start, stop in spans]
        with _symptoms():
            if self._packed:
                items = [_expand(item) if item[:4] == _ZSTD_MARK else item for item in items]
            return SampleColumns.of(list(map(self._decode.split, items)), self._decode)

    def check(self) -> None:
        self.take(np.arange(len(self._bounds) - 1))


class _Blocks(OpenShard):
    def __init__(self, blocks: Array, field: Field) -> None:
        self._blocks, self._field = blocks, field

    def take(self, rows: Indices) -> SampleColumns:
        return SampleColumns(self._field, [Column(self._blocks.take(rows, 0), self._field)])

    def check(self) -> None:
        """Opening has checked the offsets, and any bytes are valid tokens."""


def _refuse_unsupported(config: dict[str, Any], url: str, block_size: int | None) -> None:
    loader = config.get("item_loader") or "PyTreeLoader"
    if config.get("encryption") or loader not in ("PyTreeLoader", "TokensLoader"):
        what = "is encrypted" if config.get("encryption") else f"was written for {loader}"
        raise DataError(f"{url} {what}, which is not supported. Rewrite it as plain samples.")
    if block_size and loader != "TokensLoader":
        raise OptionError(f"block_size needs token chunks, and {url} was not written as such.")


@contextmanager
def _symptoms() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, struct.error, zstandard.ZstdError) as error:
        raise CorruptDataError(f"it cannot be decoded ({error})") from None


def _expand(data: Bytes, limit: int = 2**32) -> bytes:
    """Decompress, in steps, because a damaged header may claim any size."""
    pieces, size = [], 0
    reader = zstandard.ZstdDecompressor().stream_reader(data)
    while size <= limit and (piece := reader.read(min(limit + 1, 1 << 20))):
        pieces.append(piece)
        size += len(piece)
    return b"".join(pieces)


def _bounds(data: Bytes, count_at: int, table_at: int, count: int) -> Array:
    (found,) = struct.unpack_from("<I", data, count_at)
    if found != count:
        raise CorruptDataError(f"it holds {found} samples instead of {count}")
    bounds = np.frombuffer(data, "<u4", count + 1, table_at).astype(np.int64)
    if (np.diff(bounds) < 0).any():
        raise CorruptDataError("its offsets are out of order")
    return bounds


def _unframe(data: Bytes, count: int) -> tuple[bytes, Array]:
    bounds = _bounds(data, 12, 24, count)
    frames = np.frombuffer(data, _FRAME, struct.unpack_from("<I", data, 20)[0], 28 + 4 * count)
    items = b"".join(_expand(data[at : at + size], raw) for _, _, at, size, raw in frames.tolist())
    check_size(items, bounds[-1])
    return items, bounds


def _arrow_chunk(data: Bytes, count: int) -> OpenShard:
    import pyarrow as pa

    from meshloom.data.reading.parquet import TableShard

    (length,) = struct.unpack_from("<I", data, len(data) - 12)
    payload = data[-12 - length : -12]
    try:
        read = pa.ipc.open_file if payload.startswith(b"ARROW1") else pa.ipc.open_stream
        table = read(payload).read_all()
        table.validate(full=True)
    except pa.ArrowException as error:
        raise CorruptDataError(f"its Arrow data cannot be decoded ({error})") from None
    if len(table) != count:
        raise CorruptDataError(f"it holds {len(table)} samples instead of {count}")
    return TableShard(table)
