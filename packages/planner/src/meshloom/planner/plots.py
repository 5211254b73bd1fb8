"""A pipeline's timeline and its memory per stage, as SVG or PNG."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from meshloom.planner.cost.cluster import GIB
from meshloom.planner.cost.estimate import Estimate
from meshloom.planner.cost.step_time import StepTimer
from meshloom.planner.errors import PlanError, missing_package
from meshloom.planner.files import writing
from meshloom.planner.pipeline.simulator import Simulation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OPERATIONS = {
    "F": ("forward", "#0072b2"),
    "B": ("backward", "#d55e00"),
    "I": ("input gradient", "#e69f00"),
    "W": ("weight gradient", "#009e73"),
}
_MOST_LABELS = 100
"""Operations per stage that can still be numbered legibly."""


def check_picture(path: str | Path) -> None:
    """Refuse, before any long work, a picture that cannot be drawn."""
    if Path(path).suffix.lower() not in (".svg", ".png"):
        raise PlanError(f"Cannot draw {path}: the name must end in .svg or .png.")
    if find_spec("matplotlib") is None:
        raise missing_package("matplotlib", "Drawing", "pictures")


def draw(result: Simulation | Estimate, path: str | Path, limit: float | None = None) -> None:
    """Draw the timeline beside each stage's peak memory. A simulation's `limit` is in its units."""
    check_picture(path)
    from matplotlib.figure import Figure

    if isinstance(result, Estimate):
        simulation = StepTimer(result.job, result.layout, result.cluster).simulation
        memory = {kind: [x[kind] / GIB for x in result.stage_memory] for kind in result.memory}
        limit, units = result.cluster.usable_bytes / GIB, (" (s)", " (GiB)")
    else:
        simulation, memory, units = result, _simulated_memory(result), ("", "")
    stages = simulation.schedule.stages
    figure = Figure(figsize=(16, 2.2 + min(0.35 * stages, 24)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    _timeline(left, simulation)
    _memory(right, memory, limit)
    ticks = range(0, stages, 1 + stages // 65)
    left.set(xlabel=f"time{units[0]}", ylabel="stage", yticks=ticks, ylim=(stages - 0.5, -0.5))
    right.set(xlabel=f"peak memory{units[1]}")
    figure.legend(loc="outside lower center", ncols=11, frameon=False)
    with writing(path) as target:
        figure.savefig(target, dpi=120)


def _timeline(axes: Axes, simulation: Simulation) -> None:
    schedule, named = simulation.schedule, set()
    for stage, spans in enumerate(simulation.timeline()):
        for kind, (name, colour) in _OPERATIONS.items():
            for chunk, cell in enumerate(schedule.cells_of(stage)):
                bars = [(x.start, x.end - x.start) for x in spans if x.op[:2] == (kind, cell)]
                axes.broken_barh(
                    bars,
                    (stage - 0.42, 0.84),
                    facecolor=colour,
                    alpha=1 - 0.6 * chunk / schedule.chunks,
                    edgecolor="white",
                    linewidth=min(0.5, 50 / len(spans)),
                    label=name if bars and kind not in named else None,
                )
                named |= {kind} if bars else set()
        for span in spans if len(spans) <= _MOST_LABELS else ():
            if span.end - span.start > simulation.step_time / 130:
                middle, number = (span.start + span.end) / 2, str(span.op.micro_batch)
                axes.text(middle, stage, number, ha="center", va="center", size=7, color="white")
    busy = simulation.breakdown["work"] + simulation.breakdown["recompute"]
    idle = 1 - busy / simulation.step_time if simulation.step_time else 0
    paler = "; later chunks are paler" * (schedule.chunks > 1)
    name = schedule.name if schedule.stages > 1 else "no pipeline"
    title = f"{name}, {schedule.micro_batches} micro-batch(es): {idle:.1%} idle{paler}"
    axes.set(title=title, xlim=(0, simulation.step_time or 1))


def _memory(axes: Axes, memory: dict[str, list[float]], limit: float | None) -> None:
    colours = ("#332288", "#88ccee", "#44aa99", "#ddcc77", "#cc6677", "#999999")
    start: Sequence[float] = [0.0] * len(next(iter(memory.values())))
    for (kind, sizes), colour in zip(memory.items(), colours, strict=False):
        if any(sizes):
            axes.barh(range(len(sizes)), sizes, left=start, label=kind, color=colour)
        start = [a + b for a, b in zip(start, sizes, strict=True)]
    if limit is not None:
        axes.axvline(limit, color="black", linestyle="--", label="limit")


def _simulated_memory(simulation: Simulation) -> dict[str, list[float]]:
    schedule, cells = simulation.schedule, simulation.cells
    fixed = [sum(cells[c].fixed for c in schedule.cells_of(s)) for s in range(schedule.stages)]
    kept = [peak - x for peak, x in zip(simulation.peak_memory, fixed, strict=True)]
    return {"fixed": fixed, "activations": kept}
