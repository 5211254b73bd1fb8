"""Reading Parquet files in place. Each row group is a shard, fetched by its byte range."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from meshloom.data.errors import CorruptDataError, DataError
from meshloom.data.format.manifest import digest
from meshloom.data.format.rows import SampleColumns
from meshloom.data.format.shardfile import Bytes
from meshloom.data.order.permutation import Indices
from meshloom.data.reading.source import Blob, OpenShard, ShardSource
from meshloom.data.storage.store import FileInfo, Store


class TableShard(OpenShard):
    """An Arrow table whose rows are dict samples."""

    in_memory = True

    def __init__(self, table: Any) -> None:
        self._batches = table.combine_chunks()

    def take(self, rows: Indices) -> SampleColumns:
        return SampleColumns.of(self._batches.take(rows).to_pylist())

    def check(self) -> None:
        try:
            self._batches.validate(full=True)
        except pa.ArrowException as error:
            raise CorruptDataError(str(error)) from None


class ParquetSource(ShardSource):
    """Parquet files with the same columns, in the order given."""

    kind = "parquet"

    def __init__(self, store: Store, files: list[FileInfo]) -> None:
        with ThreadPoolExecutor(16) as pool:
            footers = list(pool.map(partial(_read_footer, store), files))
        self._groups: list[tuple[FileInfo, Any, int]] = []
        for file, (footer, _) in zip(files, footers, strict=True):
            _check_columns(store, files[0], footers[0][0], file, footer)
            self._groups += [(file, footer, group) for group in range(footer.num_row_groups)]
        self._groups = [g for g in self._groups if g[1].row_group(g[2]).num_rows]
        groups = [footer.row_group(group) for _, footer, group in self._groups]
        self._url = store.url
        self.rows = np.array([group.num_rows for group in groups], np.int64)
        self.raw_bytes = sum(group.total_byte_size for group in groups)
        self.fingerprint, self.metadata = digest([checksum for _, checksum in footers]), {}

    def blob(self, shard: int) -> Blob:
        file, footer, group = self._groups[shard]
        start, stop = _span(footer.row_group(group))
        return Blob(file.name, digest([self._url, file, group]), stop - start, (start, stop))

    def open(self, shard: int, data: Bytes) -> OpenShard:
        file, footer, group = self._groups[shard]
        window = _Window(data, _span(footer.row_group(group))[0], file.size)
        try:
            reader = pq.ParquetFile(
                window, metadata=footer, pre_buffer=False, page_checksum_verification=True
            )
            table = reader.read_row_group(group, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise CorruptDataError(f"row group {group} cannot be decoded ({error})") from None
        return TableShard(table)


class _Window(io.RawIOBase):
    """A file of which only one range is at hand."""

    def __init__(self, data: Bytes, start: int, size: int) -> None:
        self._data, self._start, self._size, self._position = data, start, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        start = self._position - self._start
        self._position += size
        return self._data[start : start + size]


def _span(group: Any) -> tuple[int, int]:
    columns = [group.column(number) for number in range(group.num_columns)]
    starts = [min(c.dictionary_page_offset or 2**63, c.data_page_offset) for c in columns]
    stops = (start + c.total_compressed_size for start, c in zip(starts, columns, strict=True))
    return min(starts), max(stops)


def _read_footer(store: Store, file: FileInfo) -> tuple[Any, str]:
    try:
        tail = store.read(file.name, (max(0, file.size - 65536), file.size)) if file.size else b""
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(b"PAR1") and len(tail) < length <= file.size:
            tail = store.read(file.name, (file.size - length, file.size))
        return pq.read_metadata(pa.BufferReader(tail)), xxhash.xxh3_128_hexdigest(tail[-length:])
    except DataError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise CorruptDataError(
            f"{store.url}/{file.name} is not a whole Parquet file ({error}). Copy it again."
        ) from None


def _check_columns(
    store: Store, first: FileInfo, expected: Any, file: FileInfo, footer: Any
) -> None:
    ours, theirs = _types(expected), _types(footer)
    for name in ours.keys() | theirs.keys():
        pair = ours.get(name, "missing"), theirs.get(name, "missing")
        if pair[0] != pair[1] and ("null" not in pair or "missing" in pair):
            raise DataError(
                f"In {store.url}, the column {name!r} is {pair[0]} in {first.name} but {pair[1]} "
                f"in {file.name}. Select files of one kind with a glob."
            )


def _types(footer: Any) -> dict[str, str]:
    return {f.name: str(f.type).replace("large_", "") for f in footer.schema.to_arrow_schema()}
