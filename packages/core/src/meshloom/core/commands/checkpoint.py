"""`meshloom checkpoint`."""

import json
from typing import Annotated

import typer

from meshloom import core
from meshloom.core import api
from meshloom.core.commands.common import AsJson, DtypeOption, RunArgument, ShardSize, command
from meshloom.core.utils.console import printable


def _inspect(path: RunArgument, as_json: AsJson = False) -> None:
    """Describe a checkpoint, or a run's newest. --json also lists the tensors."""
    facts = core.inspect_checkpoint(path)
    if as_json:
        print(json.dumps(facts))
        return
    for key, value in (facts | {"tensors": len(facts["tensors"])}).items():
        print(printable(f"{key}: {value}"))


def _verify(path: RunArgument) -> None:
    """Check a checkpoint, or every one of a run, against its checksums."""
    faults = core.verify_checkpoints(path)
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
    folder = core.convert_checkpoint(source, output, dtype=dtype, shard_size=shard_size)
    print(printable(str(folder)))


CHECKPOINT = command("Inspect, verify and convert checkpoints.", _inspect, _verify, _convert)
