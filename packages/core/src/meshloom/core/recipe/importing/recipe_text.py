"""Write an imported recipe, with each key's origin and what was left out in comments."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from meshloom.core.recipe.importing.draft import Draft, KeyOutcome, Outcome, one_line
from meshloom.core.recipe.schema import Recipe
from meshloom.core.recipe.starter import inline


def by_reason(outcomes: Iterable[KeyOutcome], outcome: Outcome) -> list[str]:
    """A sentence for each reason, after the keys that it is given for."""
    keys: dict[str, dict[str, None]] = {}
    for one in outcomes:
        if one.outcome == outcome and not (one.is_default and outcome == "not needed"):
            keys.setdefault(one.detail, {})[one.key] = None
    return [f"{', '.join(names)}: {reason}." for reason, names in keys.items()]


def recipe_text(values: Mapping[str, Any], draft: Draft, tool: str, files: Iterable[str]) -> str:
    lines = _comment(f"A meshloom recipe, imported from {tool}: {', '.join(files)}.")
    lines += _comment("Relative paths start at the folder in which you run meshloom.")
    lines += _listed(f"What differs from the run in {tool}:", draft, "differs")
    for name in (name for name in Recipe.model_fields if name in values):
        lines += ["", *_entry(name, values[name], draft, tool)]
    lines += _listed("Not needed here:", draft, "not needed")
    return "\n".join(lines) + "\n"


def _entry(name: str, value: Any, draft: Draft, tool: str) -> Iterator[str]:
    if not (isinstance(value, dict) and value):
        yield f"{name}: {inline(value)}{_origin(name, draft, tool)}"
        return
    yield f"{name}:"
    for key, child in value.items():
        origin = _origin(f"{name}.{key}", draft, tool)
        if isinstance(child, list) and any(isinstance(one, dict) for one in child):
            yield from (f"  {inline(key)}:{origin}", *(f"    - {inline(one)}" for one in child))
        else:
            yield f"  {inline(key)}: {inline(child)}{origin}"


def _origin(path: str, draft: Draft, tool: str) -> str:
    if draft.override(path) is not None:
        return "  # as you gave it"
    origins = draft.origins(path)
    if path == "data.max_rows":  # every source had the same
        origins += [one for one in draft.origins("data.train") if one.detail.endswith("max_rows")]
    if stated := dict.fromkeys(one.key for one in origins if not one.is_default):
        return f"  # {one_line(', '.join(stated))}"
    return f"  # {tool}'s default" if origins or path in draft.settings else ""


def _listed(title: str, draft: Draft, outcome: Outcome) -> list[str]:
    items = [_comment(f"- {item}", "  ") for item in by_reason(draft.outcomes, outcome)]
    return ["", f"# {title}", *(line for item in items for line in item)] if items else []


def _comment(text: str, indent: str = "") -> list[str]:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    lines = textwrap.wrap(one_line(text), 98, subsequent_indent=indent, **options)
    return [f"# {line}" for line in lines]
