"""`meshloom train` and `meshloom summary`."""

import dataclasses
import json
from typing import Annotated

import typer

from meshloom import core
from meshloom.core import api
from meshloom.core.commands.common import AsJson, Nproc, RecipeArguments, command
from meshloom.core.utils.console import printable


def _train(
    arguments: RecipeArguments = None,
    nproc: Nproc = 1,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Report a rank's peak memory, using fake tensors.")
    ] = False,
    world_size: Annotated[int | None, typer.Option(min=1, help="The dry run's ranks.")] = None,
    rank: Annotated[int, typer.Option(min=0, help="The rank that the dry run plays.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Train a model, and print its run folder. The same command again resumes."""
    recipe = core.load_recipe(arguments or [], needs_data=not dry_run)
    if dry_run:
        report = core.dry_run(recipe, world_size or nproc, rank)
        print(json.dumps(dataclasses.asdict(report)) if as_json else report.describe())
        return
    if world_size or rank or as_json:
        raise api.UserError(
            "--world-size, --rank and --json go with --dry-run. To train, use --nproc."
        )

    result = core.train(recipe, nproc)
    if result.signal:
        raise typer.Exit(128 + result.signal)
    if result.folder and result.rank == 0:
        print(printable(str(result.folder)))


def _summary(
    arguments: RecipeArguments = None,
    nproc: Annotated[int, typer.Option(min=1, help="Ranks, on any number of hosts.")] = 1,
    depth: Annotated[int, typer.Option(min=1, help="How deep to list modules.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Count a model's parameters. Only its config is read, and no rank is started."""
    recipe = core.load_recipe(arguments or [], needs_data=False)

    found = core.summary(recipe, nproc, depth)
    text = f"{found.capabilities_text()}\n\n{found.table()}"
    print(json.dumps(dataclasses.asdict(found)) if as_json else text)


TRAIN = command("Train a model. The same command again resumes.", _train)
SUMMARY = command(
    "Count a model's parameters and their memory, in all and on each device.", _summary
)
