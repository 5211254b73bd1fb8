"""Finds the header of a table of cells, and names the cells of the rows below it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from meshloom.data.errors import DataError
from meshloom.data.text.options import TextOptions
from meshloom.data.text.readers.streams import FileStream
from meshloom.data.text.rows import Row, RowError, quote
from meshloom.data.text.schema.columns import Columns, is_header, map_columns
from meshloom.data.text.schema.values import plain_name

Cells = tuple[int, Sequence[Any] | RowError]
"""A line number, and the cells that start there."""
SAMPLE_ROWS = 50


def width(cells: Sequence[Any]) -> int:
    """Return the number of cells up to the last that holds anything."""
    size = len(cells)
    while size and isinstance(cells[size - 1], str) and not cells[size - 1].strip():
        size -= 1
    return size


def find_header(sample: Sequence[Sequence[Any]], given: Columns) -> tuple[int, int]:
    """Return how surely a row of `sample` is the header (0 to 2), and its index."""
    usual = Counter(map(width, sample)).most_common(1)[0][0]
    best = (-1, 0)
    for index, cells in enumerate(sample):
        names = [str(cell).strip() for cell in cells[: width(cells)]]
        # A title may be a known word too, but it is narrower than the table.
        if len(names) >= min(usual, 2) and is_header(names, given):
            best = max(best, (1 + _is_complete(names, given), -index))
        elif len(names) >= usual:
            best = max(best, (0, -index))
    return best[0], -best[1]


def table_rows(table: Iterator[Cells], source: FileStream) -> Iterator[Row]:
    """Yield the rows below the header. Blank rows are no rows."""
    table = (row for row in table if isinstance(row[1], RowError) or width(row[1]))
    sample = list(islice(table, SAMPLE_ROWS))
    readable = [(line, cells) for line, cells in sample if not isinstance(cells, RowError)]
    if not readable:
        yield from (Row(line, bad, 0) for line, bad in sample if isinstance(bad, RowError))
        return
    _, index = find_header([cells for _, cells in readable], source.options.columns)
    start, header = readable[index]
    if above := sum(line < start for line, _ in sample):
        source.notes.append(f"has its header on line {start}; {above} above it were passed over")
    names = _names(header, source, start)
    for line, cells in chain(sample[above + 1 :], table):
        if isinstance(cells, RowError):
            yield Row(line, cells, 0)
        elif list(cells) == list(header):
            yield Row(line, RowError("the row repeats the header", "repeated_header"), 0)
        else:
            yield _named(line, names, cells)


def _is_complete(names: list[str], given: Columns) -> bool:
    try:
        map_columns(names, TextOptions(columns=given))
    except RowError:
        return False
    return True


def _names(header: Sequence[Any], source: FileStream, line: int) -> list[str]:
    names = [str(cell).strip() for cell in header[: width(header)]]
    for name, times in Counter(map(plain_name, names)).items():
        if times > 1 and is_header([name], source.options.columns):
            raise DataError(
                f"{source.name}:{line}: {times} columns are named {quote(name)}. Rename one."
            )
    return names


def _named(line: int, names: list[str], cells: Sequence[Any]) -> Row:
    if width(cells) > len(names) or len(cells) < len(names):
        cause = (
            f"the row has {max(width(cells), min(len(cells), len(names)))} cells and the header "
            f"{len(names)}; put quotes around a cell that holds a separator or a line break"
        )
        return Row(line, RowError(cause), 0)
    size = sum(len(cell) for cell in cells if isinstance(cell, str))
    return Row(line, dict(zip(names, cells, strict=False)), size)
