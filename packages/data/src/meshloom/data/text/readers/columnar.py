"""Parquet and Arrow files, a batch at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.data.text.limits import MAX_ROW_CHARS, ROW_TOO_LARGE
from meshloom.data.text.rows import Row, RowError, quote
from meshloom.data.text.schema.columns import is_header
from meshloom.data.text.schema.values import parse_json

_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[Row]:
    """Yield the rows of a Parquet file."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        yield from _rows(file.iter_batches(_BATCH_ROWS))


def read_arrow(path: Path) -> Iterator[Row]:
    """Yield the rows of an Arrow file or stream, which is what `datasets` saves."""
    import pyarrow as pa

    with pa.OSFile(str(path)) as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_file:
            reader = pa.ipc.open_file(file)
            yield from _rows(map(reader.get_batch, range(reader.num_record_batches)))
        else:
            yield from _rows(pa.ipc.open_stream(file))


def _rows(batches: Iterator[Any]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        for part in _parts(batch):
            size = part.nbytes // len(part)
            if size > MAX_ROW_CHARS:
                yield Row(number := number + 1, RowError(ROW_TOO_LARGE, "too_large"), 0)
                continue
            for row in _values(part):
                yield Row(number := number + 1, row, size)


def _values(part: Any) -> Iterator[dict[str, Any] | RowError]:
    names = Counter(part.schema.names)
    if twice := [name for name in names if names[name] > 1 and is_header([name], {})]:
        yield from [RowError(f"two columns are named {quote(twice[0])}; rename one")] * len(part)
        return
    yield from arrow_rows(part)


def arrow_rows(table: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows of an Arrow table or batch as their author had them."""
    readers = {field.name: read for field in table.schema if (read := _reader(field.type))}
    for row in table.to_pylist():
        for name, read in readers.items():
            try:
                row[name] = None if row[name] is None else read(row[name])
            except RowError as error:  # A bad cell matters only in a column that is used.
                row[name] = error
        yield row


def _reader(kind: Any) -> Callable[[Any], Any] | None:
    """Return what restores a value of an Arrow type, or None if Arrow gives it back as it was."""
    import pyarrow as pa

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: parse_json(text, "a value of the JSON type")
    if kind == pa.float32():  # As a double, the answer 0.1 would be 0.10000000149011612.
        return lambda number: float(str(np.float32(number)))
    if pa.types.is_map(kind):
        item = _reader(kind.item_type)
        return lambda pairs: {str(key): _restored(item, value) for key, value in pairs}
    if pa.types.is_struct(kind):  # It has the keys of all rows; those that one lacked are null.
        fields = {field.name: _reader(field.type) for field in kind}
        return lambda row: {k: _restored(fields[k], v) for k, v in row.items() if v is not None}
    if kind.num_fields == 1 and (element := _reader(kind.field(0).type)):
        return lambda values: [_restored(element, value) for value in values]
    return None


def _restored(read: Callable[[Any], Any] | None, value: Any) -> Any:
    return read(value) if read and value is not None else value


def _parts(batch: Any) -> Iterator[Any]:
    """Halve a batch until each part is small or a single row."""
    if len(batch) > 1 and (len(batch) > _BATCH_ROWS or batch.nbytes > MAX_ROW_CHARS):
        yield from _parts(batch.slice(0, len(batch) // 2))
        yield from _parts(batch.slice(len(batch) // 2))
    elif len(batch):
        yield batch
