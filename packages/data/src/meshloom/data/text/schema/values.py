"""Parses JSON within the limits, and turns a cell's value into the text that its author saw."""

import datetime
import decimal
import json
import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from meshloom.data.text.limits import MAX_NESTING, TOO_DEEP
from meshloom.data.text.rows import RowError, quote
from meshloom.data.text.schema.notation import python_as_json

# A spreadsheet saves a boolean in the language of its menus.
_BOOLEANS = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "waar"), True)
_BOOLEANS |= dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar"), False)
_FLAG_WORDS = _BOOLEANS | {"yes": True, "no": False}


class _FloatWithText(float):
    """A JSON number that remembers its spelling: the answer 3.50 is not the answer 3.5."""

    text: str

    @classmethod
    def parse(cls, text: str) -> "_FloatWithText":
        number = cls(text)
        number.text = text
        return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys: set[str] = set()
        for key, _ in pairs:
            if key in keys:
                raise RowError(f"the key {quote(key)} occurs twice; remove one")
            keys.add(key)
    return result


_DECODER = json.JSONDecoder(
    parse_float=_FloatWithText.parse, object_pairs_hook=_unique, strict=False
)


def parse_json(text: str, what: str = "the row") -> Any:
    """Return the value of `text`, or raise `RowError`."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise RowError(f"{what} is not valid JSON ({describe(error)}); mend it") from None
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError:
        raise RowError(f"{what} has a number with thousands of digits; quote it") from None
    if text.count("{") + text.count("[") > MAX_NESTING:
        check_nesting(value)
    return value


def parse_cell(text: str, what: str) -> Any:
    """Return the value of a cell that holds JSON, or Python's notation as pandas writes it."""
    try:
        return parse_json(text, what)
    except RowError:
        if rewritten := python_as_json(text):
            with suppress(RowError):
                return parse_json(rewritten, what)
        raise


def plain_name(name: str) -> str:
    """Return a column or role name without regard to letter case, spaces and hyphens."""
    return _short_name(name) if len(name) < 100 else _short_name.__wrapped__(name)


@lru_cache(maxsize=1024)
def _short_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff\u200b").strip().casefold())


def folded(name: str) -> str:
    """Return a key in a form that is the same for `toolUse` and `tool_use`."""
    return plain_name(name).replace("_", "")


def at_path(value: Any, paths: str) -> Any:
    """Return what lies at the first of the `paths`, such as "a.b|c", that leads to anything."""
    for path in paths.split("|") if paths else ():
        found = value
        for key in path.split("."):
            if not isinstance(found, dict):
                found = None
            elif key in found:
                found = found[key]
            else:
                found = next((v for k, v in found.items() if folded(k) == folded(key)), None)
        if found is not None:
            return found
    return None


def describe(error: json.JSONDecodeError) -> str:
    """Say what the parser found, and where."""
    near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
    return f"{error.msg.removesuffix(' at')}, near {quote(near)}"


def check_nesting(value: Any) -> None:
    """Raise `RowError` if `value` is nested past the limit."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    raise RowError(TOO_DEEP)


def is_missing(value: Any) -> bool:
    """Return whether a cell is empty. pandas writes an empty one as NaN."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    """Return a cell as text. `what` names it in the error for a value that is none."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, _FloatWithText):
        return value.text
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, RowError):  # A bad cell matters only in a column that is used.
        raise value
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    raise RowError(
        f"{what} is {quote(value)}, not text; store it as a string, or name another column "
        "in data.columns"
    )


def as_number(value: Any) -> float | None:
    """Return a cell as a number, or None if it is none."""
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
        return None if math.isnan(number) else number
    return None


def is_boolean(value: Any) -> bool:
    """Return whether a cell holds true or false, also as a table spells them."""
    return isinstance(value, bool) or (isinstance(value, str) and plain_name(value) in _BOOLEANS)


def as_flag(value: Any) -> bool | None:
    """Return a boolean, a 0 or a 1 however it is spelled, or None for any other cell."""
    if isinstance(value, str) and (word := plain_name(value)) in _FLAG_WORDS:
        return _FLAG_WORDS[word]
    return bool(number) if (number := as_number(value)) in (0, 1) else None


def as_list(value: Any, what: str) -> list[Any]:
    """Return a list, which a table's cell holds as JSON."""
    if is_missing(value):
        return []
    if isinstance(value, str):
        value = parse_cell(value, what)
    if not isinstance(value, list):
        raise RowError(f"{what} is {quote(value)}, not a list; mend it")
    return value


def as_object(value: Any, what: str) -> dict[str, Any]:
    """Return a mapping without its nulls, which a table adds for the keys of other rows."""
    if is_missing(value):
        return {}
    if isinstance(value, str):
        value = parse_cell(value, what)
    if not isinstance(value, dict):
        raise RowError(f"{what} is {quote(value)}, not a JSON object; mend it")
    return {key: item for key, item in value.items() if item is not None}


def check_unicode(text: str) -> str:
    """Return `text`, unless it holds undecodable bytes or half of a surrogate pair."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = quote(text[max(0, error.start - 20) : error.start + 10])
            raise RowError(
                f"the text near {near} is not valid Unicode; save the file as UTF-8, "
                "or set data.encoding"
            ) from None
    return text
