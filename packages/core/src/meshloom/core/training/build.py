"""Build the `Trainer` of a new run, or of one that resumes from its newest checkpoint."""

import dataclasses
import itertools
import uuid
from functools import partial
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint import corrected_labels, ownership, restarts, resume_checks
from meshloom.core.checkpoint.continuation import Continuation
from meshloom.core.checkpoint.lease import Lease
from meshloom.core.checkpoint.manifest import RunState
from meshloom.core.checkpoint.mirror import Mirror
from meshloom.core.checkpoint.reader import Checkpoint, checkpoint_name, newest_intact, stored_steps
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.saver import Saver
from meshloom.core.checkpoint.state import restore_optimizer
from meshloom.core.checkpoint.storage import Storage
from meshloom.core.distributed.context import DistContext
from meshloom.core.recipe.changes import default_output, is_allowed
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import batch_size, model_loading, pins, planning, settling
from meshloom.core.setup.auto import Hardware, resolve
from meshloom.core.setup.param_counts import summarise
from meshloom.core.setup.run_setup import RunSetup
from meshloom.core.training import reference_cache, schedule, tuning
from meshloom.core.training.callbacks import CallbackList
from meshloom.core.training.live_model import SharedModel
from meshloom.core.training.on_policy import OnPolicy, build_judge
from meshloom.core.training.reference_setup import build_reference
from meshloom.core.training.remote_sampling import RemoteSampling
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
    lease: Lease | None = None,
) -> Trainer:
    """Settle each `auto`, load the model, and restore the newest checkpoint. Collective.

    Every check comes before the first write, so a refused resume leaves the run as it was.
    `lease` is the main rank's, for a `checkpoint.url`. It is taken here, and the caller closes it.
    """
    storage, accelerator = folder.checkpoints(setup.recipe.checkpoint.url), hardware.accelerator
    judge = build_judge(setup.recipe, data, ranks)
    if not ownership.is_shared(storage, ranks):
        raise api.UserError(
            f"The hosts do not share {storage.locate('')}, so no checkpoint could be saved. Put "
            "output on a shared file system, or set checkpoint.url to one or to object storage."
        )
    with ranks.untimed_section():
        if lease and not is_allowed(setup.recipe, "output"):
            stored_steps(storage)  # the clearest error, if the storage cannot be used
            lease.wait_until_free(is_elastic=ranks.rank_info.is_elastic)
    with ranks.no_timeout():
        checkpoint = newest_intact(storage, ranks.rank, ranks.world_size, ranks.all_gather)
    stored = checkpoint.state if checkpoint else None
    ranks.on_main(lambda: resume_checks.check_place(setup.recipe, folder, stored))
    saved_by = stored.recipe["output"] if stored else None
    claimant = folder, saved_by, set(ranks.all_gather(str(folder.path)))
    ended = bool(lease and lease.was_given_up)
    ranks.on_main(lambda: ownership.check_owner(setup.recipe, *claimant, ended))
    ranks.on_main(lambda: resume_checks.check_copy(setup.recipe, folder, stored))
    if stored:
        stored = ranks.on_main(
            partial(corrected_labels.carried_over, setup.recipe, folder, data, stored)
        )
    setup = settling.fitted_to_data(setup, data, stored, ranks)
    sized = batch_size.for_data(setup.recipe, data.train, stored.recipe if stored else None)
    setup = settling.settled(dataclasses.replace(setup, recipe=sized), data.train, stored, ranks)
    progress = resume_checks.progress_of(setup.recipe, data, stored)
    if continued := None if stored else Continuation.of(setup.recipe, setup.spec, setup.stored):
        progress = continued.progress(progress, setup.recipe.train.batch_size, len(data.train))
    last_step = schedule.last_step(setup.recipe.train, len(data.train), progress)
    tuner = partial(_tuned, accelerator, ranks, data.train, last_step - progress.step)
    may_shrink = setup.recipe.train.micro_batch_tokens == "auto"
    automatic = schedule.automatic_keys(setup.recipe.lr_schedule, stored)
    stretched = schedule.stretched(setup.recipe.lr_schedule, automatic, stored, last_step)
    setup = dataclasses.replace(setup, recipe=setup.recipe.with_values(stretched))
    setup = resolve(setup, hardware, last_step, data.longest, stored, tuner)
    recipe = setup.recipe
    if stored:
        free = [*stretched, *pins.pinned_keys(recipe, folder)]
        free += ["train.batch_size"] if recipe.train.batch_tokens else []  # it follows from that
        resume_checks.check_resume(recipe, setup.spec.config, data, stored, last_step, free)
    if continued:
        continued.check(recipe, last_step, partial(schedule.multiplier, recipe.lr_schedule))
    url, made_of = recipe.checkpoint.url, [default_output(recipe), data.train.fingerprint]
    mirror = Mirror.of(folder, url) if ranks.is_main else None
    with ranks.untimed_section():
        if mirror:
            mirror.restore(progress.step if stored else 0, made_of)
    predicted = planning.forecast(setup, data, hardware)
    with ranks.untimed_section():  # the weights may have to be downloaded
        weights, base_identity = model_loading.choose_weights(setup, checkpoint)
        source_identity = _source_identity(setup, stored, base_identity)
    if not checkpoint:
        weights = model_loading.run_initializers(setup, weights, data.train, ranks)
    _announce(setup)

    model = model_loading.empty_model(setup, ranks.rank, ranks.device)
    examples = itertools.chain(
        reference_cache.remaining_examples(data.train, setup, progress, last_step),
        reference_cache.all_examples(data.eval, setup),
    )
    earlier = folder if checkpoint else None
    reference = build_reference(
        model, setup, accelerator, data, examples, ranks, earlier=earlier, keep_in=folder
    )
    model.load(weights, ranks.heartbeat)
    train_module = TrainModule(model, recipe, accelerator, reference, may_shrink=may_shrink)
    callbacks = CallbackList(recipe.callbacks, active=ranks.is_main)
    live_model = SharedModel(train_module, data, setup, ranks, hardware)
    on_policy = None
    if plan := recipe.objective.rollouts:
        remote = RemoteSampling(setup, model, data.tokenizer, ranks) if plan.server else None
        on_policy = OnPolicy(recipe, train_module, live_model.replier, judge, ranks, remote)
    if checkpoint:
        _restore(checkpoint, recipe, train_module, callbacks)
    if continued:
        _take_over(continued, train_module)
    state = RunState(
        progress=progress,
        recipe=recipe.as_stored(),
        hardware=hardware.describe(setup),
        config=dict(setup.spec.config),
        generation_config=_generation_config(setup, data),
        data_fingerprint=data.train.fingerprint,
        labels_version=corrected_labels.LABELS_VERSION,
        base_identity=base_identity,
        loss_scale=None,
        callbacks={},
        source_identity=source_identity,
        automatic=automatic,
    )
    ranks.on_main(lambda: _claim(recipe, *claimant, lease))
    with ranks.no_timeout():  # setting a damaged checkpoint aside may copy it
        saved_step = progress.step if stored else 0
        run_id = ranks.on_main(lambda: _begin(folder, storage, setup, data, saved_step, made_of))
        ranks.on_main(lambda: folder.note(predicted=predicted, last_step=last_step))
        ranks.on_main(lambda: mirror.update(is_start=True) if mirror else None)
    saver = Saver(
        storage,
        recipe.checkpoint.keep,
        ranks.rank,
        ranks.world_size,
        ranks.device,
        on_saved=lambda step: folder.note(saved_step=step),
        before_save=partial(_before_save, folder, url, lease, mirror),
    )
    return Trainer(
        setup=setup,
        train_module=train_module,
        live_model=live_model,
        on_policy=on_policy,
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


def _claim(
    recipe: Recipe, folder: RunFolder, saved_by: str | None, folders: set[str], lease: Lease | None
) -> None:
    takes_over = is_allowed(recipe, "output")
    if lease and not takes_over:
        lease.check_still_free()
    ownership.claim(recipe, folder, saved_by, folders, bool(lease and lease.was_given_up))
    if lease:
        lease.take(by_force=takes_over)


def _before_save(
    folder: RunFolder, url: str | None, lease: Lease | None, mirror: Mirror | None, step: int
) -> None:
    restarts.note_step(folder, step)
    if lease:
        lease.check()
    ownership.check_still_owner(folder, url)
    if mirror:
        mirror.update()


def _source_identity(setup: RunSetup, stored: RunState | None, base: str | None) -> str | None:
    """The identity of the weights that the run started from. A resume must name the same."""

    def identity() -> str:
        return base or model_loading.source_weights(setup).identity

    if stored is None:
        return identity()
    resume_checks.check_source(setup.recipe, stored, identity)
    return stored.source_identity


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
        block = recipe.optimizer.state_block
        restore_optimizer(train_module.model, train_module.optimizer, checkpoint, block)
    if train_module.loss_scale and state.loss_scale:
        train_module.loss_scale.value, train_module.loss_scale.good_steps = state.loss_scale
    callbacks.load_state_dict(state.callbacks)


def _take_over(continued: Continuation, train_module: TrainModule) -> None:
    if train_module.optimizer:
        restore_optimizer(train_module.model, train_module.optimizer, continued, state_block=1)
    if train_module.loss_scale and continued.training.loss_scale:
        train_module.loss_scale.value = continued.training.loss_scale


def _generation_config(setup: RunSetup, data: api.PreparedData) -> dict[str, Any]:
    """The source's settings, stopping also at the end of turn that the model is taught."""
    config = dict(setup.stored.generation_config) if setup.stored else {}
    own = config.get("eos_token_id") if setup.recipe.model.tokenizer is None else None
    ends = own if isinstance(own, list) else [] if own is None else [own]
    return config | {"eos_token_id": list(dict.fromkeys([*ends, *data.tokenizer.stop_ids]))}


def _begin(
    folder: RunFolder,
    storage: Storage,
    setup: RunSetup,
    data: api.PreparedData,
    step: int,
    made_of: list[str],
) -> str:
    """Make the folder ready to go on from `step`, and return the run's id."""
    # A folder without a checkpoint may be taken over by another recipe, or by other data.
    facts = folder.facts()
    goes_on = "id" in facts and (step or facts.get("id_of") == made_of)
    with writing(folder.path):
        if not (step or goes_on):
            folder.keep_earlier_run()
        storage.sweep()
        for damaged in (newer for newer in stored_steps(storage) if newer > step):
            storage.set_aside(checkpoint_name(damaged))
        restarts.note_start(folder, step, setup.layout, is_same_run=bool(goes_on))
        folder.begin(setup.recipe, data, step, setup.processor_files)
    run_id: str = facts["id"] if goes_on else uuid.uuid4().hex
    folder.note(id=run_id, id_of=made_of)
    return run_id
