"""The time and the memory that one rendering of a chat template may take.

A value is sized before it is built wherever one step could make it huge, since nothing can stop
that step once it runs.
"""

import re
import time
from collections.abc import Iterator, Mapping, MappingView, Sequence
from functools import reduce
from operator import add, length_hint
from typing import Any

from jinja2.utils import Namespace

from meshloom.data.errors import DataError
from meshloom.data.text import limits

_SMALL = 4096
"""Values up to this size are not counted: the clock stops a template that builds many."""
_ANY_ROW = 2**20
_GROWTH = 16
_COPIES = 64
_MAX_INTEGER_BITS = 4096
_ITEM = 8
_CONTAINERS = (list, tuple, dict, set, MappingView)
_MAX_KNOWN = 2**16

Sizes = dict[int, tuple[float, Any]]
"""By its id, each container's size and the container, which keeps the id its own."""

_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"}
_FILLING = {"indent", "expandtabs", "wordwrap", "tojson", "translate", "pprint", "urlize"}
_FORMATTING = {"format", "format_map", "strftime_now", "%"}
GROWING = frozenset({*_PADDING, *_FILLING, *_FORMATTING, "join", "replace", "round", "sum"})
"""The filters and methods whose result can be far larger than their arguments."""
_FIELD = re.compile(r"%(?:\([^()]*\))?[-+ #]*([\d.*]*)|\{([^{}]*)")


class Budget:
    """Stops a rendering that takes too long, or builds far more text than it was given."""

    def __init__(self) -> None:
        self.start(())

    def start(self, given: Any) -> None:
        """Begin a rendering of the values `given`."""
        self._deadline = time.thread_time() + limits.MAX_RENDER_SECONDS
        self._given, self._built = given, 0
        self._known: Sizes = {}
        self.limit = _ANY_ROW
        """The size of the largest value. It grows with the row, once a value comes near it."""

    def check_time(self) -> None:
        """Raise `DataError` if the time is up."""
        if time.thread_time() > self._deadline:
            raise DataError(
                f"The chat template ran past its limit of {limits.MAX_RENDER_SECONDS:g} s "
                "on one row. Mend its loops, or split the row."
            )

    def allows(self, size: float) -> bool:
        """Return whether one value may have this size."""
        if size > self.limit and self._given is not None:
            grown = _ANY_ROW + _GROWTH * size_of(self._given)
            self.limit, self._given = int(min(grown, limits.MAX_RENDERED_CHARS)), None
        return size <= self.limit

    def count(self, value: Any) -> None:
        """Count a value that was built. A container shares its items, which cost no more."""
        if type(value) is str:
            self.spend(len(value))
        elif isinstance(value, _CONTAINERS):
            self.spend(self.size_of(value), _ITEM * len(value))
        else:
            self.spend(size_of(value))

    def size_of(self, value: Any) -> float:
        """Return the size of a value that is to be stored in another."""
        if len(self._known) > _MAX_KNOWN:
            self._known.clear()
        return size_of(value, self._known)

    def add(self, terms: Sequence[Any]) -> Any:
        """Return the sum of `terms`, if there is room for it."""
        size = sum([len(term) if type(term) is str else self.size_of(term) for term in terms])
        is_list = isinstance(terms[0], list | tuple)
        self.spend(size, _ITEM * sum(map(length_hint, terms)) if is_list else None)
        result = reduce(add, terms)
        if is_list:  # Templates collect messages one at a time.
            self._known[id(result)] = size, result
        return result

    def spend(self, size: float, memory: float | None = None) -> None:
        """Raise `DataError` if a value of `size` is too much. It may take less `memory`."""
        if size <= _SMALL:
            return
        fits = self.allows(size)
        self._built += int(size if memory is None else memory) if fits else 0
        if not fits or not self.allows(self._built / _COPIES) or self._built > 2**31:
            raise DataError(
                "The chat template builds a huge value, far larger than the row. Mend it, or set "
                "data.chat_template to another."
            )
        self.check_time()


def size_of(value: Any, known: Sizes | None = None) -> float:
    """Return about how many characters `value` has as text. A shared part counts each time."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, int):
        return value.bit_length() // 3
    if isinstance(value, range):
        return 4 * len(value)
    if isinstance(value, Namespace):
        # It can be filled afterwards, so a value that holds one has no size to check.
        return 1 if known is None else float("inf")
    if not isinstance(value, _CONTAINERS):
        return 1
    known = {} if known is None else known
    if id(value) not in known:
        items: Any = [*value, *value.values()] if isinstance(value, dict) else value
        known[id(value)] = sum([_ITEM + size_of(item, known) for item in items]), value
    return known[id(value)][0]


def size_of_operation(operator: str, left: Any, right: Any) -> float:
    """Return a bound on the size of `left * right`, `left ** right` or `left % right`."""
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length()
        return float("inf") if bits > _MAX_INTEGER_BITS else 0
    if operator == "%":
        return size_of_call("%", left, right if isinstance(right, tuple) else [right], {})
    count, items = (left, right) if isinstance(left, int) else (right, left)
    if isinstance(count, int) and isinstance(items, str | bytes | list | tuple):
        return min(count, 2**62) * size_of(items)
    return 0


def size_of_call(name: str, subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
    """Return a bound on the size of the result of a filter or method in `GROWING`."""
    given = [*args, *kwargs.values()]
    if name == "tojson" and not any(given):
        return 0  # It is counted afterwards, which is faster.
    size, largest = size_of(subject), max(map(size_of, given), default=0)
    number = min(max((abs(n) for n in given if isinstance(n, int)), default=0), 2**62)
    if name == "replace":
        old = args[0] if args else kwargs.get("old")
        is_text = isinstance(subject, str) and isinstance(old, str)
        return size + largest * (subject.count(old) if is_text else size)
    if name == "join":
        return size + largest * (len(subject) if hasattr(subject, "__len__") else 1)
    if name == "sum":  # Adding up lists copies the sum so far at each step.
        return (
            size * len(subject) / _COPIES if any(isinstance(v, list | tuple) for v in given) else 0
        )
    if name in _FORMATTING:
        return size + sum(largest + width for width in _widths(str(subject), given))
    if name in _FILLING:
        is_lines = name == "indent" and isinstance(subject, str)
        places = subject.count("\n") + 1 if is_lines else size
        return size + places * max(number, largest)
    return size + number * (2 + largest if name in ("batch", "slice") else 1)


def _widths(pattern: str, given: list[Any]) -> Iterator[float]:
    """Yield the most that each field of a format string can be padded to."""
    fields = ["".join(field) for field in _FIELD.findall(pattern)]
    # With `*` or a field inside a field, the width is one of the arguments.
    is_indirect = any("*" in field for field in fields) or re.search(r"\{[^{}]*\{", pattern)
    indirect = _largest_number(str(given)) if is_indirect else 0
    return (max(_largest_number(field), indirect) for field in fields)


def _largest_number(text: str) -> float:
    return max(map(float, re.findall(r"\d+", text)), default=0)
