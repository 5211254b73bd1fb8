"""JSON Lines, a JSON array, and JSON objects written one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from meshloom.data.errors import DataError
from meshloom.data.text.limits import MAX_ROW_CHARS, ROW_TOO_LARGE, TOO_DEEP
from meshloom.data.text.readers.streams import FileStream, lines
from meshloom.data.text.rows import Row, RowError
from meshloom.data.text.schema.columns import COLUMN_NAMES, is_header, matching
from meshloom.data.text.schema.messages import is_turn
from meshloom.data.text.schema.values import describe, parse_json

_CHUNK = 2**18
_BLANK = re.compile(r"[\s\ufeff]*")
_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"')
_BETWEEN = re.compile(r"[\s\ufeff,]*")
# Only finds where a value ends; the workers parse it.
_SCANNER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)


def read_json(source: FileStream) -> Iterator[Row]:
    """Yield the rows. The layout is taken from the content, since names are often wrong."""
    head = source.text().read(_CHUNK).lstrip("\ufeff \t\n")
    first, _, rest = head.partition("\n")
    rest = rest.lstrip()
    if head.startswith("["):
        is_lines = first.rstrip().endswith("]") and (rest.startswith("[") or _TURNS.match(first))
        return _lines(source) if is_lines else _JsonSplitter(source).array()
    if first.strip() == "{" or (first.startswith("{") and rest.startswith('"')):
        return _unwrapped(_JsonSplitter(source).sequence(), source)
    return _unwrapped(_lines(source), source)


def _lines(source: FileStream) -> Iterator[Row]:
    for number, line in enumerate(lines(source.text()), 1):
        if line is None:
            yield Row(number, RowError(ROW_TOO_LARGE, "too_large"), 0)
        elif text := line.strip().lstrip("\ufeff"):  # `cat` leaves each file's byte-order mark.
            yield Row(number, text.removesuffix(","), len(text))


def _unwrapped(rows: Iterator[Row], source: FileStream) -> Iterator[Row]:
    """Yield `rows`, or the rows inside a lone object such as {"data": [...]}."""
    first = next(rows, None)
    if first is None:
        return
    inner = _inner_rows(first, source)
    if not inner:
        yield first
    elif second := next(rows, None):
        yield from (first, second)
    else:
        source.notes.append("has no line for each row: its rows are numbered from 1")
        yield from (Row(n, row, first.size // len(inner)) for n, row in enumerate(inner, 1))
    yield from rows


def _inner_rows(row: Row, source: FileStream) -> list[Any]:
    try:
        value = parse_json(row.value) if isinstance(row.value, str) else None
    except RowError:
        return []
    if not isinstance(value, dict) or not value:
        return []
    if rows := _data_frame(value):
        return rows
    if is_header(value, source.options.columns):
        return []
    lists = [
        items
        for items in value.values()
        if isinstance(items, list) and all(isinstance(x, dict) and not is_turn(x) for x in items)
    ]
    return lists[0] if len(lists) == 1 else []


def _data_frame(value: dict[str, Any]) -> list[Any]:
    """Return the rows of a table that pandas saved by columns, by index or split, if it is one."""
    cells = list(value.values())
    if value.keys() - {"index"} == {"columns", "data"} and _are_alike(cells, list):
        names = list(map(str, value["columns"]))
        fits = all(isinstance(row, list) and len(row) == len(names) for row in value["data"])
        return [dict(zip(names, row, strict=True)) for row in value["data"]] if fits else []
    if _are_alike(cells, dict) and all(map(str.isdigit, value)):
        return cells
    if _are_alike(cells, dict) and all(cell.keys() == cells[0].keys() for cell in cells):
        is_index = len(cells) > 1 or all(map(str.isdigit, cells[0]))
        if is_index and not is_turn(cells[0]) and not is_header(cells[0], {}):
            return [{name: column[at] for name, column in value.items()} for at in cells[0]]
    elif _are_alike(cells, list) and len(set(map(len, cells))) == 1:
        # A single row has lists too, but of messages or of ids.
        plain = [name for name, column in value.items() if _are_alike(column, str)]
        has_turns = any(column and is_turn(column[0]) for column in cells)
        if is_header(plain, {}) and not (has_turns or matching(plain, COLUMN_NAMES["messages"])):
            return [dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)]
    return []


def _are_alike(values: list[Any], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)


class _JsonSplitter:
    """Cuts JSON values out of a stream, holding only one in memory."""

    def __init__(self, source: FileStream) -> None:
        self._name = source.name
        self._stream: TextIO = source.text()
        self._buffer, self._at, self._line = "", 0, 1

    def sequence(self) -> Iterator[Row]:
        while self._skip(_BETWEEN):
            yield self._value()

    def array(self) -> Iterator[Row]:
        while self._skip(_BLANK) == "[":
            self._at += 1
            while (char := self._skip(_BETWEEN)) != "]":
                if not char:
                    raise self._error("the array is never closed; the file may be cut short")
                yield self._value()
            self._at += 1
        if self._skip(_BLANK):
            raise self._error("there is more text after the array; remove it")

    def _skip(self, pattern: re.Pattern[str]) -> str:
        """Pass over `pattern` and return the next character, or "" at the end."""
        while True:
            match = pattern.match(self._buffer, self._at)
            self._advance(match.end() if match else self._at)
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Row:
        while True:
            try:
                _, end = _SCANNER.raw_decode(self._buffer, self._at)
                break
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._buffer) - 12 or "Unterminated" in error.msg
                if cut and len(self._buffer) - self._at > MAX_ROW_CHARS:
                    raise self._error(ROW_TOO_LARGE) from None
                if not (cut and self._fill()):
                    self._advance(error.pos)
                    cause = f"the file is not valid JSON ({describe(error)}); mend it"
                    raise self._error(cause) from None
        row = Row(self._line, self._buffer[self._at : end], end - self._at)
        self._advance(end)
        return row

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        held = len(self._buffer) - self._at
        more = self._stream.read(min(max(_CHUNK, held), MAX_ROW_CHARS + 1 - held))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _error(self, cause: str) -> DataError:
        # Past a fault there is no telling where the next row starts, so none can be skipped.
        return DataError(f"{self._name}:{self._line}: {cause}.")
