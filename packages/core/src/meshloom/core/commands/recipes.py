"""`meshloom init`, `meshloom import` and `meshloom schema`."""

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

NewRecipe = Annotated[
    Path, typer.Option("--output", "-o", help="A new file. None is ever overwritten.")
]


def _init(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL DATA [key=value]...",
            help="A Hub id or a folder, a data file, then keys to set.",
        ),
    ] = None,
    output: NewRecipe = Path("recipe.yaml"),
) -> None:
    """Write a commented recipe, and print its path. It has LoRA, unless you add lora=null."""
    words = arguments or []
    count = next((at for at, word in enumerate(words[:2]) if _sets_a_key(word)), 2)
    names, overrides = words[:count], words[count:]
    if len(names) == 1 or not words:
        raise api.UserError("Name a model and a data file: meshloom init MODEL DATA.")
    model, data = names or (None, None)
    _show(core.init_recipe(model, data, overrides, output))


def _import(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE... [key=value]...",
            help="A config, with any DeepSpeed JSON or dataset_info.json, then recipe keys to set.",
        ),
    ],
    output: NewRecipe = Path("recipe.yaml"),
    nproc: Annotated[
        int | None, typer.Option(min=1, help="The devices that the run had, for its batch size.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Import without this key. Repeatable.")
    ] = None,
) -> None:
    """Write a recipe from a config of Axolotl, LLaMA-Factory, TRL or DeepSpeed. Print its path."""
    overrides = [word for word in arguments if _sets_a_key(word)]
    files = [word for word in arguments if word not in overrides]
    path = core.import_recipe(files, overrides, output, nproc=nproc, ignore=ignore or ()).path
    _show(path)


def _show(path: Path) -> None:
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
IMPORT = command(
    "Turn a config of Axolotl, LLaMA-Factory, TRL or DeepSpeed into a recipe.", _import
)
SCHEMA = command("Print the recipe's JSON Schema, for editors.", _schema)
