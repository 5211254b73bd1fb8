"""CSV and TSV, with the separator that the file really has."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from meshloom.data.errors import DataError
from meshloom.data.text.limits import MAX_ROW_CHARS, ROW_TOO_LARGE
from meshloom.data.text.readers.streams import FileStream, lines
from meshloom.data.text.readers.table import SAMPLE_ROWS, Cells, find_header, table_rows, width
from meshloom.data.text.rows import Row, RowError

_SAMPLE_CHARS = 2**20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*\n', re.IGNORECASE)


def read_delimited(source: FileStream, usual: str) -> Iterator[Row]:
    """Yield the rows. `usual` is the separator that the file's name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARS))
    sample = source.text().read(_SAMPLE_CHARS)
    hint = _EXCEL_HINT.match(sample)
    sample_lines = [f"{line}\n" for line in sample.split("\n")[bool(hint) :]]
    separators = hint[1] if hint else dict.fromkeys(usual + ",;\t|")
    # `max` keeps the first of equals, which is the usual separator.
    fits = [_fit(sample_lines, separator, source) for separator in separators]
    dialect = max(fits, key=lambda fit: fit[0])[1]
    if dialect["delimiter"] == "\t" and not _quotes_are_syntax(source, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    return table_rows(islice(_cells(source, dialect), bool(hint), None), source)


def _fit(sample: list[str], separator: str, source: FileStream) -> tuple[Any, dict[str, Any]]:
    """Return how well `separator` makes a table of the sample, and the dialect to read with."""
    reader = csv.reader(sample, delimiter=separator)
    rows = list(islice(filter(width, reader), SAMPLE_ROWS)) or [[""]]
    sureness, index = find_header(rows, source.options.columns)
    header = rows[index]
    names = header[1 : width(header)]
    padded = bool(names) and all(name.startswith(" ") for name in names)
    even = sum(len(row) == len(header) for row in rows[index:]) / len(rows[index:])
    score = (sureness, -index if sureness else 0, bool(names), even)
    return score, {"delimiter": separator, "skipinitialspace": padded}


def _quotes_are_syntax(source: FileStream, dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote a TSV's cells as in CSV; scripts write quotes as they are."""
    if all(not isinstance(cells, RowError) for _, cells in _cells(source, dialect)):
        return True
    source.notes.append("does not quote its cells as CSV does; its quotes were kept as text")
    return False


def _cells(source: FileStream, dialect: dict[str, Any]) -> Iterator[Cells]:
    start, size = 1, 0

    def limited(every: Iterable[str | None]) -> Iterator[str]:
        nonlocal size
        for line in every:
            size += len(line or "")
            if line is None or size > MAX_ROW_CHARS:
                raise DataError(f"{source.name}:{start}: {ROW_TOO_LARGE}, or close its quote.")
            yield line

    reader = csv.reader(limited(lines(source.text())), strict=True, **dialect)
    while True:
        start, size = reader.line_num + 1, 0
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            span = f"lines {start} to {reader.line_num}" if reader.line_num > start else "the row"
            cause = f"the quotes in {span} do not match ({error}); double each quote inside a cell"
            yield start, RowError(cause)
