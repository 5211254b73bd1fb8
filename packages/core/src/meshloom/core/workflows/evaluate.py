"""`meshloom eval` as a function."""

from collections.abc import Sequence
from pathlib import Path

from meshloom.core import api
from meshloom.core.checkpoint.corrected_labels import LABELS_VERSION
from meshloom.core.checkpoint.manifest import RunState
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.distributed.context import init_distributed
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import model_loading
from meshloom.core.setup.auto import find_hardware, resolve
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.setup.trained_model import TrainedModel, find_checkpoint
from meshloom.core.training import reference_cache
from meshloom.core.training.reference_setup import build_reference
from meshloom.core.training.train_module import TrainModule
from meshloom.core.training.trainer import evaluation_loss
from meshloom.core.utils.console import errors_only, log, messages_by_default
from meshloom.core.workflows import launch


def evaluate(run: str | Path, overrides: Sequence[str] = (), nproc: int = 1) -> dict[str, float]:
    """Return the `step` and `eval_loss` of a run's newest checkpoint, or of the checkpoint `run`.

    `overrides` change the run's recipe, as in `data.eval=test.jsonl`. Nothing is written.
    """
    trained = TrainedModel.open(str(run))
    recipe = trained.recipe(overrides)
    where, config = (trained.checkpoint.location, trained.home), trained.checkpoint.state.config
    with messages_by_default():
        return launch.on_ranks(nproc, recipe, _evaluate, *where, config=config)


def _evaluate(
    rank_info: RankInfo, recipe: Recipe, location: str, home: RunFolder | None
) -> dict[str, float]:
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
            setup = resolve(setup, hardware, steps=1, longest=data.longest)
            with ranks.untimed_section():  # the base may have to be downloaded
                weights, _ = model_loading.choose_weights(setup, checkpoint)
            model = model_loading.empty_model(setup, rank_info.rank, ranks.device)
            accelerator, examples = hardware.accelerator, reference_cache.all_examples(data.eval)
            reference = build_reference(
                model, setup, accelerator, data, examples, ranks, earlier=home, keep_in=None
            )
            model.load(weights, ranks.heartbeat)
            module = TrainModule(model, setup.recipe, accelerator, reference, with_optimizer=False)
            size = recipe.train.batch_size
            loss = evaluation_loss(module, data.eval, size, len(data.eval), ranks.heartbeat)
    return {"step": checkpoint.state.progress.step, "eval_loss": loss}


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
