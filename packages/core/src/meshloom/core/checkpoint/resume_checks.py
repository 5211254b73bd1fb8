"""Decide whether a recipe may go on in a run folder. Nothing is written here."""

from collections.abc import Callable, Iterable
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint.manifest import RunState, TrainProgress
from meshloom.core.checkpoint.mirror import MIRROR, Mirror
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.recipe.changes import check_changes, is_allowed
from meshloom.core.recipe.schema import Recipe
from meshloom.core.recipe.secrets import without_secrets
from meshloom.core.utils.console import log


def check_place(recipe: Recipe, folder: RunFolder, stored: RunState | None) -> None:
    """Refuse to start over a run whose checkpoints are elsewhere, or gone."""
    facts, url = folder.facts(), recipe.checkpoint.url
    is_elsewhere = facts.get("checkpoints") != url
    step = stored.progress.step if stored else 0
    saved = _reached(facts)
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


def check_copy(recipe: Recipe, folder: RunFolder, stored: RunState | None) -> None:
    """Refuse to mix the folder's run with another at `checkpoint.url`, or to start that over."""
    if not (mirror := Mirror.of(folder, recipe.checkpoint.url)):
        return
    ours, theirs = folder.facts(), mirror.facts()
    if stored is None and (reached := _reached(theirs)):
        raise api.UserError(
            f"The run at {mirror.url} had reached step {reached}, and its checkpoints are gone. "
            f"Restore them. To start again, choose another checkpoint.url, or remove its "
            f"{MIRROR}/, which has that run's metrics and export."
        )
    if stored is None or ours.get("checkpoints") == mirror.url or not _reached(ours):
        return
    if theirs:
        is_same_run = theirs.get("id") == ours.get("id")
    else:  # only checkpoints were copied there
        saved_by = stored.recipe["output"]
        is_same_run = ours.get("output", saved_by) == saved_by or is_allowed(recipe, "output")
    if not is_same_run:
        raise api.UserError(
            f"{folder.path} holds another run than the one at {mirror.url}. Choose another output."
        )


def _reached(facts: dict[str, Any]) -> int:
    return int(facts.get("saved_step") or facts.get("exported_step") or 0)


def progress_of(recipe: Recipe, data: api.PreparedData, stored: RunState | None) -> TrainProgress:
    """Return the step, the epoch and the position from which the run continues."""
    progress = stored.progress.model_copy() if stored else TrainProgress()
    has_new_data = stored and stored.data_fingerprint != data.train.fingerprint
    if has_new_data and is_allowed(recipe, "data.train"):
        log.warning("The training data has changed: reading it from its start.")
        progress.position = 0
    if data.eval is not None and progress.best_on != data.eval.fingerprint:
        earlier = [step for step in progress.protected_steps if step]
        progress.earlier_best_steps, progress.chosen_step = sorted(earlier), None
        progress.best_eval_loss, progress.best_on = None, data.eval.fingerprint
    if progress.chosen_step and not _has_callbacks_of(recipe, stored):
        progress.earlier_best_steps = [*progress.earlier_best_steps, progress.chosen_step]
        progress.chosen_step = None
    return progress


def _has_callbacks_of(recipe: Recipe, stored: RunState | None) -> bool:
    """Whether the recipe still has every callback that kept a state, and so may have chosen."""
    states = stored.callbacks if stored else {}
    return all(name in recipe.callbacks for name, state in states.items() if state)


def check_source(recipe: Recipe, stored: RunState, identity: Callable[[], str]) -> None:
    """Refuse a `model.source` that has taken the place of a moved one, and is another model."""
    before, now = stored.recipe["model"]["source"], recipe.model.source
    if before == now or stored.source_identity is None or is_allowed(recipe, "model.source"):
        return
    if identity() != stored.source_identity:
        raise api.UserError(
            f"The run in {recipe.output} started from {before}, and the weights of {now} are not "
            "those. Choose another output to train this model, or continue from the checkpoint's "
            "weights with 'checkpoint.allow_changes=[model.source]'."
        )


def check_resume(
    recipe: Recipe,
    config: api.Config,
    data: api.PreparedData,
    stored: RunState,
    last_step: int,
    also_free: Iterable[str] = (),
) -> None:
    """Refuse changes of the recipe, the model and the data that the user has not allowed."""
    for change in check_changes(recipe, stored.recipe, also_free):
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
    old, new = without_secrets(stored.recipe["data"]), recipe.as_stored()["data"]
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
            "The learning rate is at its floor after step %s, as lr_schedule.decay_steps says. To "
            "stretch the schedule, add lr_schedule.decay_steps=%d "
            "'checkpoint.allow_changes=[lr_schedule]'.",
            schedule.decay_steps,
            last_step,
        )
