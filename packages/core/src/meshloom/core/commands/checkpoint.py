"""`meshloom checkpoint`."""

import json
from typing import Annotated

import typer

from meshloom.core import api
from meshloom.core.commands.common import AsJson, DtypeOption, RunArgument, ShardSize, app_of
from meshloom.core.utils.console import printable


class Checkpoints(api.Command):
    """Inspect, verify and convert checkpoints."""

    def build(self) -> typer.Typer:
        return app_of(_inspect, _verify, _convert, help=self.__doc__)


def _inspect(path: RunArgument, as_json: AsJson = False) -> None:
    """Describe a checkpoint, or a run's newest. --json also lists the tensors."""
    from meshloom.core.workflows.checkpoints import inspect_checkpoint

    facts = inspect_checkpoint(path)
    if as_json:
        print(json.dumps(facts))
        return
    for key, value in (facts | {"tensors": len(facts["tensors"])}).items():
        print(printable(f"{key}: {value}"))


def _verify(path: RunArgument) -> None:
    """Check a checkpoint, or every one of a run, against its checksums."""
    from meshloom.core.workflows.checkpoints import verify_checkpoints

    faults = verify_checkpoints(path)
    for location in (location for location, fault in faults.items() if fault is None):
        print(printable(f"{location}: ok"))
    if damaged := [fault for fault in faults.values() if fault]:
        raise api.UserError(" ".join(damaged))


def _convert(
    source: Annotated[str, typer.Argument(help="Anything that model.source takes.")],
    output: Annotated[str, typer.Argument(help="A new folder.")],
    dtype: DtypeOption = "auto",
    shard_size: ShardSize = api.DEFAULT_SHARD_SIZE,
) -> None:
    """Write a model as a Hugging Face folder with safetensors. An adapter is merged."""
    from meshloom.core.workflows.checkpoints import convert_checkpoint

    print(printable(str(convert_checkpoint(source, output, dtype=dtype, shard_size=shard_size))))
