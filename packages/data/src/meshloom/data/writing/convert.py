"""Rewriting a LitData data set or Parquet files as a shard folder."""

from collections.abc import Mapping
from typing import Any

from meshloom.data.errors import OptionError
from meshloom.data.format.schema import NONE, Field
from meshloom.data.progress import progress_bar
from meshloom.data.reading.reader import ShardReader
from meshloom.data.storage.store import Location, Options, is_same_place, normalize
from meshloom.data.writing.writer import ShardWriter


def convert(
    source: Location,
    output_dir: Location,
    *,
    chunk_size: int | None = None,
    chunk_bytes: int | str | None = None,
    compression: str | None = None,
    mode: str | None = None,
    block_size: int | None = None,
    allow_pickle: bool = False,
    storage_options: Options = None,
    verbose: bool = True,
) -> int:
    """Copy the samples of anything that `ShardReader` opens, in order. Return their number."""
    if is_same_place(source, output_dir):
        raise OptionError(f"Cannot convert {normalize(source)} in place. Name another folder.")
    reader = ShardReader(
        source, storage_options=storage_options, block_size=block_size, allow_pickle=allow_pickle
    )
    reader.pool.focus(1)
    writer = ShardWriter(
        output_dir,
        chunk_size=chunk_size,
        chunk_bytes=chunk_bytes,
        compression=compression,
        mode=mode,
        metadata=reader.metadata,
        storage_options=storage_options,
    )
    with writer, progress_bar("Converting", len(reader), verbose) as advance:
        writer._builder.expect(_open_schema(reader[0]) if len(reader) else None)
        for sample in reader:
            writer.write(sample)
            if not writer.rows % 1024:
                advance(1024)
        advance(writer.rows % 1024)
    return writer.rows


def _open_schema(sample: Any) -> Field | None:
    """Leave a table's columns untyped, because a nested record may be null in any row."""
    if not isinstance(sample, Mapping) or not sample:
        return None
    return Field("dict", keys=tuple(sample), fields=(NONE,) * len(sample))
