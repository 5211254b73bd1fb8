"""The public interface as facts. `python ci/interface.py` adds what is new to the snapshot.

Each subject (a name, a recipe key, a command, a plugin) has what it `offers` and what it `needs`
from its users. A release may offer more and need less, never the reverse.
"""

import enum
import importlib
import inspect
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer
from pydantic import BaseModel
from recipe_keys import ROOT, own_plugins, sections

from meshloom.core.recipe import registry

SNAPSHOT = ROOT / "tests/interface.json"
MODULES = ("conformance", "core", "core.api", "data", "data.text", "hf.family", "planner")
_DUNDERS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__setitem__")

Facts = dict[str, list[str]]
Subjects = Iterator[tuple[str, Facts]]


def _facts(offers: list[str], needs: list[str]) -> Facts:
    return {name: facts for name, facts in (("offers", offers), ("needs", needs)) if facts}


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str) or value == ()


def of_callable(function: Any) -> Facts:
    """Its parameters by name, position and plain default. Annotations are mypy's matter."""
    offers, needs = [], []
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            offers.append("*" if one.kind == one.VAR_POSITIONAL else "**")
        elif one.name != "self":
            offers += [one.name] if one.kind != one.POSITIONAL_ONLY else []
            offers += [f"{one.name}@{position}"] if one.kind != one.KEYWORD_ONLY else []
            offers += [f"{one.name}={one.default!r}"] if _is_plain(one.default) else []
            needs += [one.name] if one.default is one.empty else []
    return _facts(offers, needs)


def of_class(name: str, cls: type) -> Subjects:
    own = [base for base in cls.__mro__ if base.__module__.startswith("meshloom.")]
    found = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    public = sorted(key for key in found if key[0] != "_" or key in _DUNDERS)
    public = [key for key in public if not (issubclass(cls, BaseModel) and key == "model_config")]
    # Whoever implements a protocol must have all of it.
    owed = (
        public if getattr(cls, "_is_protocol", False) else getattr(cls, "__abstractmethods__", ())
    )
    bases = [f"is {base.__name__}" for base in cls.__mro__[1:] if issubclass(base, Exception)]
    yield name, _facts([*bases, *public], sorted(owed))
    has_own = any("__init__" in vars(base) for base in own) or issubclass(cls, BaseModel)
    if has_own and not (getattr(cls, "_is_protocol", False) or issubclass(cls, enum.Enum)):
        yield f"{name}()", of_callable(cls)
    for key in public:
        member = inspect.getattr_static(cls, key, None)
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield f"{name}.{key}()", of_callable(getattr(cls, key))


def _names() -> Subjects:
    for module in (importlib.import_module(f"meshloom.{name}") for name in MODULES):
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value):
                yield from of_class(name, value)
            elif inspect.isfunction(value):
                yield f"{name}()", of_callable(value)
            else:
                yield name, _facts([f"={value!r}"] if _is_plain(value) else [], [])


def _recipe() -> Subjects:
    for title, _, keys in sections():
        yield f"recipe {title}", _facts([], [key.name for key in keys if key.default is None])
        for key in keys:
            default = [] if key.default is None else [f"={key.default}"]
            yield f"recipe {title} {key.name}", _facts([*key.forms, *default], key.bounds)


def _choices(hint: Any) -> list[Any]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for part in get_args(hint) for choice in _choices(part)]


def of_command(name: str, command: Any) -> Subjects:
    offers, needs = [], []
    hints = get_type_hints(command.callback) if command.params else {}
    positions = itertools.count()
    for one in command.params:
        is_option = one.param_type_name == "option"
        words = [*one.opts, *one.secondary_opts] if is_option else [f"argument {next(positions)}"]
        offers += [*words, *(f"{words[0]} {choice}" for choice in _choices(hints[one.name]))]
        offers += [f"{words[0]}={one.default!r}"] if is_option and _is_plain(one.default) else []
        needs += words[:1] if one.required else []
    yield name, _facts(offers, needs)
    for word, child in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {word}", child)


def _plugins() -> Subjects:
    for kind in registry.KINDS:
        yield f"plugins {kind.name}", _facts(own_plugins(kind), [])
    for name in own_plugins(registry.COMMANDS):
        app = registry.COMMANDS.load(name)().build()
        yield from of_command(f"command {name}", typer.main.get_command(app))


def current() -> dict[str, Facts]:
    return dict(sorted([*_names(), *_recipe(), *_plugins()], key=lambda subject: subject[0]))


def stored() -> dict[str, Facts]:
    return dict(json.loads(SNAPSHOT.read_text(encoding="utf-8")))


def breaks(old: dict[str, Facts], new: dict[str, Facts]) -> list[str]:
    """What a user of `old` would find broken in `new`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in (name for name in old if name in new):
        offers, needs = new[name].get("offers", []), old[name].get("needs", [])
        found += [f"{name} lost {f}" for f in old[name].get("offers", []) if f not in offers]
        found += [f"{name} now needs {f}" for f in new[name].get("needs", []) if f not in needs]
    return found


def main() -> None:
    now = current()
    if broken := breaks(stored(), now):
        sys.exit("\n".join([*broken, f"If that is meant, delete those lines of {SNAPSHOT} first."]))
    lines = (f"{json.dumps(name)}: {json.dumps(f, ensure_ascii=False)}" for name, f in now.items())
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
