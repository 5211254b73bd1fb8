"""Writing a data set from one process."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from meshloom.data.errors import OptionError, WriteError
from meshloom.data.format.manifest import as_json
from meshloom.data.storage.store import Location, Options
from meshloom.data.writing.builder import ShardBuilder, ShardLimits
from meshloom.data.writing.destination import Destination, extend


class ShardWriter:
    """Writes samples to a shard folder, in order, from one process.

    Leaving its `with` block publishes the samples. After an error, none is published.

    Args:
        output_dir: A path or a URL.
        chunk_size: Samples in a shard.
        chunk_bytes: Bytes in a shard, in place of `chunk_size`. The default is "64MB".
        compression: "zstd", or "zstd:LEVEL".
        mode: What to do with an existing data set: refuse (None), "append" or "overwrite".
        metadata: Any JSON to store in the index. The attribute may be changed until the end.
    """

    def __init__(
        self,
        output_dir: Location,
        *,
        chunk_size: int | None = None,
        chunk_bytes: int | str | None = None,
        compression: str | None = None,
        mode: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        storage_options: Options = None,
    ) -> None:
        limits = ShardLimits.parse(chunk_size, chunk_bytes, compression)
        given = as_json(dict(metadata or {}))
        target = self._target = Destination(output_dir, mode, storage_options)
        self._builder = ShardBuilder(target.staging, limits, target.base.schema, target.upload)
        self._closed = False
        self.metadata: dict[str, Any] = {**target.base.metadata, **given}
        self.rows = 0
        """The number of samples written so far."""

    def write(self, sample: Any) -> None:
        """Add one sample."""
        if self._closed:
            raise WriteError("This writer is closed. Open another one with mode='append'.")
        self._builder.add(sample, self.rows)
        self.rows += 1

    def write_batch(self, columns: Mapping[str, Any]) -> None:
        """Add dict samples, given as a sequence for each key. A 1-D array gives Python numbers."""
        lengths = {key: len(column) for key, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise OptionError(f"The columns of a batch must be equally long. Found {lengths}.")
        flat = [
            column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column
            for column in columns.values()
        ]
        for row in zip(*flat, strict=True):
            self.write(dict(zip(columns, row, strict=True)))

    def close(self) -> None:
        """Publish the data set."""
        if self._closed:
            return
        try:
            self._builder.flush()
            manifest = self._target.base
            extend(manifest, self._builder.manifest(), 0)
            manifest.metadata, manifest.aligned = self.metadata, False
            self._target.publish(manifest)
        finally:
            self.abort()

    def abort(self) -> None:
        """Throw away whatever has not been published."""
        self._closed = True
        self._target.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()
