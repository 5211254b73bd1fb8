"""From the columns of a shard file to samples."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from meshloom.data.format import arrays, images
from meshloom.data.format.arrays import Array
from meshloom.data.format.byte_ranges import ByteRanges
from meshloom.data.format.encode import NUMBERS
from meshloom.data.format.large_cells import LargeCells
from meshloom.data.format.rows import Column, FixedDecoder
from meshloom.data.format.schema import Field
from meshloom.data.format.shardfile import BLOCK, ShardFile
from meshloom.data.format.values import decode_value

_WIDE = 1024
"""Narrower rows of one shape are faster gathered all at once than left as spans."""


def read_column(
    file: ShardFile, entry: dict[str, Any], field: Field, rows: Array, allow_pickle: bool
) -> Column:
    """Check and gather one leaf of the given rows."""
    if not entry:
        return Column([None] * len(rows))
    if "slots" not in entry:
        return _read_present(file, entry, field, rows, allow_pickle)
    slots = _gather(file, entry["slots"], "int64", file.header["rows"], [], rows)
    values = iter(_read_present(file, entry, field, slots[slots >= 0], allow_pickle).values())
    return Column([next(values) if slot >= 0 else None for slot in slots.tolist()])


def read_fixed(
    file: ShardFile, start: int, field: Field, count: int, shape: list[int], rows: Array
) -> Column:
    """Check and gather rows of a buffer that holds `count` rows of one shape."""
    dtype = field.dtype or NUMBERS[field.type]
    width = arrays.storage_dtype(dtype).itemsize * math.prod(shape)
    if width < _WIDE:
        return Column(_gather(file, start, dtype, count, shape, rows), field)
    starts = start + rows * width
    if not file.is_checked(start, start + count * width):
        file.check(starts, starts + width)
    return Column(
        ByteRanges.of(file.data, starts, starts + width), field, FixedDecoder(field, tuple(shape))
    )


def _gather(
    file: ShardFile, start: int, dtype: str, count: int, shape: list[int], rows: Array
) -> Array:
    kind, elements = arrays.storage_dtype(dtype), math.prod(shape)
    width = kind.itemsize * elements
    if not file.is_checked(start, start + count * width):
        if count * width <= BLOCK:
            file.check_range(start, start + count * width)
        else:
            file.check(start + rows * width, start + (rows + 1) * width)
    whole = np.frombuffer(file.body, kind, count * elements, start)
    return whole.reshape(count, *shape).take(rows, 0)


def _read_present(
    file: ShardFile, entry: dict[str, Any], field: Field, rows: Array, allow_pickle: bool
) -> Column:
    count, start = entry["count"], entry["data"]
    if "shape" in entry:
        return read_fixed(file, start, field, count, entry["shape"], rows)
    ends = np.concatenate([rows, rows + 1, [count]])
    bounds = _gather(file, entry["offsets"], "int64", count + 1, [], ends) + start
    starts, stops, end = bounds[: len(rows)], bounds[len(rows) : -1], int(bounds[-1])
    if file.cell_file and "digests" in entry:
        digests = _gather(file, entry["digests"], "uint64", count, [], rows)
        if len(rows) and not file.cell_file.is_cached(int(starts[0])):
            file.expect(starts, stops)
        large = LargeCells.of(file.cell_file, starts, stops, digests)
        return Column(large, field, _decoder(field, allow_pickle))
    if not file.is_checked(start, end):
        file.check(starts, stops)
    cells = ByteRanges.of(file.data, starts, stops)
    if "shapes" not in entry:
        return Column(cells, field, _decoder(field, allow_pickle))
    shapes = _gather(file, entry["shapes"], "int64", count, [field.ndim], rows).tolist()
    return Column(list(zip(shapes, cells.copies(), strict=True)), decode=_decoder(field, False))


@cache
def _decoder(field: Field, allow_pickle: bool) -> Callable[[Any], Any] | None:
    """Cached, because columns can be joined undecoded only if they share their decoder."""
    if field.dtype:
        return partial(_flat if field.ndim == 1 else _shaped, field)
    if field.type in ("list", "value"):
        return partial(decode_value, allow_pickle=allow_pickle)
    return {"image": images.decode_image, "jpeg": _jpeg}.get(field.type)


def _flat(field: Field, cell: bytes) -> Any:
    return FixedDecoder(field, (-1,))(cell)


def _shaped(field: Field, cell: tuple[list[int], bytes]) -> Any:
    return FixedDecoder(field, tuple(cell[0]))(cell[1])


def _jpeg(cell: bytes) -> Any:
    return images.image_tensor(images.decode_image(cell))
