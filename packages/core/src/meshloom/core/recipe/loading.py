"""Make a recipe from a file, `key=value` overrides or a dict."""

import copy
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from meshloom.core.api import UserError
from meshloom.core.recipe import parsing
from meshloom.core.recipe.errors import explain
from meshloom.core.recipe.other_tools import tool_of
from meshloom.core.recipe.schema import Recipe

NO_DATA = "unused"
"""Stands for `data.train` where a command reads no data."""


def load_recipe(arguments: Sequence[str | Path] | Path, *, needs_data: bool = True) -> Recipe:
    """Read `[RECIPE] [key=value ...]`. Without `needs_data`, `data.train` may be left out."""
    values: dict[str, Any] = {}
    overrides = words(arguments)
    # Unlike Path.is_file, isfile answers for an override that is too long to be a file name.
    if overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0])):  # noqa: PTH113
        values = _read(path := Path(overrides.pop(0)))
        if _is_of_a_copied_run(path, values.get("output")):
            values["output"] = str(path.absolute().parent)
    values = with_overrides(values, overrides)
    if not needs_data:
        data = values["data"] = values.get("data") or {}
        if isinstance(data, dict) and data.get("type", "files") == "files":
            data.setdefault("train", NO_DATA)
    return parse_recipe(values)


def _is_of_a_copied_run(path: Path, output: object) -> bool:
    """Whether this is a run folder's recipe.yaml, with the `output` where the folder once was."""

    def facts(folder: Path) -> dict[str, Any]:
        try:
            return dict(json.loads((folder / "run.json").read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}

    if path.name != "recipe.yaml" or not isinstance(output, str):
        return False
    own = facts(path.parent)
    is_same_run = "id" in own and own["id"] == facts(Path(output)).get("id")
    return is_same_run or own.get("output") == output


def words(given: Sequence[str | Path] | Path) -> list[str]:
    """A lone string is one word, and not a sequence of letters."""
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given))


def parse_recipe(values: Mapping[str, Any]) -> Recipe:
    """Check a recipe given as nested dicts. A section that is null keeps its defaults."""
    known = Recipe.model_fields
    given = {key: value for key, value in values.items() if value is not None or key not in known}
    try:
        return Recipe.model_validate(given)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def with_overrides(values: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a copy of `values` with each `dotted.key=value` set, the value read as YAML."""
    result = copy.deepcopy(dict(values))
    for override in words(overrides):
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UserError(
                f"Expected key=value, such as train.steps=20, but got {override!r}. "
                "Only the first argument may be a recipe file."
            )
        _set(result, key, _value(key, text))
    return result


def _value(key: str, text: str) -> Any:
    try:
        return parsing.parse(text, f"the value of {key}")
    except UserError as error:
        if text.startswith(("{", "[")) and not text.rstrip().endswith(("}", "]")):
            hint = f"The shell splits at spaces: put all of '{key}=...' in quotes."
            raise UserError(f"{error} {hint}") from None
        raise


def _read(path: Path) -> dict[str, Any]:
    values = parsing.read_file(path)
    if not isinstance(values, dict | None):
        raise UserError(f"The recipe {path} should hold sections such as `model:` and `data:`.")
    if tool := tool_of(values or {}):
        raise UserError(
            f"{path} is a config of {tool}. Turn it into a recipe with: "
            f"meshloom import {shlex.quote(str(path))}"
        )
    return values or {}


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    section: Any = values
    for name in parents:
        place = _place(section, name, key)
        child = section[place] if isinstance(section, list) else section.get(place)
        if not isinstance(child, dict | list | None) and child != "auto":
            raise UserError(f"Cannot set {key}: {name} is {child!r}, not a section.")
        # A copy, because a YAML alias may have put the same section in two places.
        section[place] = copy.copy(child) if isinstance(child, dict | list) else {}
        section = section[place]
    section[_place(section, last, key)] = value


def _place(section: dict[str, Any] | list[Any], name: str, key: str) -> Any:
    if isinstance(section, dict):
        return name
    if not (name.isdecimal() and int(name) < len(section)):
        raise UserError(f"Cannot set {key}: {name!r} is no position in a list of {len(section)}.")
    return int(name)
