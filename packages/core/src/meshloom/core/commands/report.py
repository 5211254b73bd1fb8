"""`meshloom report`."""

from typing import Annotated

import typer

from meshloom.core import api
from meshloom.core.commands.common import app_of
from meshloom.core.utils.console import printable


class Report(api.Command):
    """Write one HTML page on a run, or on several side by side."""

    def build(self) -> typer.Typer:
        return app_of(_report)


def _report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="By default RUN/report.html, or ./report.html."),
    ] = None,
) -> None:
    """Write a page that needs no network, and print its path. A run may still be training."""
    from meshloom.core.workflows.report import report

    print(printable(str(report(*runs, output=output))))
