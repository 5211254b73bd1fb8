"""`meshloom report`."""

from typing import Annotated

import typer

from meshloom import core
from meshloom.core.commands.common import command
from meshloom.core.utils.console import printable


def _report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="By default RUN/report.html, or ./report.html."),
    ] = None,
) -> None:
    """Write a page that needs no network, and print its path. A run may still be training."""
    print(printable(str(core.report(*runs, output=output))))


REPORT = command("Write one HTML page on a run, or on several side by side.", _report)
