"""`meshloom calibrate`."""

from pathlib import Path
from typing import Annotated

import typer
import yaml

from meshloom import core
from meshloom.core import api
from meshloom.core.commands.common import command
from meshloom.core.utils.console import log


def _calibrate(
    output: Annotated[Path | None, typer.Option(help="Write the file here, as well.")] = None,
    nproc: Annotated[
        int | None, typer.Option(min=1, help="Ranks on this host. By default, one per device.")
    ] = None,
    accelerator: Annotated[str, typer.Option(help="An accelerator plugin's name.")] = "auto",
    seconds: Annotated[float, typer.Option(min=0, max=60, help="For each measurement.")] = 0.5,
) -> None:
    """Print a cluster file for this machine. Under torchrun, for all the nodes of the job."""
    if output and output.exists() and not (output.is_file() and _is_cluster(output)):
        raise api.UserError(f"{output} exists, and is no cluster file. Choose another --output.")
    if (cluster := core.measure_cluster(nproc, accelerator, seconds)) is None:
        return
    text = yaml.safe_dump(cluster, sort_keys=False)
    print(text, end="")
    if output:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(text, encoding="utf-8")
        except OSError as error:
            raise api.UserError(f"Cannot write {output}: {error.strerror}.") from None
        log.info("Use it with `meshloom plan --cluster %s`, or as train.cluster.", output)


def _is_cluster(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\ndevices_per_node: " in file.read(4096)


CALIBRATE = command("Measure this machine, and write a cluster file for the planner.", _calibrate)
