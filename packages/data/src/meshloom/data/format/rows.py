"""Samples held as columns, decoded only when and where they are needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from meshloom.data.format import arrays
from meshloom.data.format.arrays import Array
from meshloom.data.format.byte_ranges import ByteRanges
from meshloom.data.format.large_cells import LargeCells
from meshloom.data.format.schema import VALUE, Field


@dataclass(frozen=True)
class FixedDecoder:
    """Decodes cells that hold arrays of one type and shape."""

    field: Field
    shape: tuple[int, ...]

    def __call__(self, cell: bytes) -> Any:
        array = self._array(bytearray(cell)).reshape(self.shape)
        return arrays.to_tensor(array, self.field.dtype) if self.field.type == "tensor" else array

    def stack(self, cells: list[Any]) -> Array:
        """Copy cells straight into one array."""
        return self._array(bytearray().join(cells)).reshape(len(cells), *self.shape)

    def _array(self, data: bytearray) -> Array:
        return np.frombuffer(data, arrays.storage_dtype(self.field.dtype))


class Column(NamedTuple):
    """One leaf of some samples: an array with a row for each, or cells."""

    data: Array | ByteRanges | LargeCells | list[Any]
    field: Field = VALUE
    """The type of an array's rows, or of cells that need no `decode`."""
    decode: Callable[[Any], Any] | None = None
    """Turns a cell into its value. It may run in another process."""

    def stacked(self) -> Array | None:
        """Return all rows as one array, if they are numbers or arrays of one shape."""
        if isinstance(self.data, ByteRanges) and isinstance(self.decode, FixedDecoder):
            return self.decode.stack(self.data.views())
        return self.data if isinstance(self.data, np.ndarray) else None

    def values(self) -> list[Any]:
        """Return the leaf of each sample."""
        data, field = self.data, self.field
        if isinstance(data, ByteRanges) and field.type == "str":
            return data.texts()
        if isinstance(data, ByteRanges | LargeCells):
            data = data.copies()
        if isinstance(data, list):
            return data if self.decode is None else list(map(self.decode, data))
        if field.type == "scalar":
            return list(data)
        if field.type not in ("array", "tensor"):
            return list(data.tolist())
        # Copies, or a sample that is kept would hold on to all that was read with it.
        rows = [np.array(row) for row in data]
        return rows if field.type == "array" else [arrays.to_tensor(r, field.dtype) for r in rows]


class SampleColumns:
    """Undecoded samples of one schema, held as one `Column` for each leaf."""

    __slots__ = ("columns", "schema")

    def __init__(self, schema: Field, columns: list[Column]) -> None:
        self.schema, self.columns = schema, columns

    @classmethod
    def of(cls, items: list[Any], decode: Callable[[Any], Any] | None = None) -> SampleColumns:
        """Wrap whole samples."""
        return cls(VALUE, [Column(items, VALUE, decode)])

    @classmethod
    def join(cls, parts: Sequence[SampleColumns], order: Array) -> SampleColumns:
        """Put parts end to end, then take their rows in `order`."""
        columns = zip(*(part.columns for part in parts), strict=True)
        return cls(parts[0].schema, [_join(pieces, order) for pieces in columns])

    def __len__(self) -> int:
        return len(self.columns[0].data)

    def __getitem__(self, span: slice) -> SampleColumns:
        columns = [Column(c.data[span], c.field, c.decode) for c in self.columns]
        return SampleColumns(self.schema, columns)

    def samples(self) -> list[Any]:
        """Return the samples as they were written."""
        return _assemble(self.schema, iter(self.columns))


def _assemble(schema: Field, columns: Iterator[Column]) -> list[Any]:
    if not schema.fields:
        return next(columns).values()
    rows = zip(*(_assemble(field, columns) for field in schema.fields), strict=True)
    if schema.type == "tuple":
        return list(rows)
    return [dict(zip(schema.keys, row, strict=True)) for row in rows]


def _join(pieces: Sequence[Column], order: Array) -> Column:
    first = pieces[0]
    parts: list[Any] = [piece.data for piece in pieces]
    if len({(type(p.data), getattr(p.data, "shape", ())[1:], p.decode) for p in pieces}) > 1:
        if first.decode and all(piece.decode == first.decode for piece in pieces):
            first, parts = first._replace(data=[]), [part.copies() for part in parts]
        else:
            first, parts = Column([]), [piece.values() for piece in pieces]
    if isinstance(first.data, ByteRanges | LargeCells):
        return first._replace(data=first.data.join(parts, order))
    if isinstance(first.data, np.ndarray):
        return first._replace(data=np.concatenate(parts).take(order, 0))
    items = list(chain.from_iterable(parts))
    return first._replace(data=[items[index] for index in order.tolist()])
