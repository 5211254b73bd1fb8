"""Write a commented recipe to start from."""

import json
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from meshloom.core import api
from meshloom.core.recipe import parsing, registry
from meshloom.core.recipe.loading import parse_recipe, with_overrides
from meshloom.core.recipe.schema import Recipe

_HEADER = """\
# A meshloom recipe. A key in a comment shows its default; `meshloom schema` describes them all.
# Relative paths start at the folder in which you run meshloom."""

_SUGGESTED = {
    "model": ("source", "init"),
    "data": ("train", "eval", "columns", "max_length"),
    "objective": ("type",),
    "lora": ("rank", "alpha", "target_modules", "quantize"),
    "optimizer": ("lr",),
    "lr_schedule": ("warmup_steps",),
    "train": ("epochs", "steps", "batch_size", "eval_every", "precision"),
    "parallel": ("dp_shard", "tp", "pp"),
    "checkpoint": ("every", "keep"),
}
_ADAPTER = {"rank": 16, "alpha": 32, "target_modules": "all-linear"}


def init_recipe(
    model: str | Path | None = None,
    data: str | Path | None = None,
    overrides: Sequence[str] = (),
    output: str | Path = "recipe.yaml",
) -> Path:
    """Write a commented recipe to `output`, which must not exist, and return its path.

    `model` is the `model.source` and `data` the `data.train`; neither is opened. `overrides` are
    `key=value`. A pretrained model gets LoRA if that is installed, unless they have `lora=null`.
    """
    path = yaml_path(output)
    values: dict[str, Any] = {
        "model": {} if model is None else {"source": os.fspath(model)},
        "data": {} if data is None else {"train": os.fspath(data)},
    }
    plain = parse_recipe(with_overrides(values, overrides))
    if plain.model.pretrained and not plain.transforms and "lora" in registry.TRANSFORMS.names():
        values["lora"] = _ADAPTER
    values = with_overrides(values, overrides)
    recipe = parse_recipe(values)
    blocks = ("\n".join(_section(recipe, name, values.get(name))) for name in Recipe.model_fields)
    create(path, "\n\n".join([_HEADER, *filter(None, blocks)]) + "\n")
    return path


def yaml_path(output: str | Path) -> Path:
    """Where a commented recipe is to be written."""
    path = Path(output).expanduser()
    if path.suffix.lower() in (".json", ".toml") or not path.name:
        raise api.UserError(f"The recipe is YAML, so it cannot be {path}. Use .yaml.")
    return path


def _section(recipe: Recipe, name: str, given: Any) -> Iterator[str]:
    section = getattr(recipe, name)
    if not (isinstance(section, api.Section) and isinstance(given, dict | None)):
        if given is not None or name == "output":
            yield from _key(recipe, name, {} if given is None else {name: given})
        return
    yield from _comment(Recipe.model_fields[name].description)
    yield f"{name}:"
    known = [key for key in _SUGGESTED.get(name, ()) if key in type(section).model_fields]
    for key in dict.fromkeys([*known, *(given or ())]):
        yield from (f"  {line}" for line in _key(section, key, given or {}))


def _key(section: api.Section, key: str, given: Mapping[str, Any]) -> Iterator[str]:
    fields = {field.alias or name: field for name, field in type(section).model_fields.items()}
    yield from _comment(_choices(section) if key == "type" else fields[key].description)
    if key in given:
        yield f"{key}: {inline(given[key])}"
    else:
        yield f"# {key}: {inline(section.model_dump(mode='json', by_alias=True)[key])}"


def _choices(section: api.Section) -> str | None:
    kind = next((kind for kind in registry.KINDS if isinstance(section, kind.base)), None)
    return f"Installed: {', '.join(kind.names())}." if kind else None


def _comment(text: str | None) -> list[str]:
    """With two marks, to tell it from a key that is commented out."""
    return [f"## {line}" for line in textwrap.wrap(text or "", 94)]


def inline(value: Any) -> str:
    """YAML on one line, which reads back as the same value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{inline(k)}: {inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    is_plain = re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII)
    if is_plain and parsing.parse(value, "a value") == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**30).rstrip("\n")


def create(path: Path, text: str) -> None:
    """Write a file that must not exist."""
    try:
        file = path.open("x", encoding="utf-8")
    except FileExistsError:
        raise api.UserError(f"{path} exists already. Choose another name with --output.") from None
    except OSError as error:
        raise api.UserError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        with file:
            file.write(text)
    except OSError as error:
        path.unlink()
        raise api.RunError(f"Cannot write {path}: {error.strerror}.") from None
