"""Open a training session: new, or where the run folder's newest checkpoint left off."""

import itertools
from functools import partial
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint import resume_checks as continuity
from meshloom.core.checkpoint.manifest import RunState
from meshloom.core.checkpoint.reader import Checkpoint, checkpoint_name, newest_whole, stored_steps
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.saver import Saver
from meshloom.core.checkpoint.state import restore_optimizer
from meshloom.core.checkpoint.storage import Storage
from meshloom.core.distributed.context import Job
from meshloom.core.setup import model_loading as building
from meshloom.core.setup import planning
from meshloom.core.setup.auto import Hardware, resolve
from meshloom.core.setup.param_counts import summarise
from meshloom.core.setup.run_setup import Design
from meshloom.core.training import reference_cache as references
from meshloom.core.training import reference_setup as guiding
from meshloom.core.training import schedule, tuning
from meshloom.core.training.callbacks import Listeners
from meshloom.core.training.prefetch import Feed
from meshloom.core.training.train_module import Stepper
from meshloom.core.training.trainer import Session
from meshloom.core.training.work import Work
from meshloom.core.utils.console import log
from meshloom.core.utils.files import writing


def open_session(
    design: Design, data: api.PreparedData, hardware: Hardware, job: Job, folder: RunFolder
) -> Session:
    """Every check comes before the first write, so a refused resume leaves the run as it was."""
    seat = job.seat
    storage = folder.checkpoints(design.recipe.checkpoint.url)
    with job.unhurried():
        checkpoint = newest_whole(storage, seat.rank, seat.world_size, job.gather)
    stored = checkpoint.state if checkpoint else None
    job.on_first(lambda: continuity.check_place(design.recipe, folder, stored))
    progress = continuity.progress_of(design.recipe, data, stored)
    last_step = schedule.last_step(design.recipe.train, len(data.train), progress)
    tuner = partial(_tuned, hardware.accelerator, job, data.train, last_step - progress.step)
    design = resolve(design, hardware, last_step, data.longest, stored, tuner)
    if stored:
        continuity.check_resume(design, data, stored, last_step)
    predicted = planning.forecast(design, data, hardware)
    with job.each_at_its_pace():  # the weights may have to be downloaded
        weights, base_identity = building.choose_weights(design, checkpoint)
    if not checkpoint:
        weights = building.first_weights(design, weights, data.train, job)
    log.info("%s", summarise(design).table())
    if design.layout.shares_samples:
        log.warning(
            "parallel.vision.share_samples_across_dp is a self-check: all %d data-parallel ranks "
            "run the same samples, so they are no faster than one. Turn it off for real runs.",
            design.layout.dp,
        )

    model = building.empty_model(design, seat.rank, job.device)
    stepper = building.make_stepper(design, model, hardware.accelerator)
    ahead = references.coming(data.train, progress, design.recipe.train.batch_size, last_step)
    examples = itertools.chain(ahead, references.every(data.eval))
    earlier = folder if checkpoint else None
    guiding.attach(stepper.forward, design, data, examples, job, earlier=earlier, keep_in=folder)
    model.load(weights, job.tick)
    listeners = Listeners(design.recipe.callbacks, active=job.is_first)
    if checkpoint:
        _restore(stepper, listeners, checkpoint)
    state = RunState(
        progress=progress,
        recipe=design.recipe.as_dict(),
        hardware=hardware.describe(design),
        config=dict(design.blueprint.config),
        generation_config=_generation_config(design, data),
        data_fingerprint=data.train.fingerprint,
        base_identity=base_identity,
        loss_scale=None,
        callbacks={},
    )
    job.on_first(lambda: _begin(folder, storage, design, data, progress.step))
    job.on_first(lambda: folder.note(predicted=predicted))
    keep = design.recipe.checkpoint.keep
    return Session(
        recipe=design.recipe,
        job=job,
        accelerator=hardware.accelerator,
        folder=folder,
        data=data,
        stepper=stepper,
        saver=Saver(storage, keep, seat.rank, seat.world_size, lambda n: folder.note(saved_step=n)),
        listeners=listeners,
        state=state,
        first_step=progress.step + 1,
        last_step=last_step,
        saved_step=progress.step,
        feed=Feed(data.train, design.recipe.train.batch_size, last_step),
        work=Work.of(design),
        peak_flops=tuning.peak_flops(hardware.accelerator, job.device, model.compute_dtype)
        * seat.world_size,
    )


def _tuned(
    accelerator: api.Accelerator, job: Job, data: api.Examples, steps: int, design: Design
) -> dict[str, Any]:
    """Every rank takes the first one's timings."""
    return job.on_first(lambda: tuning.tuned(design, accelerator, job.device, data, steps))


def _restore(stepper: Stepper, listeners: Listeners, checkpoint: Checkpoint) -> None:
    state = checkpoint.state
    same_optimizer = state.recipe["optimizer"]["type"] == stepper.settings.type
    if stepper.optimizer and same_optimizer:
        restore_optimizer(stepper.forward.model, stepper.optimizer, checkpoint)
    if stepper.loss_scale and state.loss_scale:
        stepper.loss_scale.value, stepper.loss_scale.good_steps = state.loss_scale
    listeners.load_state_dict(state.callbacks)


def _generation_config(design: Design, data: api.PreparedData) -> dict[str, Any]:
    """The source's settings, stopping also at the end of turn that the model is taught."""
    config = dict(design.stored.generation_config) if design.stored else {}
    own = config.get("eos_token_id") if design.recipe.model.tokenizer is None else None
    ends = own if isinstance(own, list) else [] if own is None else [own]
    return config | {"eos_token_id": list(dict.fromkeys([*ends, *data.tokenizer.stop_ids]))}


def _begin(
    folder: RunFolder, storage: Storage, design: Design, data: api.PreparedData, step: int
) -> None:
    with writing(folder.path):
        storage.sweep()
        for damaged in (newer for newer in stored_steps(storage) if newer > step):
            storage.set_aside(checkpoint_name(damaged))
        folder.begin(design.recipe, data, step, design.processor_files)
