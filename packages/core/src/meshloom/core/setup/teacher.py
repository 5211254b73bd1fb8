"""The frozen teacher of a distillation, laid out as its student is."""

from pathlib import Path

from meshloom.core import api
from meshloom.core.model import sources
from meshloom.core.recipe.sections import ModelSection, VisionSection
from meshloom.core.setup.run_setup import RunSetup, set_up_run

_PROBE = "The 3 quick foxes' café, naïvely:\n\tdef f(x): return x**2  # 你好"


def set_up_teacher(student: RunSetup, source: str) -> RunSetup:
    """Refuse a teacher that cannot teach this student, before any weight is read."""
    recipe = student.recipe
    vision = recipe.model.vision and VisionSection(processor=recipe.model.vision.processor)
    try:
        sizes = recipe.sizes.model_copy(update={"stages": None, "plan": None, "ep": 1})
        sizes = sizes.model_copy(update={"interleave": student.layout.stages_per_rank})
        own = {
            "model": ModelSection(source=source, vision=vision),
            "transforms": [],
            "lora": None,
            "parallel": sizes,
        }
        teacher = set_up_run(
            recipe.with_values(own | {"train.recompute": "none"}), student.layout.world_size
        )
        _check_fit(student, teacher)
    except api.UserError as error:
        raise api.UserError(f"For the teacher {source}: {error}") from None
    return teacher.frozen()


def _check_fit(student: RunSetup, teacher: RunSetup) -> None:
    if teacher.dims.vocabulary != student.dims.vocabulary:
        raise api.UserError(
            f"Its vocabulary has {teacher.dims.vocabulary} entries, and the student's "
            f"{student.dims.vocabulary}. Choose a teacher with the same."
        )
    own, its = student.image_tokens, teacher.image_tokens
    if own and own.fingerprint != (its and its.fingerprint):
        raise api.UserError("It does not take images as the student does.")
    if _has_tokenizer(str(teacher.recipe.model.source)) and _probe(student) != _probe(teacher):
        raise api.UserError("Its tokenizer is not the student's. Choose a teacher with the same.")


def _has_tokenizer(source: str) -> bool:
    folder = Path(source)
    return not (folder.is_dir() and sources.is_hugging_face(source)) or any(
        folder.glob("tokenizer*")
    )


def _probe(setup: RunSetup) -> list[int]:
    tokenizer = setup.recipe.data.tokenizer(setup.recipe.data_context(show_progress=False))
    return tokenizer.encode_prompt(_PROBE, chat=False)
