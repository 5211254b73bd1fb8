"""`meshloom train` as a function."""

import contextlib
import dataclasses
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from signal import Signals

from meshloom.core import api
from meshloom.core.checkpoint import restarts
from meshloom.core.checkpoint.lease import Lease
from meshloom.core.checkpoint.mirror import Mirror
from meshloom.core.checkpoint.ownership import is_shared
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.storage import LocalStorage
from meshloom.core.distributed.context import DistContext, init_distributed
from meshloom.core.distributed.faults import RankLostError
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.recipe.changes import default_output
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import pins, planning
from meshloom.core.setup.auto import find_hardware
from meshloom.core.setup.run_setup import RunSetup, set_up_run
from meshloom.core.training.build import build_trainer
from meshloom.core.training.trainer import Trainer
from meshloom.core.utils.console import errors_only, log, messages_by_default
from meshloom.core.workflows import launch
from meshloom.core.workflows.export import export_run

_LOSSES_AT_ONE_STEP, _LOSSES_WITHOUT_A_SAVE = 3, 10


@dataclass(frozen=True)
class TrainResult:
    """Where a run is, and how far it has come."""

    folder: Path | None
    """The run folder. None after `train.fast_dev_run`, which stores nothing."""
    step: int
    signal: int
    """The signal that stopped the run before its end, or 0."""
    rank: int = 0
    """This process's rank. Under torchrun every rank returns, after the export."""


def train(recipe: Recipe, nproc: int = 1) -> TrainResult:
    """Train, or resume the run in `recipe.output`, and export the result.

    `nproc` starts that many ranks on this host, and starts them again if one is killed or hangs.
    Under torchrun, leave it at 1.
    """
    heard: list[int] = []
    losses: list[tuple[int, int]] = []
    with messages_by_default():
        while True:
            resumed = pins.as_resumed(recipe)
            try:
                result = launch.on_ranks(nproc, resumed, _train, on_signal=heard.append)
                break
            except RankLostError as error:
                if nproc == 1 or heard or recipe.train.fast_dev_run:
                    raise
                _before_restart(resumed, nproc, error, losses)
    return dataclasses.replace(result, signal=heard[0]) if heard and result.signal else result


def _before_restart(
    recipe: Recipe, nproc: int, error: RankLostError, losses: list[tuple[int, int]]
) -> None:
    """Add to `losses` the steps saved and made when a rank was lost. Give up if they recur."""
    with errors_only():
        folder = RunFolder(_output(set_up_run(recipe, nproc).recipe))
    saved = folder.facts().get("saved_step", 0)
    made = max((line["step"] for line in folder.read_metrics()), default=0)
    losses.append((saved, made))
    if losses.count((saved, made)) == _LOSSES_AT_ONE_STEP:
        reason = f"{_LOSSES_AT_ONE_STEP} times after step {made}"
    elif [step for step, _ in losses].count(saved) == _LOSSES_WITHOUT_A_SAVE:
        reason = f"{_LOSSES_WITHOUT_A_SAVE} times without a new checkpoint"
    else:
        restarts.note_stop(folder, str(error))
        log.warning("%s Starting the ranks again.", error)
        return
    raise api.RunError(f"{error} A rank was lost {reason}, so the job is not restarted.") from None


def _train(rank_info: RankInfo, recipe: Recipe, share: float = 1.0) -> TrainResult:
    """One rank's part of `train`. Collective.

    After `share` of its steps the run is evaluated and saved, and pauses without an export. Its
    schedule stays that of the whole run.
    """
    with errors_only(unless=rank_info.rank == 0), contextlib.ExitStack() as stack:
        hardware = find_hardware(recipe, rank_info.local_world_size)
        # Several ranks connect first, so that they notice a host that is lost while they plan.
        alone = _set_up(recipe, rank_info) if rank_info.world_size == 1 else None
        timeout, fsdp = recipe.sizes.timeout, bool(alone and alone.layout.uses_fsdp)
        job = init_distributed(rank_info, hardware.accelerator, timeout, needs_group=fsdp)
        with job as ranks, launch.explaining_memory():
            setup = _with_output(alone or _agreed_setup(recipe, ranks), stack)
            folder, url = RunFolder(Path(setup.recipe.output)), setup.recipe.checkpoint.url
            data = launch.agreed_data(setup, ranks)
            with ranks.no_timeout():
                lock = folder.claimed(is_elastic=rank_info.is_elastic)
                ranks.on_main(lambda: stack.enter_context(lock))
            lease = Lease(folder, url) if url and ranks.is_main else None
            stack.enter_context(contextlib.closing(lease) if lease else contextlib.nullcontext())
            setup = _pin_inputs(recipe, setup, folder, ranks)
            trainer = build_trainer(setup, data, hardware, ranks, folder, lease)
            _announce(trainer)
            last_step = trainer.last_step
            trainer.pause_step = pause = max(math.ceil(share * last_step), trainer.progress.step)
            signal, step = trainer.fit(), trainer.progress.step
            chosen_step = trainer.progress.chosen_step
            del trainer
            if recipe.train.fast_dev_run:
                return TrainResult(None, step, signal, rank_info.rank)
            # The others wait: they would have to export, if the main rank's host were lost now.
            with ranks.untimed_section():
                if ranks.is_main:
                    exports = not (signal or step == pause < last_step)
                    _conclude(folder, lease, step, chosen_step, signal, exports=exports)
        return TrainResult(folder.path, step, signal, rank_info.rank)


def _conclude(
    folder: RunFolder,
    lease: Lease | None,
    step: int,
    chosen_step: int | None,
    signal: int,
    *,
    exports: bool,
) -> None:
    mirror = Mirror.of(folder, folder.facts()["checkpoints"])
    if exports:
        planning.compare(folder)
        export_run(folder, step, chosen_step)
    if lease:
        lease.check()
    if mirror and exports:
        mirror.update_export()
    if signal:
        log.warning("Stopped and saved at step %d. The same command resumes.", step)
        restarts.note_stop(folder, f"Stopped by {Signals(signal).name}.")
    else:
        restarts.note_finish(folder)
    if mirror:
        mirror.update()


def _set_up(recipe: Recipe, rank_info: RankInfo) -> RunSetup:
    return set_up_run(recipe, rank_info.world_size, world_sizes=rank_info.world_sizes)


def _agreed_setup(recipe: Recipe, ranks: DistContext) -> RunSetup:
    """Every rank takes the main rank's plan: only its host may have the run's earlier one."""
    with ranks.no_timeout():
        setup = _set_up(recipe, ranks.rank_info)
        own = {"train": setup.recipe.train, "parallel": setup.recipe.parallel}
        values, layout = ranks.on_main(lambda: (own, setup.layout))
    return dataclasses.replace(setup, recipe=setup.recipe.with_values(values), layout=layout)


def _announce(trainer: Trainer) -> None:
    """Say what the recipe's `auto` values have become."""
    recipe, data = trainer.recipe, trainer.data
    if trainer.progress.step >= trainer.last_step:
        return
    held_out = "" if data.eval is None else f", evaluating on {len(data.eval):,}"
    log.info(
        "%s",
        f"Training on {len(data.train):,} examples{held_out}: {trainer.last_step:,} steps of "
        f"{recipe.train.batch_size:,}, in {recipe.train.precision}. The learning rate is "
        f"{float(recipe.optimizer.lr):g} ({recipe.optimizer.type}, {recipe.lr_schedule.type}, "
        f"{recipe.lr_schedule.warmup_steps} warm-up steps).",
    )


def _pin_inputs(recipe: Recipe, setup: RunSetup, folder: RunFolder, ranks: DistContext) -> RunSetup:
    """Pin what a new run takes from other runs, if all hosts will see the copies. Collective."""
    run = setup.recipe
    if run.train.fast_dev_run or not ranks.on_main(lambda: pins.needs_pins(run, folder)):
        return setup
    if not is_shared(LocalStorage(folder.path), ranks):
        return setup
    with ranks.no_timeout():
        ranks.on_main(lambda: pins.pin(recipe, folder))
    placed = recipe.with_values({"output": run.output, "checkpoint": run.checkpoint})
    with errors_only():  # the first set-up has said it all
        return _agreed_setup(pins.with_pins(placed, folder), ranks)


def _output(recipe: Recipe) -> Path:
    output = default_output(recipe) if recipe.output == "auto" else recipe.output
    return Path(output).expanduser().absolute()


def _with_output(setup: RunSetup, stack: contextlib.ExitStack) -> RunSetup:
    recipe = setup.recipe
    output, url = str(_output(recipe)), recipe.checkpoint.url
    if url and "://" not in url:
        url = str(Path(url).expanduser().absolute())
    if recipe.train.fast_dev_run:
        output, url = stack.enter_context(tempfile.TemporaryDirectory(prefix="meshloom-")), None
    values = {"output": output, "checkpoint.url": url}
    return dataclasses.replace(setup, recipe=recipe.with_values(values))
