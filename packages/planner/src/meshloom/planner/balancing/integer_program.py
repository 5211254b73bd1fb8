"""Balancing as an integer program, written in PuLP and solved by HiGHS.

The program is exact: it has an end time for every operation and the simulator's memory rows. So
its bound is a true lower bound, and its optimum is the best plan. This is the only module that
imports PuLP; it reads the outcome from HiGHS itself, since PuLP 3 and 4 report it differently.
"""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

from meshloom.planner.balancing.problem import KINDS, BalancingProblem, Counts
from meshloom.planner.errors import missing_package
from meshloom.planner.files import writing
from meshloom.planner.pipeline.graph import KINDS as OPERATIONS, SHARES, graph_of
from meshloom.planner.pipeline.occupancy import in_flight

MAX_TIMED_OPERATIONS = 12_000
"""Past this, a solver cannot finish even the first relaxation in seconds."""


class Solution(NamedTuple):
    """The result of solving an `IntegerProgram`."""

    counts: Counts | None
    """The best assignment found, if any."""
    bound: float
    """No assignment has a lower objective; infinite when there is no assignment."""


def require_solver() -> Any:
    """Return the `pulp` module, or say what to install."""
    try:
        import pulp
    except ImportError:
        raise missing_package("pulp", "Balancing", "solver") from None
    if not pulp.HiGHS().available():
        raise missing_package("highspy", "Balancing", "solver")
    return pulp


class IntegerProgram:
    """A balancing problem as linear constraints. Call one `minimise_` method, then `solve`."""

    def __init__(self, problem: BalancingProblem) -> None:
        self.problem, self.pulp = problem, require_solver()
        self.model = self.pulp.LpProblem("pipeline_balance", self.pulp.LpMinimize)
        self.cells = range(problem.schedule.cells)
        self.counts = {
            (index, KINDS.index(kind), cell): self.model.add_variable(
                f"layers_{index}_{kind}_{cell}", 0, layer.count, "Integer"
            )
            for index, layer in enumerate(problem.layers)
            for kind in layer.options
            for cell in self.cells
        }
        self._place_every_layer_in_order()

    def minimise_memory(self) -> IntegerProgram:
        peak = self.model.add_variable("peak_memory", 0)
        self._limit_memory(peak)
        self.model.setObjective(1 * peak)
        return self

    def minimise_time(self, every_operation: bool = True) -> IntegerProgram:
        """Without `every_operation`, only each stage's wait and own work bound the step."""
        step = self.model.add_variable("step_time", 0)
        self._limit_memory(self.problem.memory)
        durations = [self._durations(cell) for cell in self.cells]
        if every_operation:
            self._time_operations(step, list(itertools.chain(*durations)))
        else:
            self._time_stages(step, durations)
        self.model.setObjective(1 * step)
        return self

    def write(self, path: str | Path) -> None:
        with writing(path) as target:
            self.model.writeLP(str(target))

    def solve(self, seconds: float) -> Solution:
        self.model.solve(self.pulp.HiGHS(msg=False, timeLimit=seconds, gapRel=0))
        highs = self.model.solverModel
        if highs.getModelStatus().name == "kInfeasible":
            return Solution(None, math.inf)
        info = highs.getInfo()
        bound = info.mip_dual_bound if math.isfinite(info.mip_dual_bound) else 0.0
        if not math.isfinite(info.objective_function_value) or not info.primal_solution_status:
            return Solution(None, bound)
        counts = self.problem.empty()
        for index, variable in self.counts.items():
            counts[index] = round(variable.value())
        return Solution(counts, bound)

    def _placed(self, layer: int, cell: int) -> Any:
        kinds = self.problem.layers[layer].options
        return self.pulp.lpSum(self.counts[layer, KINDS.index(kind), cell] for kind in kinds)

    def _total(self, cell: int, per_layer: Any, constant: Any) -> Any:
        """Sum a cost, given as [layer, kind], over a cell."""
        return float(constant) + self.pulp.lpSum(
            float(per_layer[index, k]) * self.counts[index, k, cell]
            for index, layer in enumerate(self.problem.layers)
            for k in map(KINDS.index, layer.options)
        )

    def _place_every_layer_in_order(self) -> None:
        layers = self.problem.layers
        for index, layer in enumerate(layers):
            self.model += self.pulp.lpSum(self._placed(index, c) for c in self.cells) == layer.count
        for cell in self.cells[1:-1]:
            self.model += self.pulp.lpSum(self._placed(i, cell) for i in range(len(layers))) >= 1
        for index, (earlier, later) in enumerate(itertools.pairwise(layers)):
            for cell in self.cells[:-1]:
                # Once the later kind has begun, the earlier one has ended.
                begun = self.model.add_variable(f"begun_{index + 1}_{cell}", 0, 1, "Integer")
                so_far = self.pulp.lpSum(self._placed(index + 1, c) for c in self.cells[: cell + 1])
                to_come = self.pulp.lpSum(self._placed(index, c) for c in self.cells[cell + 1 :])
                self.model += so_far <= later.count * begun
                self.model += to_come <= earlier.count * (1 - begun)

    def _limit_memory(self, limit: Any) -> None:
        schedule, costs, ends = self.problem.schedule, self.problem.costs, self.problem.ends
        for stage in range(schedule.stages):
            for held in in_flight(schedule, stage):
                memory = self.pulp.lpSum(
                    self._total(cell, costs[..., 4:] @ (n, 1), ends[cell, 4:] @ (n, 1))
                    for cell, n in zip(schedule.cells_of(stage), held, strict=True)
                )
                self.model += memory <= limit

    def _durations(self, cell: int) -> list[Any]:
        """Return a variable for each kind of operation, which keeps the many time rows short."""
        variables = []
        for kind, share in zip(OPERATIONS, SHARES, strict=True):
            variable = self.model.add_variable(f"duration_{kind}_{cell}", 0)
            per_layer, ends = self.problem.costs[..., :3] @ share, self.problem.ends[cell, :3]
            self.model += variable == self._total(cell, per_layer, ends @ share)
            variables.append(variable)
        return variables

    def _time_operations(self, step: Any, durations: list[Any]) -> None:
        graph = graph_of(self.problem.schedule)
        ends: list[Any] = [0]
        for op, (previous, source, sent, slot) in zip(graph.ops, graph.edges, strict=True):
            end = self.model.add_variable(f"end_{op.kind}_{op.cell}_{op.micro_batch}", 0)
            self.model += end >= durations[slot] + ends[previous]
            if sent:
                self.model += end >= durations[slot] + ends[source] + self.problem.transfer
            ends.append(end)
        for node in graph.last:
            self.model += step >= ends[node]

    def _time_stages(self, step: Any, durations: list[list[Any]]) -> None:
        schedule = self.problem.schedule
        for stage in range(schedule.stages):
            work = self.pulp.lpSum(d for c in schedule.cells_of(stage) for d in durations[c][:2])
            # The first forward must reach the stage. Its last backward must then reach the first
            # stage, unless the schedule has put off work that the stage can do meanwhile.
            drains = schedule.order(stage)[-1][:2] == ("B", stage)
            wait = self.pulp.lpSum(d for cell in durations[:stage] for d in cell[: 1 + drains])
            self.model += step >= schedule.micro_batches * work + wait
