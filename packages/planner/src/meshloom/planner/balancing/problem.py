"""The balancing problem, and what makes an assignment valid."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshloom.planner.errors import PlanError, unknown
from meshloom.planner.files import validate
from meshloom.planner.pipeline.graph import Floats
from meshloom.planner.pipeline.schedules import Schedule
from meshloom.planner.pipeline.simulator import Cell, Simulation, simulate

KINDS = ("NONE", "SLCT", "COMM", "BOTH", "FULL")
MAX_LAYERS = 4096

Counts = NDArray[np.int64]
"""Numbers of layers: [layer, kind, cell] for an assignment, [layer, cell] for a placement."""
Assignment = dict[str, dict[str, list[list[int]]]]
"""Numbers of layers as users see them: [layer name][kind][chunk][stage]."""


class Option(NamedTuple):
    """A layer's backward time and kept memory under one kind of recompute."""

    backward: float
    kept: float


@dataclass(frozen=True)
class Layer:
    """A run of equal layers; the costs are those of one layer and one micro-batch."""

    name: str
    count: int
    forward: float
    fixed: float
    options: Mapping[str, Option]
    """By kind of recompute, one of `KINDS`."""
    weight: float = 0.0

    def cell(self, kind: str) -> Cell:
        backward, kept = self.options[kind]
        plain = self.options.get("NONE", min(self.options.values())).backward
        return Cell(self.forward, backward, self.weight, max(0, backward - plain), kept, self.fixed)


@dataclass(frozen=True)
class BalancingProblem:
    """Layers to place, in order, between a head in the first cell and a tail in the last."""

    schedule: Schedule
    layers: tuple[Layer, ...]
    head: Cell
    tail: Cell
    memory: float
    """The limit for each stage."""
    transfer: float = 0.0
    reserved: tuple[float, ...] = ()
    """For each stage, memory that is taken whatever it holds."""

    def __post_init__(self) -> None:
        total = sum(layer.count for layer in self.layers)
        if not 0 < self.memory < float("inf"):
            raise PlanError(f"The memory limit must be a positive number, not {self.memory}.")
        if total > MAX_LAYERS:
            raise PlanError(f"{total:,} layers are more than the {MAX_LAYERS:,} that are handled.")
        if total < max(1, self.schedule.cells - 2):
            raise PlanError(
                f"{total} body layers cannot fill {self.schedule.stages} stages of "
                f"{self.schedule.chunks} chunk(s): every cell but the first and the last needs "
                "one. Use fewer stages or less interleaving."
            )

    @cached_property
    def costs(self) -> Floats:
        """One layer's `Cell`, as [layer, kind, field]; zero where the kind is not on offer."""
        costs = np.zeros((len(self.layers), len(KINDS), len(Cell._fields)))
        for index, layer in enumerate(self.layers):
            for kind in layer.options:
                costs[index, KINDS.index(kind)] = layer.cell(kind)
        return costs

    @cached_property
    def ends(self) -> Floats:
        """What each cell costs without body layers, as [cell, field]."""
        ends = np.zeros((self.schedule.cells, len(Cell._fields)))
        ends[0] += self.head
        ends[-1] += self.tail
        ends[: len(self.reserved), -1] += self.reserved
        return ends

    def empty(self) -> Counts:
        return np.zeros((len(self.layers), len(KINDS), self.schedule.cells), dtype=np.int64)

    def simulate(self, counts: Counts) -> Simulation:
        cells = self.ends + np.einsum("lkc,lkf->cf", counts, self.costs)
        return simulate(self.schedule, [Cell(*cell) for cell in cells.tolist()], self.transfer)

    def fits(self, simulation: Simulation) -> bool:
        return max(simulation.peak_memory) <= self.memory * (1 + 1e-12)

    def place(self, sizes: Counts) -> Counts:
        """Return the placement that fills the cells in order with `sizes` layers each."""
        layers = np.repeat(np.arange(len(self.layers)), [layer.count for layer in self.layers])
        placement = np.zeros((len(self.layers), len(sizes)), dtype=np.int64)
        np.add.at(placement, (layers, np.repeat(np.arange(len(sizes)), sizes)), 1)
        return placement

    def fault(self, placement: Counts) -> str | None:
        """Say how a placement loses layers, reorders them or leaves a cell empty, if it does."""
        for layer, placed in zip(self.layers, placement.sum(axis=1), strict=True):
            if placed != layer.count:
                return f"it places {placed} of the {layer.count} layers of {layer.name!r}"
        sizes = placement.sum(axis=0)
        if not sizes[1:-1].all():
            return "a cell other than the first and the last holds no layer"
        if (self.place(sizes) != placement).any():
            return "it changes the order of the layers"
        return None

    def to_assignment(self, counts: Counts) -> Assignment:
        grid = self._grid
        return {
            layer.name: {kind: counts[index, k][grid].tolist() for k, kind in enumerate(KINDS)}
            for index, layer in enumerate(self.layers)
        }

    def from_assignment(self, assignment: object) -> Counts:
        """Check a user's assignment, whose kinds may be left out where they are all zero."""
        counts = self.empty()
        names = [layer.name for layer in self.layers]
        for name, kinds in validate(Assignment, assignment, "The assignment").items():
            if name not in names:
                raise unknown("layer", name, names)
            for kind, grid in kinds.items():
                self._check_grid(self.layers[names.index(name)], kind, grid)
                counts[names.index(name), KINDS.index(kind)][self._grid] = grid
        if fault := self.fault(counts.sum(axis=1)):
            raise PlanError(f"The assignment is not valid: {fault}.")
        return counts

    def _check_grid(self, layer: Layer, kind: str, grid: list[list[int]]) -> None:
        chunks, stages = self._grid.shape
        if kind not in KINDS:
            raise unknown("kind of recompute", kind, KINDS)
        shaped = [len(row) for row in grid] == [stages] * chunks
        if not shaped or not all(0 <= n <= layer.count for row in grid for n in row):
            raise PlanError(
                f"{kind} of {layer.name!r} must be {chunks} list(s) of {stages} layer counts, "
                f"each from 0 to {layer.count}."
            )
        if kind not in layer.options and any(map(any, grid)):
            raise PlanError(f"{layer.name!r} offers {', '.join(layer.options)}, but not {kind}.")

    @cached_property
    def _grid(self) -> Counts:
        """The cell at each [chunk, stage]."""
        return np.array([self.schedule.cells_of(s) for s in range(self.schedule.stages)]).T
