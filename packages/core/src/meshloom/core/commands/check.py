"""`meshloom check`."""

import dataclasses
import json
from typing import Annotated

import typer

from meshloom import core
from meshloom.core.commands.common import AsJson, Nproc, RecipeArguments, command


def _check(
    arguments: RecipeArguments = None,
    nproc: Nproc = 1,
    layers: Annotated[
        int | None,
        typer.Option(
            min=1, help="Run only the first layers. By default, a large model runs a few."
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="Cut longer documents to this length.")] = 512,
    as_json: AsJson = False,
) -> None:
    """Prove a recipe on its own model, data and devices. Exits with 1 if a check fails."""
    report = core.check(core.load_recipe(arguments or []), nproc, layers=layers, tokens=tokens)
    if report.checks or report.skipped:  # under torchrun, only on the main rank
        content = {"passed": report.passed, **dataclasses.asdict(report)}
        print(json.dumps(content) if as_json else report.table())
    if not report.passed:
        raise typer.Exit(1)


CHECK = command("Prove a recipe on its own model, data and devices.", _check)
