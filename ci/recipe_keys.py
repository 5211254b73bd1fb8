"""List every recipe key of the project's own members, from their pydantic models."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from meshloom.core import Recipe
from meshloom.core.recipe import registry
from meshloom.core.recipe.json_schema import CHOICES, Generator

ROOT = Path(__file__).resolve().parent.parent
MEMBERS = {f"meshloom-{file.parent.name}" for file in ROOT.glob("p*/*/pyproject.toml")}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_WORDS = {"string": "text", "array": "list", "object": "mapping", "boolean": "flag"}


@dataclass(frozen=True)
class Key:
    name: str
    """Within its section. `train[].path` is a key of each entry of the list `train`."""
    forms: list[str]
    """Each type or literal value that it takes."""
    bounds: list[str]
    default: str | None
    """As JSON. None if the key is required."""
    meaning: str


def own_plugins(kind: registry.Kind[Any]) -> list[str]:
    """Without the probes that the conformance checks register for themselves."""
    ours = MEMBERS - {"meshloom-conformance"}
    return [plugin.name for plugin in kind.installed() if plugin.distribution in ours]


def sections() -> Iterator[tuple[str, str, list[Key]]]:
    """Yield each section's title, what it is, and its keys."""
    top = Recipe.model_json_schema(schema_generator=Generator)
    for name, field in Recipe.model_fields.items():
        if name in CHOICES or name == "callbacks":
            kind = registry.CALLBACKS if name == "callbacks" else CHOICES[name][0]
            # `lora` has a section of its own, and is not repeated under `transforms`.
            for plugin in (p for p in own_plugins(kind) if (p == "lora") == (name == "lora")):
                title = name if name == "lora" else f"{name}: {plugin}"
                yield title, *_of_plugin(kind.load(plugin))
        elif name == "output":
            yield name, "", list(_keys({"properties": {name: top["properties"][name]}}, {}))
        else:
            (link,) = _links(top["properties"][name])
            yield name, field.description or "", list(_keys(top["$defs"][link], top["$defs"]))


def _of_plugin(model: type[BaseModel]) -> tuple[str, list[Key]]:
    schema = model.model_json_schema(schema_generator=Generator)
    schema["properties"].pop("type", None)
    return schema.get("description", ""), list(_keys(schema, schema.get("$defs", {})))


def _options(schema: dict[str, Any]) -> list[dict[str, Any]]:
    if "anyOf" not in schema:
        return [schema]
    return [one for option in schema["anyOf"] for one in _options(option)]


def _links(schema: dict[str, Any], mark: str = "") -> dict[str, str]:
    """The sections within a key, each with what follows the key's name."""
    found: dict[str, str] = {}
    for option in _options(schema):
        if "$ref" in option:
            found[option["$ref"].rpartition("/")[2]] = mark
        found |= _links(option["items"], "[]") if "items" in option else {}
    return found


def _keys(section: dict[str, Any], definitions: dict[str, Any], prefix: str = "") -> Iterator[Key]:
    listed = set()
    for name, schema in section["properties"].items():
        options = _options(schema)
        forms = list(dict.fromkeys(form for option in options for form in _forms(option)))
        bounds = [bound for option in options for bound in _bounds(option)]
        # A default that a factory makes is not in the schema, and is always empty.
        default = json.dumps(schema.get("default", [] if forms == ["list"] else {}))
        meaning = " ".join(schema.get("description", "").split())
        required = name in section.get("required", ())
        yield Key(prefix + name, forms, bounds, None if required else default, meaning)
        for link, mark in _links(schema).items():
            if link not in listed and "properties" in definitions[link]:
                listed.add(link)
                yield from _keys(definitions[link], definitions, f"{prefix}{name}{mark}.")


def _bounds(option: dict[str, Any]) -> list[str]:
    # Of two lower bounds, as on a positive number with a minimum of its own, the second says all.
    words = [
        w for w in _BOUNDS if w in option and (w != "exclusiveMinimum" or "minimum" not in option)
    ]
    return [f"{_BOUNDS[word]} {option[word]}" for word in words]


def _forms(option: dict[str, Any]) -> list[str]:
    if values := option.get("enum", [option["const"]] if "const" in option else []):
        return [f"`{value}`" for value in values]
    kind = option.get("type", "object")
    return [_WORDS.get(kind, kind)]
