"""Give a run the reference or the teacher that its objective asks for."""

from collections.abc import Iterator

from meshloom.core import api
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.distributed.context import Job
from meshloom.core.recipe.changes import is_allowed
from meshloom.core.setup import model_loading as building
from meshloom.core.setup.run_setup import Design, check_data
from meshloom.core.setup.teacher import teacher_design
from meshloom.core.training import reference as guides
from meshloom.core.training import reference_cache as references
from meshloom.core.training.forward import Forward


def attach(
    forward: Forward,
    plan: Design,
    data: api.PreparedData,
    examples: Iterator[api.Example],
    job: Job,
    *,
    earlier: RunFolder | None,
    keep_in: RunFolder | None,
) -> None:
    """Call this before the model is loaded, since it may put other weights into it.

    `examples` are all that the run will see. `earlier` holds what this same run has stored. A
    folder without a checkpoint is no such thing: another recipe may have left it.
    """
    objective = plan.recipe.objective
    if source := objective.teacher_source:
        with job.each_at_its_pace():  # it may have to be downloaded
            teacher = teacher_design(plan, source)
            check_data(teacher, data)
            taught = building.start_of(teacher)
        job.on_first(lambda: _check_teacher(plan, taught.identity, earlier, keep_in))
        model = building.empty_model(teacher, job.seat.rank, job.device)
        model.load(taught.weights, job.tick)
        forward.guide = guides.Teacher(model, forward.logits_per_slice)
        forward.shares_prefixes &= teacher.blueprint.shortcuts.shared_prefixes
    elif objective.needs_reference and plan.blueprint.switch_off:
        forward.guide = guides.AdapterOff(forward.model, forward.logits_per_slice)
    elif objective.needs_reference:
        stored = earlier.references if earlier else None
        scores, identity = job.on_first(lambda: references.read(stored))

        def start() -> tuple[api.Weights, str]:
            with job.each_at_its_pace():
                given = building.start_of(plan)
                return building.first_weights(plan, given.weights, data.train, job), given.identity

        used = references.complete(scores, identity, examples, forward, start, job)
        if keep_in and used is not None:
            job.on_first(lambda: references.write(keep_in.references, scores, used))
        forward.guide = guides.Recorded(scores)


def _check_teacher(
    plan: Design, identity: str, earlier: RunFolder | None, keep_in: RunFolder | None
) -> None:
    before = earlier.facts().get("teacher") if earlier else None
    if before not in (None, identity) and not is_allowed(plan.recipe, "objective.teacher"):
        raise api.UserError(
            f"The weights of the teacher {plan.recipe.objective.teacher_source} are not those that "
            "this run learned from. Restore them, or set "
            "checkpoint.allow_changes=[objective.teacher]."
        )
    if keep_in:
        keep_in.note(teacher=identity)
