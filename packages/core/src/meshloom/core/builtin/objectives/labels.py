"""The labels of a classifier: found in the data as users write them, and turned into numbers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from meshloom.core import api
from meshloom.core.utils.console import log

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Task = Literal["auto", "single_label", "multi_label", "multi_hot", "regression"]
_Seen = Mapping[Any, str]
"""Each distinct label, with a list as a tuple, and the first row that has it."""

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(?!\d{3}$)\d+)", re.ASCII)
_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_BRACKETED = re.compile(r"^\[\s*([^\[\]]*?)\s*\]$")
_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1}
_EXAMPLES_PER_READ = 1024
_MANY_NUMBERS = 20


class _Boolean(str):
    """The name of a label that its file holds as a boolean. Python would take True for 1."""


def name_of(value: Any) -> str:
    """A label's name. It is the same for 1, 1.0 and "1", as files of other formats hold it."""
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    return re.sub(r"^([+-]?\d+)\.0+$", r"\1", text)


def _number(value: Any) -> float | None:
    number = float(name) if _NUMBER.fullmatch(name := name_of(value)) else math.inf
    return number if math.isfinite(number) else None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _names(task: Task, value: Any) -> list[str]:
    """The names in a row's label."""
    if _is_list(value):
        return list(map(name_of, value))
    text = name_of(value)
    parts = _SEPARATOR.split(_BRACKETED.sub(r"\1", text)) if task == "multi_label" else [text]
    return list(filter(None, parts))


@dataclass(frozen=True)
class LabelSet:
    """A task with the name of each output."""

    task: Task
    names: tuple[str, ...]

    @property
    def head(self) -> api.ScoreHead:
        if self.task in ("multi_label", "multi_hot"):
            return api.ScoreHead(self.names, "multi_label")
        return api.ScoreHead(self.names, self.task if self.task == "regression" else "single_label")

    @cached_property
    def indices(self) -> dict[str, int]:
        """By name. Unless a name is a number, an id stands for its name too."""
        has_numbers = any(_number(name) is not None for name in self.names)
        ids = {} if has_numbers else {str(at): at for at in range(len(self.names))}
        return ids | {name: at for at, name in enumerate(self.names)}

    def table(self, examples: Sequence[api.Example]) -> NDArray[np.float64]:
        """Return what the outputs should be: [examples, outputs]."""
        import numpy as np

        table = np.zeros((len(examples), len(self.names)))
        for row, example in zip(table, examples, strict=True):
            for index, value in self.outputs(example.extras["target"], example.origin).items():
                row[index] = value
        return table

    def outputs(self, value: Any, origin: str) -> dict[int, float]:
        """Return a row's outputs that may not be 0, or raise `UserError`."""
        if self.task == "regression":
            return {0: _as_number(value, origin)}
        if self.task == "multi_hot" and _is_list(value):
            if len(value) != len(self.names) or not _are_flags(value):
                raise _wrong(value, origin, f"a 0 or a 1 for each of {len(self.names)} labels")
            return dict(enumerate(float(_FLAGS[name_of(flag)]) for flag in value))
        if _is_list(value) and self.task != "multi_label":
            raise _wrong(value, origin, "one label. For several, set objective.task=multi_label")
        names = _names(self.task, value)
        if unknown := [name for name in names if name not in self.indices]:
            raise _unknown(unknown[0], origin, self.names)
        return {self.indices[name]: 1.0 for name in names}


def _are_flags(values: Sequence[Any]) -> bool:
    return all(name_of(value) in _FLAGS for value in values)


def _as_number(value: Any, origin: str) -> float:
    has_comma = _DECIMAL_COMMA.fullmatch(name_of(value))
    if (number := _number(value.replace(",", ".") if has_comma else value)) is None:
        raise _wrong(value, origin, "a number such as 1234.5")
    return number


def _shown(value: Any) -> str:
    return f"{list(value) if _is_list(value) else value!r:.60}"


def _wrong(value: Any, origin: str, wanted: str) -> api.UserError:
    return api.UserError(f"{origin}: the label is {_shown(value)}, and should be {wanted}.")


def _unknown(name: str, origin: str, known: Sequence[str]) -> api.UserError:
    is_word = name.lower() in ("yes", "no", "on", "off") and {"true", "false"} & set(known)
    hint = " In objective.labels, YAML takes such a word for a boolean: quote it." * bool(is_word)
    return api.UserError(
        f"{origin}: the label {_shown(name)} is not one of those that the model is trained on "
        f"({api.listing(map(_shown, known))}).{api.did_you_mean(name, known)} Mend or remove the "
        "row, or start a new run with such rows in data.train or with all classes in "
        f"objective.labels.{hint}"
    )


def settle(
    task: Task, names: Sequence[str] | None, data: api.PreparedData, source: api.ScoreHead | None
) -> LabelSet:
    """Find what the recipe leaves open, and check every label of the data."""
    trained, held = _seen(data.train), _seen(data.eval)
    is_open = task == "auto"
    if is_open:
        task = _task_of(trained, is_named=bool(names or data.classes))
    if task == "regression":
        found = LabelSet(task, ("value",))
    else:
        found = LabelSet(task, tuple(names or _classes(task, trained, data.classes, source)))
    taught = [found.outputs(*item) for item in trained.items()]
    if len({tuple(sorted(outputs.items())) for outputs in taught}) < 2 and not names:
        raise api.UserError(
            f"Every row of data.train has the label {_shown(next(iter(trained)))}, so there is "
            "nothing to tell apart. Add rows of another class, or check data.columns."
        )
    known = {index for outputs in taught for index in outputs}
    # Where the classes were merely sorted, nothing says which of them an id would mean.
    is_sorted = not (names or data.classes or (source and tuple(source.labels) == found.names))
    for value, origin in held.items():
        if (new := found.outputs(value, origin).keys() - known) and not names:
            raise _unknown(found.names[min(new)], origin, [found.names[n] for n in sorted(known)])
        ids = [name for name in _names(task, value) if name not in found.names]
        if ids and is_sorted and task in ("single_label", "multi_label"):
            raise _unknown(ids[0], origin, found.names)
    if is_open:
        classes = f", with {len(found.names)} labels: {api.listing(map(_shown, found.names), 5)}"
        log.info("The task is %s%s.", task, classes * (task != "regression"))
    return found


def _seen(examples: api.Examples | None) -> _Seen:
    seen: dict[Any, str] = {}
    for example in _every(examples) if examples else ():
        if (value := example.extras.get("target")) is None:
            raise api.UserError(
                f"{example.origin} has no label. Give rows with a text and a label."
            )
        value = _Boolean(name_of(value)) if isinstance(value, bool) else value
        seen.setdefault(tuple(value) if _is_list(value) else value, example.origin)
    return seen


def _every(examples: api.Examples) -> Iterator[api.Example]:
    for start in range(0, len(examples), _EXAMPLES_PER_READ):
        yield from examples.read(0, start, min(start + _EXAMPLES_PER_READ, len(examples)))


def _task_of(seen: _Seen, is_named: bool) -> Task:
    _require_one_kind(seen, lambda value: "a list" if _is_list(value) else "one label")
    if _is_list(first := next(iter(seen))):
        is_hot = len(first) > 1 and all(len(own) == len(first) and _are_flags(own) for own in seen)
        return "multi_hot" if is_hot else "multi_label"
    if is_named:
        return "single_label"
    if any(isinstance(value, _Boolean) for value in seen):
        _require_one_kind(seen, lambda v: "a boolean" if v in ("true", "false") else "no boolean")
    _refuse_joined(seen)
    numbers = [number for value in seen if (number := _number(value)) is not None]
    if len(numbers) == len(seen) and not all(map(float.is_integer, numbers)):
        return "regression"
    if len(numbers) > _MANY_NUMBERS and max(numbers) - min(numbers) > 2 * len(numbers):
        raise api.UserError(
            f"The labels are {len(numbers)} numbers from {min(numbers):g} to {max(numbers):g}, "
            "which could be amounts or classes. Set objective.task to regression or single_label."
        )
    return "single_label"


def _refuse_joined(seen: _Seen) -> None:
    """Such as "sport, news" beside "sport", "[sport, news]" or "1,5"."""
    alone = set(map(name_of, seen))
    for value, origin in seen.items():
        parts = _names("multi_label", value)
        are_numbers = all(_number(part) is not None for part in parts)
        is_bracketed = _BRACKETED.match(name_of(value))
        if len(parts) > 1 and (are_numbers or is_bracketed or alone.issuperset(parts)):
            raise api.UserError(
                f"{origin}: the label {_shown(value)} could be one or several. Set objective.task "
                f"to {'regression, ' * are_numbers}single_label or multi_label."
            )


def _require_one_kind(seen: _Seen, kind_of: Callable[[Any], str], remedy: str = "") -> None:
    firsts = {kind_of(value): (value, origin) for value, origin in reversed(list(seen.items()))}
    if len(firsts) > 1:
        each = (f"{origin} has {kind}, {_shown(v)}" for kind, (v, origin) in firsts.items())
        raise api.UserError(
            f"The labels are of mixed types: {', and '.join(each)}. Write all alike{remedy}."
        )


def _classes(
    task: Task, seen: _Seen, stated: Sequence[str], source: api.ScoreHead | None
) -> Sequence[str]:
    """The files' own classes or the source's, if the rows have no other, and else the rows'."""
    if task == "multi_hot":
        count = max(len(value) if _is_list(value) else 0 for value in seen)
        is_same = source and len(source.labels) == count
        return source.labels if source and is_same else list(map(str, range(count)))
    own = {name: origin for value, origin in seen.items() for name in _names(task, value)}
    for known in (tuple(map(name_of, stated)), source.labels if source else ()):
        if len(known) > 1 and own.keys() <= set(known):
            return known
    if source and own.keys() == set(map(str, range(len(source.labels)))):
        return source.labels
    if source:
        log.warning("The source's head is for other labels, so a new head starts from random.")
    remedy = ", or name the classes in objective.labels"
    _require_one_kind(own, lambda name: "a name" if _number(name) is None else "a number", remedy)
    by_case = {name.casefold(): name for name in own}
    if twice := [name for name in own if by_case[name.casefold()] != name]:
        other = by_case[twice[0].casefold()]
        log.warning(
            "The labels %r and %r differ only in case, and are two classes.", twice[0], other
        )
    return sorted(own, key=lambda name: (_number(name) or 0, name))
