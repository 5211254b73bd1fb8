"""`meshloom eval` as a function."""

from collections.abc import Sequence
from pathlib import Path

from meshloom.core import api
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.distributed.context import join
from meshloom.core.distributed.rank_info import Seat
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import model_loading as building
from meshloom.core.setup.auto import resolve
from meshloom.core.setup.run_setup import design
from meshloom.core.setup.trained_model import Trained, find_checkpoint
from meshloom.core.training import metrics
from meshloom.core.training import reference_cache as references
from meshloom.core.training import reference_setup as guiding
from meshloom.core.utils.console import log, messages_by_default
from meshloom.core.workflows import launch as ranks


def evaluate(run: str | Path, overrides: Sequence[str] = (), nproc: int = 1) -> dict[str, float]:
    """Return the `step` and `eval_loss` of a run's newest checkpoint, or of the checkpoint `run`.

    `overrides` change the run's recipe, as in `data.eval=test.jsonl`. Nothing is written.
    """
    trained = Trained.open(str(run))
    recipe = trained.recipe(overrides)
    where, config = (trained.checkpoint.location, trained.home), trained.checkpoint.state.config
    with messages_by_default():
        return ranks.on_ranks(nproc, recipe, _evaluate, *where, config=config)


def _evaluate(
    seat: Seat, recipe: Recipe, location: str, home: RunFolder | None
) -> dict[str, float]:
    checkpoint = find_checkpoint(location, verify=False)
    with ranks.only_the_first_speaks(seat):
        hardware = ranks.find_hardware(recipe, seat.local_ranks)
        plan = design(recipe, seat.world_size, checkpoint.state.config)
        timeout, needs_group = recipe.sizes.timeout, plan.layout.uses_fsdp
        with join(seat, hardware.accelerator, timeout, needs_group=needs_group) as job:
            data = ranks.agreed_data(plan, job)
            if data.eval is None:
                raise api.UserError("The recipe's data has no evaluation set. Add data.eval=FILE.")
            is_held_out = isinstance(getattr(recipe.data, "eval", None), float)
            if is_held_out and data.train.fingerprint != checkpoint.state.data_fingerprint:
                log.warning(
                    "data.eval is a fraction of data.train, and not the one that the run held out: "
                    "the model may have been trained on these rows."
                )
            plan = resolve(plan, hardware, steps=1, longest=data.longest)
            with job.each_at_its_pace():  # the base may have to be downloaded
                weights, _ = building.choose_weights(plan, checkpoint)
            model = building.empty_model(plan, seat.rank, job.device)
            forward = building.make_forward(plan, model, hardware.accelerator)
            examples = references.every(data.eval)
            guiding.attach(forward, plan, data, examples, job, earlier=home, keep_in=None)
            model.load(weights, job.tick)
            size = recipe.train.batch_size
            loss = metrics.evaluation_loss(forward, data.eval, size, len(data.eval), job.tick)
    return {"step": checkpoint.state.progress.step, "eval_loss": loss}
