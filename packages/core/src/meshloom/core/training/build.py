"""Open a training session: new, or where the run folder's newest checkpoint left off."""

import itertools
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
from meshloom.core.setup import model_loading, planning
from meshloom.core.setup.auto import Hardware, resolve
from meshloom.core.setup.param_counts import summarise
from meshloom.core.setup.run_setup import RunSetup
from meshloom.core.training import reference_cache, reference_setup, schedule, tuning
from meshloom.core.training.callbacks import CallbackList
from meshloom.core.training.prefetch import Prefetcher
from meshloom.core.training.train_module import TrainModule
from meshloom.core.training.trainer import Trainer
from meshloom.core.training.work import FlopCounter
from meshloom.core.utils.console import log
from meshloom.core.utils.files import writing


def build_trainer(
    setup: RunSetup,
    data: api.PreparedData,
    hardware: Hardware,
    ranks: DistContext,
    folder: RunFolder,
) -> Trainer:
    """Every check comes before the first write, so a refused resume leaves the run as it was."""
    rank_info = ranks.rank_info
    storage = folder.checkpoints(setup.recipe.checkpoint.url)
    with ranks.no_timeout():
        checkpoint = newest_intact(storage, rank_info.rank, rank_info.world_size, ranks.all_gather)
    stored = checkpoint.state if checkpoint else None
    ranks.on_main(lambda: resume_checks.check_place(setup.recipe, folder, stored))
    progress = resume_checks.progress_of(setup.recipe, data, stored)
    last_step = schedule.last_step(setup.recipe.train, len(data.train), progress)
    tuner = partial(_tuned, hardware.accelerator, ranks, data.train, last_step - progress.step)
    setup = resolve(setup, hardware, last_step, data.longest, stored, tuner)
    if stored:
        resume_checks.check_resume(setup, data, stored, last_step)
    predicted = planning.forecast(setup, data, hardware)
    with ranks.untimed_section():  # the weights may have to be downloaded
        weights, base_identity = model_loading.choose_weights(setup, checkpoint)
    if not checkpoint:
        weights = model_loading.first_weights(setup, weights, data.train, ranks)
    log.info("%s", summarise(setup).table())
    if setup.layout.shares_samples:
        log.warning(
            "parallel.vision.share_samples_across_dp is a self-check: all %d data-parallel ranks "
            "run the same samples, so they are no faster than one. Turn it off for real runs.",
            setup.layout.dp,
        )

    model = model_loading.empty_model(setup, rank_info.rank, ranks.device)
    train_module = model_loading.make_stepper(setup, model, hardware.accelerator)
    ahead = reference_cache.coming(data.train, progress, setup.recipe.train.batch_size, last_step)
    examples = itertools.chain(ahead, reference_cache.every(data.eval))
    earlier = folder if checkpoint else None
    reference_setup.attach(
        train_module.forward, setup, data, examples, ranks, earlier=earlier, keep_in=folder
    )
    model.load(weights, ranks.heartbeat)
    listeners = CallbackList(setup.recipe.callbacks, active=ranks.is_main)
    if checkpoint:
        _restore(train_module, listeners, checkpoint)
    state = RunState(
        progress=progress,
        recipe=setup.recipe.as_dict(),
        hardware=hardware.describe(setup),
        config=dict(setup.spec.config),
        generation_config=_generation_config(setup, data),
        data_fingerprint=data.train.fingerprint,
        base_identity=base_identity,
        loss_scale=None,
        callbacks={},
    )
    ranks.on_main(lambda: _begin(folder, storage, setup, data, progress.step))
    ranks.on_main(lambda: folder.note(predicted=predicted))
    keep = setup.recipe.checkpoint.keep
    return Trainer(
        recipe=setup.recipe,
        ranks=ranks,
        accelerator=hardware.accelerator,
        folder=folder,
        data=data,
        train_module=train_module,
        saver=Saver(
            storage, keep, rank_info.rank, rank_info.world_size, lambda n: folder.note(saved_step=n)
        ),
        listeners=listeners,
        state=state,
        first_step=progress.step + 1,
        last_step=last_step,
        saved_step=progress.step,
        prefetcher=Prefetcher(data.train, setup.recipe.train.batch_size, last_step),
        work=FlopCounter.of(setup),
        peak_flops=tuning.peak_flops(hardware.accelerator, ranks.device, model.compute_dtype)
        * rank_info.world_size,
    )


def _tuned(
    accelerator: api.Accelerator,
    ranks: DistContext,
    data: api.Examples,
    steps: int,
    setup: RunSetup,
) -> dict[str, Any]:
    """Every rank takes the first one's timings."""
    return ranks.on_main(lambda: tuning.tuned(setup, accelerator, ranks.device, data, steps))


def _restore(train_module: TrainModule, listeners: CallbackList, checkpoint: Checkpoint) -> None:
    state = checkpoint.state
    same_optimizer = state.recipe["optimizer"]["type"] == train_module.settings.type
    if train_module.optimizer and same_optimizer:
        restore_optimizer(train_module.forward.model, train_module.optimizer, checkpoint)
    if train_module.loss_scale and state.loss_scale:
        train_module.loss_scale.value, train_module.loss_scale.good_steps = state.loss_scale
    listeners.load_state_dict(state.callbacks)


def _generation_config(setup: RunSetup, data: api.PreparedData) -> dict[str, Any]:
    """The source's settings, stopping also at the end of turn that the model is taught."""
    config = dict(setup.stored.generation_config) if setup.stored else {}
    own = config.get("eos_token_id") if setup.recipe.model.tokenizer is None else None
    ends = own if isinstance(own, list) else [] if own is None else [own]
    return config | {"eos_token_id": list(dict.fromkeys([*ends, *data.tokenizer.stop_ids]))}


def _begin(
    folder: RunFolder, storage: Storage, setup: RunSetup, data: api.PreparedData, step: int
) -> None:
    with writing(folder.path):
        storage.sweep()
        for damaged in (newer for newer in stored_steps(storage) if newer > step):
            storage.set_aside(checkpoint_name(damaged))
        folder.begin(setup.recipe, data, step, setup.processor_files)
