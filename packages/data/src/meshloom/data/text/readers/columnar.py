"""Parquet and Arrow files, a batch at a time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.data.text.limits import MAX_ROW_CHARS, ROW_TOO_LARGE
from meshloom.data.text.rows import Row, RowError, quote
from meshloom.data.text.schema.columns import is_header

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
    nested = [field.name for field in part.schema if field.type.num_fields]
    singles = [field.name for field in part.schema if field.type == "float32"]
    for row in part.to_pylist():
        row.update((name, _without_nulls(row[name])) for name in nested)
        # As a double, the answer 0.1 would be 0.10000000149011612.
        row.update((name, row[name] and float(str(np.float32(row[name])))) for name in singles)
        yield row


def _parts(batch: Any) -> Iterator[Any]:
    """Halve a batch until each part is small or a single row."""
    if len(batch) > 1 and (len(batch) > _BATCH_ROWS or batch.nbytes > MAX_ROW_CHARS):
        yield from _parts(batch.slice(0, len(batch) // 2))
        yield from _parts(batch.slice(len(batch) // 2))
    elif len(batch):
        yield batch


def _without_nulls(value: Any) -> Any:
    """A struct has the keys of all rows; those that this row never had are null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
