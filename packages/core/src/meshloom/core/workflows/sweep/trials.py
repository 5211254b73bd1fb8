"""All that can be checked of a sweep's runs before one trains. This also tokenizes the data."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from meshloom.core import api
from meshloom.core.checkpoint.manifest import DamagedCheckpointError, TrainProgress
from meshloom.core.checkpoint.reader import Checkpoint, checkpoint_name, stored_steps
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.recipe.changes import check_changes, is_allowed
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import batch_size, pins, planning
from meshloom.core.setup.auto import Hardware, find_hardware, resolve
from meshloom.core.setup.run_setup import RunSetup, check_data, set_up_run
from meshloom.core.training import schedule
from meshloom.core.utils.console import errors_only
from meshloom.core.workflows import launch
from meshloom.core.workflows.sweep import ranking
from meshloom.core.workflows.sweep.folder import Record
from meshloom.core.workflows.sweep.grid import Combination, for_each


@dataclass(frozen=True)
class Trial:
    """A combination whose model, layout and data have been checked."""

    name: str
    recipe: Recipe
    record: Record
    hardware: Hardware
    micro_batch_tokens: int
    peak_bytes: float | None
    """The tensors on its fullest device, if the planner can tell."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.recipe.output))


def check_rows(grid: Sequence[Combination]) -> None:
    """Refuse runs whose evaluations would be of different rows."""
    if keys := ranking.changing_the_rows([one.recipe.as_dict() for one in grid]):
        is_indirect = not any(key.startswith(("data.eval", "data.split_seed")) for key in keys)
        remedy = "Give data.eval a file of its own" if is_indirect else "Give it one value"
        raise api.UserError(
            f"{api.listing(keys)} cannot vary: runs would be ranked on different rows. {remedy}."
        )


def prepare(grid: Sequence[Combination], nproc: int) -> list[Trial]:
    """Set each run up without weights. Runs with the same data settings read the data once."""
    prepared: dict[str, api.PreparedData | api.UserError] = {}

    def data_of(setup: RunSetup) -> api.PreparedData:
        recipe, images = setup.recipe, setup.image_tokens
        key = repr((recipe.as_dict()["data"], recipe.data_context(), images and images.fingerprint))
        if key not in prepared:
            try:
                with errors_only(unless=not prepared):
                    prepared[key] = launch.prepare_data(setup, RankInfo())
            except api.UserError as error:
                prepared[key] = error
        if isinstance(data := prepared[key], api.UserError):
            raise data
        check_data(setup, data)
        return data

    def trial(one: Combination) -> Trial:
        with errors_only():
            hardware = find_hardware(one.recipe, nproc)
            setup = set_up_run(pins.as_resumed(one.recipe), nproc)
        return _trial(one, setup, data_of(setup), hardware)

    return for_each(grid, trial, lambda one: one.values)


def _trial(one: Combination, setup: RunSetup, data: api.PreparedData, hardware: Hardware) -> Trial:
    with errors_only():
        sized = batch_size.for_data(setup.recipe, data.train)
        steps = schedule.last_step(sized.train, len(data.train), TrainProgress())
        setup = resolve(replace(setup, recipe=sized), hardware, steps, data.longest)
        predicted = planning.forecast(setup, data, hardware)
    fingerprints = [data.train.fingerprint, None if data.eval is None else data.eval.fingerprint]
    # Without its places, so that the sweep's folder can move.
    stored = one.recipe.with_values({"output": "auto", "checkpoint.url": None}).as_stored()
    return Trial(
        one.name,
        one.recipe,
        Record(values=dict(one.values), recipe=stored, data=fingerprints),
        hardware,
        int(setup.recipe.train.micro_batch_tokens),
        predicted["peak_memory_mb"] * 2**20 if predicted else None,
    )


def carry_over(trial: Trial, earlier: Record | None) -> None:
    """Take what an earlier command measured of this run, or refuse a change that would spoil it."""
    if earlier is None or not trial.folder.facts().get("saved_step"):
        if _rows_at_the_url(trial) not in (None, trial.record.data[1]):
            raise _other_data(trial.recipe.checkpoint.url)
        return
    check_changes(trial.recipe, earlier.recipe)
    (train, held_out), (old_train, old_held_out) = trial.record.data, earlier.data
    if held_out != old_held_out or not (
        train == old_train or is_allowed(trial.recipe, "data.train")
    ):
        raise _other_data(trial.folder.path)
    if (trial.record.recipe, train) == (earlier.recipe, old_train):
        trial.record.outcomes = earlier.outcomes


def _rows_at_the_url(trial: Trial) -> str | None:
    """The fingerprint of the rows on which the run at `checkpoint.url` was evaluated."""
    if url := trial.recipe.checkpoint.url:
        storage = trial.folder.checkpoints(url)
        for step in stored_steps(storage):
            with suppress(DamagedCheckpointError):
                return Checkpoint.open(storage, checkpoint_name(step)).state.progress.best_on
    return None


def _other_data(place: object) -> api.UserError:
    return api.UserError(
        f"The data is not that of the run in {place}, so its results would not compare. Restore "
        "the data, or choose another place for the sweep."
    )


def why_losses_differ(trials: Sequence[Trial]) -> str | None:
    """Why `eval_loss` does not mean the same in all of these runs, if it does not."""
    recipes = [trial.record.recipe for trial in trials]
    has_reference = any(trial.recipe.objective.needs_reference for trial in trials)
    if keys := ranking.differing(recipes, ["objective", *["model.source"] * has_reference]):
        return f"{api.listing(keys)} changes what the loss measures"
    if len({trial.record.data[1] for trial in trials}) > 1:
        keys = ranking.differing(
            recipes, ("data", "model.source", "model.tokenizer", "model.new_tokens")
        )
        return f"{api.listing(keys) or 'the grid'} changes the tokens that the loss is taken over"
    return None


def of_each_kind(trials: Sequence[Trial]) -> list[Trial]:
    """One run for each set of metrics that the evaluations may have."""
    kinds: dict[str, Trial] = {}
    for trial in trials:
        kind = [trial.record.recipe["objective"]["type"], sorted(trial.recipe.callbacks)]
        kinds.setdefault(json.dumps(kind), trial)
    return list(kinds.values())
