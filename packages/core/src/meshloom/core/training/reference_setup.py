"""Give a run the reference or the teacher that its objective asks for."""

from collections.abc import Iterator

from meshloom.core import api
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.distributed.context import DistContext
from meshloom.core.recipe.changes import is_allowed
from meshloom.core.setup import model_loading
from meshloom.core.setup.run_setup import RunSetup, check_data
from meshloom.core.setup.teacher import teacher_design
from meshloom.core.training import reference, reference_cache
from meshloom.core.training.forward import Forward


def attach(
    forward: Forward,
    setup: RunSetup,
    data: api.PreparedData,
    examples: Iterator[api.Example],
    ranks: DistContext,
    *,
    earlier: RunFolder | None,
    keep_in: RunFolder | None,
) -> None:
    """Call this before the model is loaded, since it may put other weights into it.

    `examples` are all that the run will see. `earlier` holds what this same run has stored. A
    folder without a checkpoint is no such thing: another recipe may have left it.
    """
    objective = setup.recipe.objective
    if source := objective.teacher_source:
        with ranks.untimed_section():  # it may have to be downloaded
            teacher = teacher_design(setup, source)
            check_data(teacher, data)
            taught = model_loading.start_of(teacher)
        ranks.on_main(lambda: _check_teacher(setup, taught.identity, earlier, keep_in))
        model = model_loading.empty_model(teacher, ranks.rank, ranks.device)
        model.load(taught.weights, ranks.heartbeat)
        forward.guide = reference.Teacher(model, forward.logits_per_slice)
        forward.shares_prefixes &= teacher.spec.shortcuts.shared_prefixes
    elif objective.needs_reference and setup.spec.disable_adapter:
        forward.guide = reference.AdapterOff(forward.model, forward.logits_per_slice)
    elif objective.needs_reference:
        stored = earlier.references if earlier else None
        scores, identity = ranks.on_main(lambda: reference_cache.read(stored))

        def start() -> tuple[api.Weights, str]:
            with ranks.untimed_section():
                given = model_loading.start_of(setup)
                return model_loading.first_weights(
                    setup, given.weights, data.train, ranks
                ), given.identity

        used = reference_cache.complete(scores, identity, examples, forward, start, ranks)
        if keep_in and used is not None:
            ranks.on_main(lambda: reference_cache.write(keep_in.references, scores, used))
        forward.guide = reference.Recorded(scores)


def _check_teacher(
    setup: RunSetup, identity: str, earlier: RunFolder | None, keep_in: RunFolder | None
) -> None:
    before = earlier.facts().get("teacher") if earlier else None
    if before not in (None, identity) and not is_allowed(setup.recipe, "objective.teacher"):
        raise api.UserError(
            f"The weights of the teacher {setup.recipe.objective.teacher_source} are not those that "
            "this run learned from. Restore them, or set "
            "checkpoint.allow_changes=[objective.teacher]."
        )
    if keep_in:
        keep_in.note(teacher=identity)
