"""`meshloom train` as a function."""

import contextlib
import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path

from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.distributed.context import join
from meshloom.core.distributed.rank_info import Seat
from meshloom.core.recipe.changes import default_output
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import planning
from meshloom.core.setup.run_setup import Design, design
from meshloom.core.training.build import open_session
from meshloom.core.training.loop import run_loop
from meshloom.core.utils.console import log, messages_by_default
from meshloom.core.workflows import launch as ranks
from meshloom.core.workflows.export import export_run


@dataclass(frozen=True)
class TrainResult:
    folder: Path | None
    """The run folder. None after `train.fast_dev_run`, which stores nothing."""
    step: int
    signal: int
    """The signal that stopped the run before its end, or 0."""
    rank: int = 0
    """Under torchrun every rank returns, and the first does so after the export."""


def train(recipe: Recipe, nproc: int = 1) -> TrainResult:
    """Train, or resume the run in `recipe.output`, and export the result.

    `nproc` starts that many ranks on this host. Under torchrun, leave it at 1.
    """
    heard: list[int] = []
    with messages_by_default():
        result = ranks.on_ranks(nproc, recipe, _train, on_signal=heard.append)
    return dataclasses.replace(result, signal=heard[0]) if heard and result.signal else result


def _train(seat: Seat, recipe: Recipe) -> TrainResult:
    with ranks.only_the_first_speaks(seat), contextlib.ExitStack() as stack:
        hardware = ranks.find_hardware(recipe, seat.local_ranks)
        plan = design(recipe, seat.world_size)
        plan = _with_output(plan, stack)
        folder = RunFolder(Path(plan.recipe.output))
        timeout, needs_group = plan.recipe.sizes.timeout, plan.layout.uses_fsdp
        with join(seat, hardware.accelerator, timeout, needs_group=needs_group) as job:
            data = ranks.agreed_data(plan, job)
            job.on_first(lambda: stack.enter_context(folder.claimed()))
            session = open_session(plan, data, hardware, job, folder)
            signal, step = run_loop(session), session.progress.step
        del session
        if recipe.train.fast_dev_run:
            return TrainResult(None, step, signal, seat.rank)
        if signal:
            log.warning("Stopped and saved at step %d. The same command resumes.", step)
        elif seat.rank == 0:
            planning.compare(folder)
            export_run(folder, step)
        return TrainResult(folder.path, step, signal, seat.rank)


def _with_output(plan: Design, stack: contextlib.ExitStack) -> Design:
    recipe = plan.recipe
    output = default_output(recipe) if recipe.output == "auto" else recipe.output
    url = recipe.checkpoint.url
    if url and "://" not in url:
        url = str(Path(url).expanduser().absolute())
    if recipe.train.fast_dev_run:
        output, url = stack.enter_context(tempfile.TemporaryDirectory(prefix="meshloom-")), None
    values = {"output": str(Path(output).expanduser().absolute()), "checkpoint.url": url}
    return dataclasses.replace(plan, recipe=recipe.with_values(values))
