"""Step time, bubble and memory of a pipeline, from its order of operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshloom.planner.errors import PlanError
from meshloom.planner.pipeline.graph import SHARES, Floats, graph_of
from meshloom.planner.pipeline.occupancy import in_flight
from meshloom.planner.pipeline.schedules import Op, Schedule


class Cell(NamedTuple):
    """What one part of the model costs per micro-batch, in any one unit of time and of memory."""

    forward: float
    backward: float
    """The whole backward pass, with `weight` and `recompute`."""
    weight: float = 0.0
    """The part of `backward` that forms weight gradients, which some schedules put off."""
    recompute: float = 0.0
    kept: float = 0.0
    """Memory held from a micro-batch's forward to its backward."""
    fixed: float = 0.0
    """Memory held all the time."""


class Span(NamedTuple):
    """An operation on the timeline."""

    op: Op
    start: float
    end: float
    memory: float
    """The stage's memory while the operation runs."""


@dataclass(frozen=True)
class Simulation:
    """One step of a pipeline. Make it with `simulate`."""

    schedule: Schedule
    cells: tuple[Cell, ...]
    transfer: float

    @cached_property
    def step_time(self) -> float:
        return graph_of(self.schedule).step_time(self._times, self.transfer)

    @cached_property
    def peak_memory(self) -> list[float]:
        """The most memory that each stage holds."""
        peaks = []
        for stage in range(self.schedule.stages):
            cells = [self.cells[cell] for cell in self.schedule.cells_of(stage)]
            kept = in_flight(self.schedule, stage) @ np.array([cell.kept for cell in cells])
            peaks.append(sum(cell.fixed for cell in cells) + float(kept.max()))
        return peaks

    @cached_property
    def breakdown(self) -> dict[str, float]:
        """The mean stage's step time by cause; the parts add up to `step_time`.

        `work` and `recompute` are busy time. The rest is the bubble: `schedule` would remain with
        equal cells and free transfers, `imbalance` and `communication` come on top.
        """
        graph = graph_of(self.schedule)
        repeats = self.schedule.micro_batches / self.schedule.stages
        busy = repeats * sum(cell.forward + cell.backward for cell in self.cells)
        recompute = repeats * sum(cell.recompute for cell in self.cells)
        local = graph.step_time(self._times) if self.transfer else self.step_time
        equal = np.tile(self._times.mean(axis=0), (len(self.cells), 1))
        even = max(busy, min(local, graph.step_time(equal)))
        return {
            "work": busy - recompute,
            "recompute": recompute,
            "schedule": even - busy,
            "imbalance": max(0.0, local - even),
            "communication": self.step_time - local,
        }

    def timeline(self) -> list[list[Span]]:
        """Return each stage's operations with their times."""
        graph = graph_of(self.schedule)
        durations = (self._times @ SHARES.T).ravel().tolist()
        ends = graph.ends(self._times, self.transfer)[1:]
        stages = range(self.schedule.stages)
        held = [sum(self.cells[c].fixed for c in self.schedule.cells_of(s)) for s in stages]
        spans: list[list[Span]] = [[] for _ in stages]
        for op, stage, edge, end in zip(graph.ops, graph.stage, graph.edges, ends, strict=True):
            held[stage] += self.cells[op.cell].kept * (op.kind == "F")
            spans[stage].append(Span(op, end - durations[edge[3]], end, held[stage]))
            held[stage] -= self.cells[op.cell].kept * (op.kind in "BW")
        return spans

    @cached_property
    def _times(self) -> Floats:
        return np.array([cell[:3] for cell in self.cells], dtype=np.float64)


def simulate(schedule: Schedule, cells: Sequence[Cell], transfer: float = 0.0) -> Simulation:
    """Simulate one step. `cells` are in model order; `transfer` is one send between stages."""
    if len(cells) != schedule.cells:
        raise PlanError(
            f"{schedule.stages} stages of {schedule.chunks} chunk(s) need {schedule.cells} cells, "
            f"not {len(cells)}."
        )
    return Simulation(schedule, tuple(cells), transfer)
