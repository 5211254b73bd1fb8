"""The kinds of rule that the tables are made of."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from meshloom.core.recipe.importing.draft import Key, Rule, Section, Table


def to(path: str, kind: Any = None) -> Rule:
    """The value, read as `kind`, becomes that of the recipe key `path`."""
    return lambda key: key.set(path, key.value if kind is None else key.read(kind))


def sets(settings: Mapping[str, Any], differs: str = "", until: str | None = None) -> Rule:
    """The key stands for fixed settings. `differs` says how they fall short of it."""

    def rule(key: Key) -> None:
        for path, value in settings.items():
            key.set(path, value)
        if differs:
            key.differ(differs, until)

    return rule


def unneeded(why: str) -> Rule:
    return lambda key: key.skip(why)


def refused(why: str, instead: str | None = None) -> Rule:
    return lambda key: key.refuse(why, instead)


def flag(rule: Rule) -> Rule:
    """Apply `rule` unless the value is false, zero or empty."""
    return lambda key: rule(key) if key.value else key.skip("Switched off")


def missing(feature: str, *harmless: Any) -> Rule:
    """Refuse a feature unless it is off: one of the `harmless` values, or else any false one."""

    def rule(key: Key) -> None:
        if key.value in harmless if harmless else not key.value:
            key.skip("Switched off" if not key.value else "As meshloom does anyway")
        else:
            key.refuse(f"meshloom has no {feature}")

    return rule


def one_of(choices: Table, instead: str | None = None, otherwise: Rule | None = None) -> Rule:
    """A rule for each value. A row may name several, apart by spaces; letter case is ignored."""
    rules = {value.lower(): rule for row, rule in choices.items() for value in row.split()}

    def rule(key: Key) -> None:
        value = key.value[0] if isinstance(key.value, list) and len(key.value) == 1 else key.value
        other = refused(f"meshloom has nothing like {reprlib.repr(value)}", instead)
        rules.get(str(value).lower(), otherwise or other)(key)

    return rule


def when(test: Callable[[Section], Any], rule: Rule, otherwise: str) -> Rule:
    """Apply `rule` if `test` holds for the file. If not, the key is unneeded for that reason."""
    return lambda key: rule(key) if test(key.root) else key.skip(otherwise)


def all_when(test: Callable[[Section], Any], table: Table, otherwise: str) -> Table:
    return {row: when(test, rule, otherwise) for row, rule in table.items()}


def section(table: Table) -> Rule:
    """The value has keys of its own."""
    return lambda key: key.inner().translate(table)


SPEED = unneeded("Speed and memory, which meshloom settles itself")
LOGGING = unneeded("Logging: every step is in metrics.jsonl")
LAUNCH = unneeded("Launching: use --nproc, or torchrun")
LOADING = unneeded("Loading: the model's class and tokenizer are detected")
CACHE = unneeded("Caching: tokenized data is cached by its content")
SAVING = unneeded("Saving: checkpoints are always whole, and export/ has the model")
PUBLISHING = unneeded("Publishing, which is a step after training")
SECRET = unneeded("Credentials, which come from the environment")
OTHER_TRACKER = unneeded("A tracker that meshloom does not write to")
ITS_OPTIONS = unneeded("Options of a feature that has a key of its own")
