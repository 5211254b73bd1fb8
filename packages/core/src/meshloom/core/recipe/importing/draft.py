"""A recipe in the making, and what became of each key that went into it."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from meshloom.core.api import UserError

MAX_KEYS = 1000

Outcome = Literal["translated", "differs", "not needed", "refused"]


@dataclass(frozen=True)
class KeyOutcome:
    """What became of one key of an imported file.

    `differs` is a translation to the nearest thing that meshloom has. `detail` is the recipe's key
    for `translated`, and otherwise the reason.
    """

    key: str
    outcome: Outcome
    detail: str
    is_default: bool = False
    """Whether the file is silent, so that the value is the tool's default."""


@dataclass
class Draft:
    """What the rules write to, and what the user gave beside the files."""

    overrides: Mapping[str, Any]
    ignored: frozenset[str]
    nproc: int | None
    companions: dict[str, Path]
    """The files given beside the trainer's config: `deepspeed` and `dataset_info`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted recipe key."""
    outcomes: list[KeyOutcome] = field(default_factory=list)
    template: str | None = None
    """A chat template, to be written beside the recipe."""
    packs: bool = False
    """Whether the other tool's batch counts sequences that are packed to the full length."""
    last: list[Callable[[], None]] = field(default_factory=list)
    """Rules that wait until the others have run."""
    provisional: dict[KeyOutcome, tuple[str, Any]] = field(default_factory=dict)
    """Differences that last only while a recipe key keeps a value."""

    def finish(self) -> None:
        """Run the rules that waited, and drop the differences that have been settled."""
        while self.last:
            self.last.pop(0)()
        for at, one in enumerate(self.outcomes):
            path, value = self.provisional.get(one, ("", None))
            if path and (self.override(path) is not None or self.settings.get(path) != value):
                self.outcomes[at] = replace(one, outcome="translated", detail=path)

    def override(self, path: str) -> Any:
        """The value that the user gave to a recipe key, or None."""
        value: Any = self.overrides
        for name in path.split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
        return value

    def origins(self, path: str) -> list[KeyOutcome]:
        """The keys that went into a recipe key, or into anything under it."""
        translated = (one for one in self.outcomes if one.outcome == "translated")
        return [one for one in translated if f"{one.detail}.".startswith(f"{path}.")]


def one_line(text: str) -> str:
    """Spell out line breaks and control codes: a name from a file must not end its comment."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))


@dataclass(frozen=True)
class Section:
    """A file's keys, or those of a mapping within it."""

    draft: Draft
    file: Path
    given: Mapping[Any, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""
    target: str = ""
    """What `@` stands for in a recipe key: the data source that this section describes."""
    parent: Section | None = None

    @property
    def root(self) -> Section:
        return self.parent.root if self.parent else self

    def __getitem__(self, name: str) -> Key:
        return Key(self, name)

    def get(self, name: str, kind: Any = None) -> Any:
        """A key's value or its default, checked as `kind`. None if it has neither."""
        key = self[name]
        return key.value if kind is None or key.value is None else key.read(kind)

    def translate(self, table: Table) -> None:
        """Give each key to its rule. A key without one is refused."""
        for name in dict.fromkeys([*self.defaults, *self.given]):
            key, count, waiting = self[name], len(self.draft.outcomes), len(self.draft.last)
            if count > MAX_KEYS:
                raise UserError(f"{self.file} has more than the limit of {MAX_KEYS:,} keys.")
            if name in self.given and self.given[name] is None:
                self.draft.outcomes.append(KeyOutcome(key.path, "not needed", "Left empty"))
            if key.value is None:
                continue
            (_rule_for(str(name), table) or _unknown(table))(key)
            assert len(self.draft.outcomes) > count or len(self.draft.last) > waiting, key.path

    def without_ignored(self) -> Section:
        """Leave out the keys that the user ignores, as if the file did not have them."""
        gone = [name for name in self.given if f"{self.prefix}{name}" in self.draft.ignored]
        for name in gone:
            self[name].skip("Ignored, as you asked")
        given = {name: value for name, value in self.given.items() if name not in gone}
        return replace(self, given=given)

    def find(self, path: str) -> Path:
        """A file that this one names: from the current folder, or else beside this one."""
        beside = self.file.parent / path
        return beside if beside.exists() and not Path(path).exists() else Path(path)


@dataclass(frozen=True)
class Key:
    """One key of a section. Its rule calls `set`, `differ`, `skip` or `refuse`."""

    section: Section
    name: str

    @property
    def path(self) -> str:
        return one_line(f"{self.section.prefix}{self.name}")

    @property
    def is_default(self) -> bool:
        return self.section.given.get(self.name) is None

    @property
    def value(self) -> Any:
        section = self.section
        return (section.defaults if self.is_default else section.given).get(self.name)

    @property
    def root(self) -> Section:
        return self.section.root

    @property
    def draft(self) -> Draft:
        return self.section.draft

    def read(self, kind: Any) -> Any:
        """The value as the type `kind`."""
        try:
            return _adapter(kind).validate_python(self.value)
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].removeprefix("Input ").partition(", ")[0]
            raise UserError(f"{self.section.file}: {self.path} {wanted}.") from None

    def inner(self, given: Any = None, label: str = "", **fields: Any) -> Section:
        """The section that is this key's value, or else `given`, which lies at `label` in it."""
        given = self.value if given is None else given
        if not isinstance(given, dict):
            raise UserError(f"{self.section.file}: {self.path}{label} should have keys of its own.")
        if not given:
            self.skip("Left empty")
        own = {"file": self.section.file, "target": self.section.target, **fields}
        prefix = own.pop("prefix", f"{self.path}{label}.")
        section = Section(self.draft, given=given, prefix=prefix, parent=self.section, **own)
        return section.without_ignored()

    def of_source(self, role: str) -> Key:
        """This key, as the one that describes the only source of `data.train` or `data.eval`."""
        return replace(self.section, target=f"data.{role}.0")[self.name]

    def set(self, path: str, value: Any) -> None:
        path = path.replace("@", self.section.target)
        self.draft.settings[path] = value
        self._note("translated", path)

    def differ(self, how: str, until: str | None = None) -> None:
        """`until` is the recipe key whose change, by the user or a later rule, settles it."""
        self._note("differs", how)
        if until:
            self.draft.provisional[self.draft.outcomes[-1]] = until, self.draft.settings.get(until)

    def skip(self, why: str) -> None:
        self._note("not needed", why)

    def refuse(self, why: str, instead: str | None = None) -> None:
        """`instead` is the recipe key with which the user can settle it."""
        if instead and self.draft.override(instead) is not None:
            self.skip(f"Replaced by your {instead}")
        else:
            self._note("refused", f"{why}. Set {instead}=... in its place" if instead else why)

    def _note(self, outcome: Outcome, detail: str) -> None:
        self.draft.outcomes.append(KeyOutcome(self.path, outcome, detail, self.is_default))


Rule = Callable[[Key], None]
Table = Mapping[str, Rule]
"""Rules by key. One row may name several keys, apart by spaces, with `*` for any characters."""


def _rule_for(name: str, table: Table) -> Rule | None:
    """A row that spells the name out comes before one with a `*`."""
    spelled = (rule for row, rule in table.items() if name in row.split())
    patterns = ((one, rule) for row, rule in table.items() if "*" in row for one in row.split())
    matching = (rule for one, rule in patterns if "*" in one and fnmatchcase(name, one))
    return next(spelled, None) or next(matching, None)


def _unknown(table: Table) -> Rule:
    def rule(key: Key) -> None:
        close = difflib.get_close_matches(str(key.name)[:80], " ".join(table).split(), 1, 0.85)
        hint = f" (is it {close[0]}?)" if close else ""
        key.refuse(f"meshloom does not know this key{hint}, and it may change the result")

    return rule
