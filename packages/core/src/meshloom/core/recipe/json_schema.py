"""The recipe's JSON Schema, for editors, with the sections of the installed plugins."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from meshloom.core.recipe import registry
from meshloom.core.recipe.schema import Recipe

CHOICES: dict[str, tuple[registry.Kind[Any], str | None]] = {
    "data": (registry.DATA, "files"),
    "objective": (registry.OBJECTIVES, "causal_lm"),
    "optimizer": (registry.OPTIMIZERS, "adamw"),
    "transforms": (registry.TRANSFORMS, None),
    "lora": (registry.TRANSFORMS, "lora"),
}
"""The sections that a plugin fills, each with its kind and its default `type`."""

_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_NULL = {"type": "null"}


class Generator(GenerateJsonSchema):
    """pydantic's, with every bound under its standard name."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        # A bound that follows a validator keeps pydantic's own name, which no editor knows.
        found = super().generate_inner(schema)
        return {_BOUNDS.get(key, key): value for key, value in found.items()}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        """A plugin's key of a type that JSON lacks takes anything."""
        return {}


def recipe_schema() -> dict[str, Any]:
    """Return a JSON Schema (draft 2020-12) of a recipe file.

    It checks each key alone. It does not require `model.source` or `data.train`, which the command
    line may add.
    """
    kinds = [kind for kind, _ in CHOICES.values()] + [registry.CALLBACKS]
    plugins = [kind.load(name) for kind in kinds for name in kind.names()]
    models: list[type[BaseModel]] = list(dict.fromkeys([Recipe, *plugins]))
    links, whole = models_json_schema(
        [(model, "validation") for model in models], schema_generator=Generator
    )
    definitions = whole["$defs"]

    def links_of(kind: registry.Kind[Any]) -> dict[str, JsonSchemaValue]:
        return {name: links[kind.load(name), "validation"] for name in kind.names()}

    for link in links_of(registry.DATA).values():
        source = definitions[_name(link)]
        source["required"] = [key for key in source.get("required", ()) if key != "train"]
    top: dict[str, Any] = definitions.pop(_name(links[Recipe, "validation"]))
    sections = {key: _choice(links_of(kind), default) for key, (kind, default) in CHOICES.items()}
    sections["transforms"] = {"type": "array", "items": sections["transforms"]}
    sections["callbacks"] = _callbacks(links_of(registry.CALLBACKS))
    for key, own in top["properties"].items():
        about = {word: own.pop(word) for word in ("description", "default") if word in own}
        # A section that is empty in YAML is null, and keeps its defaults.
        top["properties"][key] = {"anyOf": [sections.get(key, own), _NULL], **about}
    dialect = {"$schema": Generator.schema_dialect}
    return dialect | top | {"title": "meshloom recipe", "$defs": definitions}


def _name(link: JsonSchemaValue) -> str:
    return str(link["$ref"]).rpartition("/")[2]


def _choice(plugins: dict[str, JsonSchemaValue], default: str | None) -> JsonSchemaValue:
    """A plugin's name, or a section whose `type` decides its other keys."""
    names = {"enum": list(plugins)}
    cases = [
        {
            "if": {
                "properties": {"type": {"const": name}},
                "required": [] if name == default else ["type"],
            },
            "then": link,
        }
        for name, link in plugins.items()
    ]
    section = {
        "type": "object",
        "properties": {"type": names},
        "required": [] if default in plugins else ["type"],
    }
    return {"anyOf": [section | {"allOf": cases}, names]} if plugins else {"not": {}}


def _callbacks(plugins: dict[str, JsonSchemaValue]) -> JsonSchemaValue:
    options = {name: {"anyOf": [link, _NULL]} for name, link in plugins.items()}
    return {"type": "object", "properties": options, "additionalProperties": False}
