"""Turn pydantic's list of errors into one message that names the recipe key."""

import re
import reprlib

from pydantic import ValidationError
from pydantic_core import ErrorDetails

# pydantic puts the name of each member of a union that it tried into an error's location.
_UNION_MEMBER = re.compile(r"[\[(]|^(str|int|float|bool|constrained-\w+|[A-Z][a-z]+\w+)$")
_SHOULD = "Input should be "


def explain(error: ValidationError, within: tuple[str, ...] = ()) -> str:
    """Describe the first wrong key. An unknown key comes first: it often causes the rest."""
    faults = error.errors()
    if unknown := next((fault for fault in faults if fault["type"] == "unknown_key"), None):
        context = unknown["ctx"]
        key = ".".join([*within, *_path(unknown), str(context["key"])])
        return f"Unknown recipe key {key!r}.{context['hint']}"
    same_section = [fault for fault in faults if _path(fault)[:1] == _path(faults[0])[:1]]
    path = max(map(_path, same_section), key=len)
    return _describe(".".join([*within, *path]), [f for f in faults if _path(f) == path])


def _path(fault: ErrorDetails) -> list[str]:
    return [str(part) for part in fault["loc"] if not _UNION_MEMBER.search(str(part))]


def _describe(key: str, faults: list[ErrorDetails]) -> str:
    first = faults[0]
    if first["type"] == "missing":
        return f"The recipe lacks {key}. Add it to the file, or give {key}=VALUE."
    if own := next((fault for fault in faults if fault["type"] == "value_error"), None):
        return f"{key}: {str(own['ctx']['error']).rstrip('.')}."
    wanted = " or ".join(dict.fromkeys(map(_expectation, faults)))
    hint = " Put it in quotes if it is a name." if first["type"] == "string_type" else ""
    return f"{key} is {reprlib.repr(first['input'])}, but should be {wanted}.{hint}"


def _expectation(fault: ErrorDetails) -> str:
    if fault["type"] in ("model_type", "dict_type"):
        return "a section with keys of its own"
    if fault["type"] == "string_too_short":
        return "non-empty"
    return re.sub(r", (unable to|got a) .*", "", fault["msg"].removeprefix(_SHOULD))
