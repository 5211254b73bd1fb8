"""`meshloom eval` as a function."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint.corrected_labels import LABELS_VERSION
from meshloom.core.checkpoint.manifest import RunState
from meshloom.core.checkpoint.reader import Checkpoint
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.distributed.context import DistContext, init_distributed
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.recipe import registry
from meshloom.core.recipe.loading import words
from meshloom.core.recipe.schema import Recipe
from meshloom.core.rollouts.judge import TrainerState
from meshloom.core.setup import model_loading, settling
from meshloom.core.setup.auto import Hardware, find_hardware, resolve
from meshloom.core.setup.run_setup import RunSetup, set_up_run
from meshloom.core.setup.trained_model import TrainedModel, find_checkpoint
from meshloom.core.training import reference_cache
from meshloom.core.training.callbacks import CallbackList
from meshloom.core.training.evaluation import objective_metrics
from meshloom.core.training.live_model import SharedModel
from meshloom.core.training.on_policy import OnPolicy, build_judge
from meshloom.core.training.reference_setup import build_reference
from meshloom.core.training.train_module import TrainModule
from meshloom.core.utils.console import errors_only, log, messages_by_default
from meshloom.core.workflows import launch


def evaluate(run: str | Path, overrides: Sequence[str] = (), nproc: int = 1) -> dict[str, Any]:
    """Evaluate a run's newest checkpoint, or the checkpoint `run`. Nothing is written.

    The result has the `step`, the `eval_loss`, and the metrics of the objective and the callbacks.
    `overrides` change the run's recipe, as in `data.eval=test.jsonl`. A measure that needs a
    function of the user's is left out, unless `overrides` name that function.
    """
    trained = TrainedModel.open(str(run))
    where, config = (trained.checkpoint.location, trained.home), trained.checkpoint.state.config
    with messages_by_default():
        recipe, has_loss = _trusted(trained.recipe(overrides, _measuring(trained)), overrides)
        return launch.on_ranks(nproc, recipe, _evaluate, *where, has_loss, config=config)


def _measuring(trained: TrainedModel) -> dict[str, Any]:
    """The run's callbacks that are installed here, and that may measure."""
    stored, installed = trained.checkpoint.state.recipe["callbacks"], registry.CALLBACKS.names()
    if lacking := [name for name in stored if name not in installed]:
        log.warning("Leaving out the callbacks %s, which are not installed.", api.listing(lacking))
    kept = (name for name in stored if name in installed and registry.CALLBACKS.load(name).measures)
    return {name: stored[name] for name in kept}


def _trusted(recipe: Recipe, overrides: Sequence[str]) -> tuple[Recipe, bool]:
    """Drop what would import code that only the run folder names. Say if the loss is left."""
    given = " ".join(words(overrides))

    def is_trusted(key: str, imports: Sequence[str]) -> bool:
        if unnamed := [one for one in imports if not _names(given, one)]:
            log.warning(
                "Leaving out what needs %s: opening a run imports no code. To run it, give %s "
                "on the command line.",
                *(api.listing(unnamed), key),
            )
        return not unnamed

    plan = recipe.objective.rollouts
    if plan and not is_trusted("objective.tools=[...]", plan.tools):
        raise api.UserError("The run's replies need its tools. Give objective.tools=[...].")
    has_loss = not plan or is_trusted("objective.rewards=[...]", plan.imports)
    callbacks = {
        name: callback
        for name, callback in recipe.callbacks.items()
        if is_trusted(f"callbacks.{name}.rewards=[...]", callback.imports)
    }
    if not (has_loss or callbacks):
        raise api.UserError("Nothing is left to measure. Give objective.rewards=[...].")
    return recipe.with_values({"callbacks": callbacks}), has_loss


def _names(text: str, reference: str) -> bool:
    return bool(re.search(rf"(?<![\w./-]){re.escape(reference)}(?![\w.])", text))


def _evaluate(
    rank_info: RankInfo, recipe: Recipe, location: str, home: RunFolder | None, has_loss: bool
) -> dict[str, Any]:
    checkpoint = find_checkpoint(location, verify=False)
    with errors_only(unless=rank_info.rank == 0):
        hardware = find_hardware(recipe, rank_info.local_world_size)
        setup = set_up_run(recipe, rank_info.world_size, checkpoint.state.config)
        timeout, fsdp = recipe.sizes.timeout, setup.layout.uses_fsdp
        job = init_distributed(rank_info, hardware.accelerator, timeout, needs_group=fsdp)
        with job as ranks, launch.explaining_memory():
            data = launch.agreed_data(setup, ranks)
            if data.eval is None:
                raise api.UserError("The recipe's data has no evaluation set. Add data.eval=FILE.")
            _check_held_out(recipe, data, checkpoint.state)
            setup = settling.fitted_to_data(setup, data, checkpoint.state, ranks)
            setup = resolve(setup, hardware, steps=1, longest=data.longest)
            module = _loaded(setup, hardware, data, ranks, checkpoint, home)
            model, step = (
                SharedModel(module, data, setup, ranks, hardware),
                checkpoint.state.progress.step,
            )
            line: dict[str, Any] = {"step": step}
            if has_loss:
                judge, plan = build_judge(recipe, data, ranks), recipe.objective.rollouts
                on_policy = (
                    OnPolicy(setup.recipe, module, model.replier, judge, ranks) if plan else None
                )
                scored = module, on_policy, data, recipe.train.batch_size, len(data.eval)
                line |= objective_metrics(
                    *scored, TrainerState(step, step), ranks.heartbeat
                ).metrics
            callbacks = CallbackList(recipe.callbacks, active=ranks.is_main)
            folder = home.path if home else Path(location)
            view = api.RunView(folder, step, step, dict(line), recipe=setup.recipe.as_stored())
            return line | (model.run_on_main(lambda: callbacks.measure(view, model)) or {})


def _loaded(
    setup: RunSetup,
    hardware: Hardware,
    data: api.PreparedData,
    ranks: DistContext,
    checkpoint: Checkpoint,
    home: RunFolder | None,
) -> TrainModule:
    with ranks.untimed_section():  # the base may have to be downloaded
        weights, _ = model_loading.choose_weights(setup, checkpoint)
    model, reference = model_loading.empty_model(setup, ranks.rank, ranks.device), None
    accelerator, plan = hardware.accelerator, setup.recipe.objective.rollouts
    if not (plan and plan.rewards):  # a mean reward needs no reference
        examples = reference_cache.all_examples(data.eval, setup)
        reference = build_reference(
            model, setup, accelerator, data, examples, ranks, earlier=home, keep_in=None
        )
    model.load(weights, ranks.heartbeat)
    return TrainModule(model, setup.recipe, accelerator, reference, with_optimizer=False)


def _check_held_out(recipe: Recipe, data: api.PreparedData, state: RunState) -> None:
    """Refuse a fraction of the training data that is not the one which the run held out."""
    fraction = getattr(recipe.data, "eval", None)
    if not isinstance(fraction, float) or data.train.fingerprint == state.data_fingerprint:
        return
    if state.labels_version < LABELS_VERSION and fraction == state.recipe["data"].get("eval"):
        log.warning(
            "An earlier release trained this run, and its data has been corrected or has changed "
            "since. If it now gives other examples, the held-out ones may have been trained on."
        )
        return
    raise api.UserError(
        "data.eval is a fraction of data.train, and not the one that the run held out, so the "
        "model may have been trained on these rows. Name the rows to score, as data.eval=FILE."
    )
