"""`meshloom plugins`."""

import dataclasses
import json
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from meshloom import core
from meshloom.core import api
from meshloom.core.commands.common import AsJson, command
from meshloom.core.recipe import registry
from meshloom.core.recipe.loading import with_overrides
from meshloom.core.utils.console import log, printable


def _list(as_json: AsJson = False) -> None:
    """List each plugin with its kind and distribution. None is imported."""
    fields = ("kind", "name", "distribution", "version")
    rows = [[getattr(plugin, field) for field in fields] for plugin in core.installed_plugins()]
    if as_json:
        print(json.dumps([dict(zip(fields, row, strict=True)) for row in rows]))
    else:
        _print_table([fields, *rows])


def _new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the model family.")],
    folder: Annotated[
        Path | None, typer.Option("--dir", help="The package's folder. The default is ./NAME.")
    ] = None,
) -> None:
    """Write an installable package with a small model family and its test."""
    written = core.new_plugin(name, folder)
    print(printable(str(written)))
    log.info(
        "Next: pip install -e %s && meshloom plugins check %s", shlex.quote(str(written)), name
    )


def _check(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An installed plugin.")],
    options: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[key=value]...", help="Its recipe keys; for a family, those of its config."
        ),
    ] = None,
    kind: Annotated[str | None, typer.Option(help="For a name that several kinds have.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Run this check alone. May be repeated.")
    ] = None,
    accelerator: Annotated[str, typer.Option(help="Where the checks compute.")] = "cpu",
    compiler: Annotated[str, typer.Option(help="The backend of torch.compile.")] = "aot_eager",
    as_json: AsJson = False,
) -> None:
    """Run the conformance checks on a plugin. Exits with 1 if one fails."""
    checker = registry.CHECKERS.load("conformance")()
    settings = {"only": only or (), "accelerator": accelerator, "compiler": compiler}
    outcomes = []
    for outcome in checker.build(name, kind, with_overrides({}, options or ()), settings):
        outcomes.append(outcome)
        if sys.stderr.isatty():
            log.info("%s: %s", outcome.check, outcome.status)
    if as_json:
        print(json.dumps([dataclasses.asdict(outcome) for outcome in outcomes]))
    else:
        _print_outcomes(outcomes)
    if any(outcome.status == "failed" for outcome in outcomes):
        raise typer.Exit(1)


def _print_outcomes(outcomes: Sequence[api.Outcome]) -> None:
    """A detail's first line goes in the table, and the rest, such as a traceback, below it."""
    rows = [(o.check, o.status, o.detail.partition("\n")[0]) for o in outcomes]
    _print_table([("check", "result", "detail"), *rows])
    for outcome in outcomes:
        if rest := outcome.detail.partition("\n")[2]:
            print(printable(f"\n{outcome.check}:\n{rest}"))
    counts = Counter(outcome.status for outcome in outcomes)
    print("\n" + ", ".join(f"{count} {status}" for status, count in sorted(counts.items())))


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))


PLUGINS = command("List, start and check plugins.", _list, _new, _check)
