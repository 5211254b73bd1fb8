"""Decide whether a recipe may go on in a run folder. Nothing is written here."""

from meshloom.core import api
from meshloom.core.checkpoint.manifest import RunState, TrainProgress
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.recipe.changes import check_changes, is_allowed
from meshloom.core.recipe.schema import Recipe
from meshloom.core.utils.console import log


def check_place(recipe: Recipe, folder: RunFolder, stored: RunState | None) -> None:
    """Refuse to start over a run whose checkpoints are elsewhere, or to take over another's."""
    facts, url = folder.facts(), recipe.checkpoint.url
    is_elsewhere = facts.get("checkpoints") != url
    step = stored.progress.step if stored else 0
    saved = facts.get("saved_step") or facts.get("exported_step") or 0
    if is_elsewhere and (saved > step or (stored is None and folder.read_metrics())):
        found = (
            f"checkpoint.url={url} has only step {step}"
            if stored
            else f"there is no checkpoint at checkpoint.url={url}"
        )
        raise api.UserError(
            f"The run {folder.path} was started with checkpoint.url={facts.get('checkpoints')}, "
            f"and {found}. Set it as it was, or choose another output."
        )
    if stored is None and saved:
        raise api.UserError(
            f"The run {folder.path} had reached step {saved}, and its checkpoints are gone from "
            f"{url or folder.path / 'checkpoints'}. Restore them. To start again, remove the run "
            "folder or choose another output."
        )
    owner = stored.recipe["output"] if stored else recipe.output
    if url and is_elsewhere and owner != recipe.output and not is_allowed(recipe, "output"):
        raise api.UserError(
            f"{url} holds the checkpoints of the run {owner}. Choose another checkpoint.url, or "
            "take that run over with 'checkpoint.allow_changes=[output]'."
        )


def progress_of(recipe: Recipe, data: api.PreparedData, stored: RunState | None) -> TrainProgress:
    """Return the step, the epoch and the position from which the run continues."""
    progress = stored.progress.model_copy() if stored else TrainProgress()
    has_new_data = stored and stored.data_fingerprint != data.train.fingerprint
    if has_new_data and is_allowed(recipe, "data.train"):
        log.warning("The training data has changed: reading it from its start.")
        progress.position = 0
    if data.eval is not None and progress.best_on != data.eval.fingerprint:
        progress.best_eval_loss, progress.best_on = None, data.eval.fingerprint
    return progress


def check_resume(
    recipe: Recipe, config: api.Config, data: api.PreparedData, stored: RunState, last_step: int
) -> None:
    """Refuse changes of the recipe, the model and the data that the user has not allowed."""
    for change in check_changes(recipe, stored.recipe):
        log.warning("Continuing with a change: %s", change)
    _check_config(recipe, config, stored)
    _check_data(recipe, data, stored)
    _announce(recipe, stored.progress.step, last_step)


def _check_config(recipe: Recipe, new: api.Config, stored: RunState) -> None:
    # Only keys that both have: a newer transformers adds its own.
    old = stored.config
    keys = [key for key in old if key in new and not key.endswith("_version")]
    changes = [f"{key}: {old[key]} -> {new[key]}" for key in keys if old[key] != new[key]]
    if changes and not is_allowed(recipe, "model.config"):
        raise api.UserError(
            f"The model's config is not that of the run in {recipe.output} "
            f"({api.listing(changes)}). Restore it, choose another output, or go on with "
            "'checkpoint.allow_changes=[model.config]'."
        )


def _check_data(recipe: Recipe, data: api.PreparedData, stored: RunState) -> None:
    if stored.data_fingerprint == data.train.fingerprint or is_allowed(recipe, "data.train"):
        return
    old, new = stored.recipe["data"], recipe.as_dict()["data"]
    keys = [f"data.{k}: {old.get(k)} -> {v}" for k, v in new.items() if old.get(k) != v]
    raise api.UserError(
        f"The training data is not that of the run in {recipe.output} "
        f"({api.listing(keys) or 'its content or its tokenizer has changed'}). Restore it, "
        "choose another output, or go on with the new data from its start with "
        "'checkpoint.allow_changes=[data.train]'."
    )


def _announce(recipe: Recipe, step: int, last_step: int) -> None:
    if step > last_step:
        raise api.UserError(
            f"The run in {recipe.output} is at step {step}, past train.steps={last_step}. "
            "Raise train.steps, or choose another output."
        )
    if step == last_step:
        log.info("The run is finished, at step %d. Raise train.steps to go on.", step)
        return
    log.info("Resuming from step %d.", step)
    schedule = recipe.lr_schedule
    if last_step > int(schedule.decay_steps) and schedule.type != "constant":
        log.warning(
            "The run keeps its schedule: the learning rate is at its floor after step %s. If the "
            "shorter run was a trial, choose another output. To stretch the schedule, add "
            "lr_schedule.decay_steps=%d 'checkpoint.allow_changes=[lr_schedule]'.",
            schedule.decay_steps,
            last_step,
        )
