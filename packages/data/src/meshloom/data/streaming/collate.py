"""The half of loading that may run in a worker: decoding, transforming and collating."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from meshloom.data.format.arrays import to_tensor
from meshloom.data.format.rows import Column
from meshloom.data.format.schema import Field
from meshloom.data.streaming.base import Stream
from meshloom.data.streaming.cursor import Cursor
from meshloom.data.streaming.trace import Trace


class BatchRequest(NamedTuple):
    """One batch's undecoded samples, and the cursor that holds after the batch."""

    fetched: Any
    after: Cursor
    empty: bool
    """This rank has no sample left. `fetched` holds one only to show the batch's structure."""
    timed: bool


class BatchCollator(Dataset[Any]):
    """Decodes and collates a `BatchRequest`. As a map-style data set, it runs in workers."""

    def __init__(self, stream: Stream, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self._stream, self._collate_fn = stream, collate_fn
        # Until it has freed one large block, glibc hands each batch's memory back to the kernel,
        # and faulting it in again takes longer than the copy.
        np.empty(30 << 20, np.uint8)

    def __getitem__(self, request: BatchRequest) -> tuple[Any, dict[str, Any] | None]:
        began = Trace.now()
        self._stream._track(request.after)
        batch = self._empty(request.fetched) if request.empty else self._batch(request.fetched)
        return batch, Trace.event("transform and collate", began) if request.timed else None

    def _batch(self, fetched: Any) -> Any:
        if self._collate_fn is not None:
            return self._collate_fn(self._stream._decode(fetched))
        if (rows := self._stream._plain_rows(fetched)) is not None:
            return _collate_columns(rows.schema, iter(rows.columns), list)
        return default_collate(self._stream._decode(fetched))

    def _empty(self, fetched: Any) -> Any:
        return self._collate_fn([]) if self._collate_fn else _emptied(self._batch(fetched))


def _collate_columns(schema: Field, columns: Iterator[Column], sequence: type) -> Any:
    """Give what `default_collate` would, without taking the columns apart first."""
    if schema.type == "dict":
        fields = zip(schema.keys, schema.fields, strict=True)
        return {key: _collate_columns(field, columns, list) for key, field in fields}
    if schema.type == "tuple":
        return [_collate_columns(field, columns, tuple) for field in schema.fields]
    column = next(columns)
    if (array := column.stacked()) is not None:
        return to_tensor(array, column.field.dtype)
    return default_collate(sequence(column.values()))


def _emptied(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _emptied(value) for key, value in batch.items()}
    if isinstance(batch, torch.Tensor) or not batch or isinstance(batch[0], str | bytes):
        return batch[:0]
    return [_emptied(value) for value in batch]
