"""`meshloom check` as a function: prove a recipe on its own model, data and devices."""

import dataclasses
import tempfile
from pathlib import Path

from meshloom.core import api
from meshloom.core.distributed.context import DistContext, init_distributed
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.recipe.schema import Recipe
from meshloom.core.recipe.sections import ParallelSection
from meshloom.core.setup.auto import find_hardware
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.utils.console import errors_only, log, messages_by_default
from meshloom.core.workflows import launch
from meshloom.core.workflows.check.comparisons import FP32, Comparisons, failed
from meshloom.core.workflows.check.results import CheckReport, StepOutput
from meshloom.core.workflows.check.step import Stepper, cross_entropy
from meshloom.core.workflows.check.subject import CheckOptions, Subject, prepare_subject

_DRAWS = 3


def check(
    recipe: Recipe, nproc: int = 1, *, layers: int | None = None, tokens: int = 512
) -> CheckReport:
    """Compare one step, generation and the export with independent results. `output` is not used.

    Args:
        recipe: The recipe, as it will be trained.
        nproc: The ranks to start on this host. Under torchrun, leave it at 1.
        layers: How many of the first blocks run. The default is all, or a few of a large model's.
        tokens: Longer documents are cut to this many tokens.
    """
    if layers is not None and layers < 1:
        raise api.UserError(f"layers is {layers}, and should be at least 1.")
    if tokens < 2:
        raise api.UserError(f"tokens is {tokens}, and should be at least 2.")
    exact = [transform for transform in recipe.transforms if transform.type != "float8"]
    with messages_by_default():
        report = _report(
            recipe.with_values({"transforms": exact}), nproc, CheckOptions(layers, tokens)
        )
    if report.checks and any(one.enable and one not in exact for one in recipe.transforms):
        report.notes.append("The float8 transform is off: its rounding would hide any fault.")
    return report


def _report(recipe: Recipe, nproc: int, options: CheckOptions) -> CheckReport:
    try:
        report, is_routed = launch.on_ranks(nproc, recipe, _check, options)
    except api.RunError as error:
        if nproc == 1:
            raise
        log.warning("%s", error)
        alone = _report(recipe.with_values({"parallel": ParallelSection()}), 1, options)
        skipped = [one for one in alone.skipped if one.name != "layout"]
        return CheckReport([*alone.checks, failed("layout", error)], skipped, alone.notes)
    # Where two experts tie for a token, rounding chooses. Other noise moves the tie, and no fault.
    may_repeat = options.draw + 1 < _DRAWS and RankInfo.from_environment().world_size == 1
    if report.passed or not (is_routed and may_repeat):
        return report
    names = api.listing(one.name for one in report.checks if not one.passed)
    note = f"Draw {options.draw + 1} of the noise failed {names}, as a tie between experts can."
    log.info("%s Drawing again.", note)
    again = _report(recipe, nproc, dataclasses.replace(options, draw=options.draw + 1))
    again.notes.append(note)
    return again


def _check(rank_info: RankInfo, recipe: Recipe, options: CheckOptions) -> tuple[CheckReport, bool]:
    """Return the report, and whether the model has experts."""
    with errors_only(unless=rank_info.rank == 0):
        hardware = find_hardware(recipe, rank_info.local_world_size)
        setup = set_up_run(recipe, rank_info.world_size)
        timeout, fsdp = setup.recipe.sizes.timeout, setup.layout.uses_fsdp
        job = init_distributed(rank_info, hardware.accelerator, timeout, needs_group=fsdp)
        with job as ranks, launch.explaining_memory():
            data = launch.agreed_data(setup, ranks)
            subject = prepare_subject(setup, data, hardware, ranks, options)
            steps = _step_on_layout(subject, ranks), _step_in_mixed_precision(subject, ranks)
        if not ranks.is_main:
            return CheckReport(), False
        with tempfile.TemporaryDirectory(prefix="meshloom-") as scratch, launch.explaining_memory():
            report = Comparisons(subject, ranks.device, *steps, Path(scratch)).report()
        return report, bool(setup.dims.experts)


def _step_on_layout(subject: Subject, ranks: DistContext) -> StepOutput | None:
    if ranks.world_size == 1 and not subject.model.setup.layout.cpu_offload:
        return None
    log.info("Running a step on %s.", subject.model.setup.layout.describe())
    stepper = Stepper(subject, ranks, FP32)
    return stepper.step(subject.examples, stepper.recipe, balance=True)


def _step_in_mixed_precision(subject: Subject, ranks: DistContext) -> StepOutput | None:
    if (precision := subject.model.setup.recipe.train.precision) == "fp32":
        return None
    log.info("Running a step in %s.", precision)
    return Stepper(subject, ranks, {"objective": cross_entropy()}).step_on_random_labels()
