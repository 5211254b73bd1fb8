"""`meshloom doctor`."""

from typing import Annotated

import typer

from meshloom import core
from meshloom.core.commands.common import command
from meshloom.core.utils.console import printable


def _doctor(
    nproc: Annotated[
        int | None,
        typer.Option(min=1, help="Ranks to test. By default all devices, or 2 on a CPU."),
    ] = None,
) -> None:
    """Check this installation. Under torchrun, it tests communication between its ranks."""
    findings = core.diagnose(nproc)
    for finding in findings:
        print(printable(f"{'ok' if finding.ok else 'FAIL':<5}{finding.subject}: {finding.detail}"))
    if not all(finding.ok for finding in findings):
        raise typer.Exit(1)


DOCTOR = command("Check versions, plugins, devices and communication.", _doctor)
