"""`meshloom init` and `meshloom schema`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from meshloom import core
from meshloom.core import api
from meshloom.core.commands.common import command
from meshloom.core.recipe.schema import Recipe
from meshloom.core.utils.console import log, printable


def _init(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL DATA [key=value]...",
            help="A Hub id or a folder, a data file, then keys to set.",
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A new file. None is ever overwritten.")
    ] = Path("recipe.yaml"),
) -> None:
    """Write a commented recipe, and print its path. It has LoRA, unless you add lora=null."""
    words = arguments or []
    count = next((at for at, word in enumerate(words[:2]) if _sets_a_key(word)), 2)
    names, overrides = words[:count], words[count:]
    if len(names) == 1 or not words:
        raise api.UserError("Name a model and a data file: meshloom init MODEL DATA.")
    model, data = names or (None, None)
    path = core.init_recipe(model, data, overrides, output)
    print(printable(str(path)))
    log.info(
        "Next: meshloom data inspect %s, then meshloom train %s", *[shlex.quote(str(path))] * 2
    )


def _sets_a_key(word: str) -> bool:
    """A path may have an equals sign too, as in split=train/rows.parquet."""
    key, equals, _ = word.partition("=")
    return bool(equals) and "/" not in key and key.partition(".")[0] in Recipe.model_fields


def _schema() -> None:
    """Print the recipe's JSON Schema, with the sections of the installed plugins."""
    print(json.dumps(core.recipe_schema(), indent=2))


INIT = command("Write a commented starter recipe for a model and a data file.", _init)
SCHEMA = command("Print the recipe's JSON Schema, for editors.", _schema)
