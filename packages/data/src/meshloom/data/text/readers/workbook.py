"""Excel workbooks. Cells are read as the sheet shows them; no formula or macro runs."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from meshloom.data.errors import DataError
from meshloom.data.text.limits import MAX_WORKBOOK_BYTES
from meshloom.data.text.readers.streams import FileStream
from meshloom.data.text.readers.table import SAMPLE_ROWS, Cells, find_header, table_rows, width
from meshloom.data.text.rows import Row, RowError, quote

_NUMBER_FORMAT = re.compile(r'"?([$€£¥]?)"?(#,##)?(0+)(?:\.(0+))?(%?)')
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")


def read_workbook(source: FileStream, path: Path) -> Iterator[Row]:
    """Yield the rows of the sheet that holds the data."""
    import openpyxl

    _check_archive(source, path)
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles that it cannot keep.
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        yield from table_rows(_cells(_choose_sheet(book.worksheets, source)), source)


def _check_archive(source: FileStream, path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if "[Content_Types].xml" not in archive.namelist():
            raise DataError(
                f"{source.name} is a zip archive, not an xlsx workbook. Unpack it, or save it "
                "as xlsx or CSV."
            )
        if sum(item.file_size for item in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise DataError(f"{source.name} unpacks past the limit of 1 GiB. Save it as CSV.")


def _choose_sheet(sheets: list[Any], source: FileStream) -> Any:
    wanted = source.options.sheet
    if wanted is None:
        ranks = [_rank(sheet, source) for sheet in sheets]
        found = [sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == max(ranks)]
        if len(found) == 1 and sum(rank[0] >= 0 for rank in ranks) > 1:
            source.notes.append(f"has several sheets; only {quote(found[0].title)} was read")
        if len(found) == 1 or max(ranks)[0] < 0:
            return found[0]
        cause = "several sheets that could hold the data"
    elif named := [s for s in sheets if s.title.strip().casefold() == wanted.strip().casefold()]:
        return named[0]
    else:
        found, cause = sheets, f"no sheet {quote(wanted)}, only"
    titles = ", ".join(quote(sheet.title) for sheet in found)
    raise DataError(f"{source.name} has {cause}: {titles}. Name one in data.sheet.")


def _rank(sheet: Any, source: FileStream) -> tuple[int, bool]:
    filled = (c for _, c in _cells(sheet) if not isinstance(c, RowError) and width(c))
    sample = list(islice(filled, SAMPLE_ROWS))
    sureness = find_header(sample, source.options.columns)[0] if sample else -1
    return sureness, sheet.sheet_state == "visible"


def _cells(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some writers state a wrong size, which would hide rows.
    widest = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(cell) for cell in row]
        widest = max(widest, width(cells))
        yield number, cells[: width(cells)] + [""] * (widest - width(cells))


def _shown(cell: Any) -> Any:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return RowError(f"the cell {cell.coordinate} holds the error {quote(value)}; mend it")
    if isinstance(value, str):
        text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
        return text.replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number(value: float, number_format: str) -> str:
    digits = f"{value:.15g}"  # Excel's own precision: 0.1 + 0.2 shows as 0.3.
    match = _NUMBER_FORMAT.fullmatch(number_format or "")
    if not match:
        return digits
    currency, grouped, whole, decimals, percent = match.groups("")
    number = Decimal(digits) * (100 if percent else 1)
    number = number.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    size = len(whole) + len(decimals) + bool(decimals)
    text = f"{abs(number):0{size}{',' if grouped else ''}f}"
    return f"{'-' if number < 0 else ''}{currency}{text}{percent}"
