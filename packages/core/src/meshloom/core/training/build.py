"""Build the `Trainer` of a new run, or of one that resumes from its newest checkpoint."""

import itertools
import uuid
from functools import partial
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint import resume_checks
from meshloom.core.checkpoint.manifest import RunState
from meshloom.core.checkpoint.reader import Checkpoint, checkpoint_name, newest_intact, stored_steps
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.saver import Saver
from meshloom.core.checkpoint.state import restore_optimizer
from meshloom.core.checkpoint.storage import Storage
from meshloom.core.distributed.context import DistContext
from meshloom.core.recipe.changes import default_output
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import model_loading, planning
from meshloom.core.setup.auto import Hardware, resolve
from meshloom.core.setup.param_counts import summarise
from meshloom.core.setup.run_setup import RunSetup
from meshloom.core.training import reference_cache, schedule, tuning
from meshloom.core.training.callbacks import CallbackList
from meshloom.core.training.reference_setup import build_reference
from meshloom.core.training.train_module import TrainModule
from meshloom.core.training.trainer import Trainer
from meshloom.core.utils.console import log
from meshloom.core.utils.files import writing


def build_trainer(
    setup: RunSetup,
    data: api.PreparedData,
    hardware: Hardware,
    ranks: DistContext,
    folder: RunFolder,
) -> Trainer:
    """Settle each `auto`, load the model, and restore the newest checkpoint. Collective.

    Every check comes before the first write, so a refused resume leaves the run as it was.
    """
    storage, accelerator = folder.checkpoints(setup.recipe.checkpoint.url), hardware.accelerator
    with ranks.no_timeout():
        checkpoint = newest_intact(storage, ranks.rank, ranks.world_size, ranks.all_gather)
    stored = checkpoint.state if checkpoint else None
    ranks.on_main(lambda: resume_checks.check_place(setup.recipe, folder, stored))
    progress = resume_checks.progress_of(setup.recipe, data, stored)
    last_step = schedule.last_step(setup.recipe.train, len(data.train), progress)
    tuner = partial(_tuned, accelerator, ranks, data.train, last_step - progress.step)
    setup = resolve(setup, hardware, last_step, data.longest, stored, tuner)
    recipe = setup.recipe
    if stored:
        resume_checks.check_resume(recipe, setup.spec.config, data, stored, last_step)
    predicted = planning.forecast(setup, data, hardware)
    with ranks.untimed_section():  # the weights may have to be downloaded
        weights, base_identity = model_loading.choose_weights(setup, checkpoint)
    if not checkpoint:
        weights = model_loading.run_initializers(setup, weights, data.train, ranks)
    _announce(setup)

    model = model_loading.empty_model(setup, ranks.rank, ranks.device)
    examples = itertools.chain(
        reference_cache.remaining_examples(
            data.train, progress, recipe.train.batch_size, last_step
        ),
        reference_cache.all_examples(data.eval),
    )
    earlier = folder if checkpoint else None
    reference = build_reference(
        model, setup, accelerator, data, examples, ranks, earlier=earlier, keep_in=folder
    )
    model.load(weights, ranks.heartbeat)
    train_module = TrainModule(model, recipe, accelerator, reference)
    callbacks = CallbackList(recipe.callbacks, active=ranks.is_main)
    if checkpoint:
        _restore(checkpoint, recipe, train_module, callbacks)
    state = RunState(
        progress=progress,
        recipe=recipe.as_dict(),
        hardware=hardware.describe(setup),
        config=dict(setup.spec.config),
        generation_config=_generation_config(setup, data),
        data_fingerprint=data.train.fingerprint,
        base_identity=base_identity,
        loss_scale=None,
        callbacks={},
    )
    run_id = ranks.on_main(lambda: _begin(folder, storage, setup, data, progress.step))
    ranks.on_main(lambda: folder.note(predicted=predicted, last_step=last_step))
    keep = recipe.checkpoint.keep
    saver = Saver(storage, keep, ranks.rank, ranks.world_size, lambda n: folder.note(saved_step=n))
    return Trainer(
        setup=setup,
        train_module=train_module,
        data=data,
        ranks=ranks,
        accelerator=accelerator,
        folder=folder,
        saver=saver,
        callbacks=callbacks,
        state=state,
        last_step=last_step,
        run_id=run_id,
    )


def _announce(setup: RunSetup) -> None:
    log.info("%s", summarise(setup).table())
    if setup.layout.shares_samples:
        log.warning(
            "parallel.vision.share_samples_across_dp is a self-check: all %d data-parallel ranks "
            "run the same samples, so they are no faster than one. Turn it off for real runs.",
            setup.layout.dp,
        )


def _tuned(
    accelerator: api.Accelerator,
    ranks: DistContext,
    data: api.Examples,
    steps: int,
    setup: RunSetup,
) -> dict[str, Any]:
    """Every rank takes the main rank's timings."""
    return ranks.on_main(lambda: tuning.tuned(setup, accelerator, ranks.device, data, steps))


def _restore(
    checkpoint: Checkpoint, recipe: Recipe, train_module: TrainModule, callbacks: CallbackList
) -> None:
    state = checkpoint.state
    same_optimizer = state.recipe["optimizer"]["type"] == recipe.optimizer.type
    if train_module.optimizer and same_optimizer:
        restore_optimizer(train_module.model, train_module.optimizer, checkpoint)
    if train_module.loss_scale and state.loss_scale:
        train_module.loss_scale.value, train_module.loss_scale.good_steps = state.loss_scale
    callbacks.load_state_dict(state.callbacks)


def _generation_config(setup: RunSetup, data: api.PreparedData) -> dict[str, Any]:
    """The source's settings, stopping also at the end of turn that the model is taught."""
    config = dict(setup.stored.generation_config) if setup.stored else {}
    own = config.get("eos_token_id") if setup.recipe.model.tokenizer is None else None
    ends = own if isinstance(own, list) else [] if own is None else [own]
    return config | {"eos_token_id": list(dict.fromkeys([*ends, *data.tokenizer.stop_ids]))}


def _begin(
    folder: RunFolder, storage: Storage, setup: RunSetup, data: api.PreparedData, step: int
) -> str:
    """Make the folder ready to go on from `step`, and return the run's id."""
    with writing(folder.path):
        storage.sweep()
        for damaged in (newer for newer in stored_steps(storage) if newer > step):
            storage.set_aside(checkpoint_name(damaged))
        folder.begin(setup.recipe, data, step, setup.processor_files)
    # A folder without a checkpoint may be taken over by another recipe, or by other data.
    facts, made_of = folder.facts(), [default_output(setup.recipe), data.train.fingerprint]
    goes_on = "id" in facts and (step or facts.get("id_of") == made_of)
    run_id: str = facts["id"] if goes_on else uuid.uuid4().hex
    folder.note(id=run_id, id_of=made_of)
    return run_id
