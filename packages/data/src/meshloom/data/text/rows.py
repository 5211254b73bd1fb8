"""The row types that readers yield, and the error for a row that cannot be used."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshloom.data.urls import without_secrets

IGNORE = -100
"""The label of a token that is not trained."""

# Control codes, and the marks that reorder or break lines of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class RowError(Exception):
    """One row cannot be trained on. It is counted under `reason`."""

    def __init__(self, message: str, reason: str = "malformed") -> None:
        super().__init__(message, reason)
        self.message = message
        self.reason = reason
        self.images: list[str] = []
        """If an image file is at fault, the paths at which another would mend the row."""


@dataclass(frozen=True)
class Passage:
    """Raw text. A long document comes as several, so that memory does not grow with it."""

    text: str
    first: bool = True
    last: bool = True


class Row(NamedTuple):
    """A row as it lies in its file."""

    line: int
    """From 1. The row's number where the file has no lines."""
    value: str | dict[str, Any] | list[Any] | Passage | RowError
    """A string is JSON still to be parsed: workers do that, in parallel."""
    size: int
    """Roughly its characters, to size batches."""


def printable(text: str) -> str:
    """Return `text` with terminal codes spelled out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def quote(value: object, limit: int = 60) -> str:
    """Return a short form of users' data that is safe to put in a message."""
    text = without_secrets(repr(value)[:8192])
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
