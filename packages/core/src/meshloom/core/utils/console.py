"""Messages for people: on standard error, and never interpreted by the terminal."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("meshloom")

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the control codes in text that came from a file or from a model."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def format_bytes(count: float) -> str:
    """A number of bytes, for people."""
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time: a live progress bar replaces it.
        print(label + printable(record.getMessage()), file=sys.stderr, flush=True)


def show_messages(level: int = logging.INFO) -> None:
    """Print the `meshloom` logger's messages from `level` up."""
    if not any(isinstance(handler, _Handler) for handler in log.handlers):
        log.addHandler(_Handler())
    log.setLevel(level)


@contextmanager
def errors_only(*, unless: bool = False) -> Iterator[None]:
    """Hide the block's other messages: all ranks know the same things, and one reports them."""
    level = log.level
    log.setLevel(level if unless else logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def messages_by_default() -> Iterator[None]:
    """Print the block's messages if nobody has set up logging, which would hide dropped rows."""
    if log.hasHandlers():
        yield
        return
    level = log.level
    show_messages(level or logging.INFO)
    (handler,) = log.handlers
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
