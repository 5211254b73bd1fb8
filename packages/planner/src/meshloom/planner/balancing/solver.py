"""Balancing from start to end: integer program, search, and a last check by simulation."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshloom.planner.balancing.integer_program import (
    MAX_TIMED_OPERATIONS,
    IntegerProgram,
    Solution,
)
from meshloom.planner.balancing.problem import KINDS, Assignment, BalancingProblem, Counts
from meshloom.planner.balancing.tabu import TabuSearch
from meshloom.planner.errors import PlanError
from meshloom.planner.pipeline.graph import graph_of
from meshloom.planner.pipeline.simulator import Simulation

_PROGRAM_SHARE = 0.2
_PATIENCE_PER_CELL = 250


@dataclass(frozen=True)
class ScoredAssignment:
    """An assignment with its simulation."""

    assignment: Assignment
    simulation: Simulation
    fits: bool

    def to_dict(self) -> dict[str, Any]:
        return {
            "step_time": self.simulation.step_time,
            "peak_memory_mb": self.simulation.peak_memory,
            "fits": self.fits,
            "time_by_cause": self.simulation.breakdown,
            "assignment": self.assignment,
        }


class BalanceResult(NamedTuple):
    """The best assignment that `balance` found, and a bound on how good any can be."""

    best: ScoredAssignment
    lower_bound: float
    """A step time that no plan beats."""


def score(problem: BalancingProblem, assignment: object) -> ScoredAssignment:
    """Check and simulate an assignment of your own. This needs no solver."""
    return _scored(problem, problem.from_assignment(assignment))


def score_even_split(problem: BalancingProblem) -> ScoredAssignment:
    return _scored(problem, _even_split(problem))


def balance(
    problem: BalancingProblem,
    time_limit: float = 20.0,
    write_lp: str | Path | None = None,
    start: Assignment | None = None,
) -> BalanceResult:
    """Find the fastest assignment that fits, in about `time_limit` seconds at most.

    It stops sooner when the plan is proven best or the search finds nothing more. The result is
    never slower than the even split or than `start`, where those fit.
    """
    if not 0 < time_limit < math.inf:
        raise PlanError(f"The time limit must be a positive number of seconds, not {time_limit}.")
    deadline = time.monotonic() + time_limit
    seconds = _PROGRAM_SHARE * time_limit
    if write_lp is not None:
        IntegerProgram(problem).minimise_time().write(write_lp)
    solutions = _solve_programs(problem, seconds)
    bound = max(solution.bound for solution in solutions)
    if bound == math.inf:
        raise _nothing_fits(problem, seconds)
    plans = [_even_split(problem), *([problem.from_assignment(start)] if start else [])]
    plans += [solution.counts for solution in solutions if solution.counts is not None]
    search = TabuSearch(problem, _start(problem))
    for counts in plans:
        search.restart(counts.sum(axis=1))
    search.restart(search.best_placement)
    search.run(_PATIENCE_PER_CELL * problem.schedule.cells, deadline, target=bound)
    valid = [
        scored
        for counts in [*plans, search.counts()]
        if not problem.fault(counts.sum(axis=1)) and (scored := _scored(problem, counts)).fits
    ]
    if not valid:
        raise _nothing_fits(problem, seconds)
    best = min(valid, key=lambda scored: scored.simulation.step_time)
    proven = best.simulation.step_time <= bound * (1 + 1e-8)
    return BalanceResult(best, best.simulation.step_time if proven else bound)


def _even_split(problem: BalancingProblem) -> Counts:
    """Equal numbers of layers, with the one kind of recompute that is fastest among those that fit.

    Where none fits, it is the kind that needs the least memory.
    """
    total, cells = sum(layer.count for layer in problem.layers), problem.schedule.cells
    sizes = total // cells + (np.arange(cells) < total % cells)
    placement = problem.place(np.roll(sizes, int(total < cells)))
    plans = []
    for kind in KINDS:
        counts = problem.empty()
        for index, layer in enumerate(problem.layers):
            usable = kind if kind in layer.options else min(layer.options, key=KINDS.index)
            counts[index, KINDS.index(usable)] = placement[index]
        simulation = problem.simulate(counts)
        over = 0 if problem.fits(simulation) else max(simulation.peak_memory)
        plans.append((over, simulation.step_time, counts))
    return min(plans, key=lambda plan: plan[:2])[2]


def proportional_sizes(each: Sequence[float], head: float, tail: float, cells: int) -> Counts:
    """Cut layers that take `each` time where the running sum reaches each cell's equal share."""
    times = np.array(each)
    shares = (head + times.sum() + tail) * np.arange(1, cells) / cells
    cuts = np.searchsorted(head + times.cumsum() - times / 2, shares)
    # Push the cuts apart until each inner cell has a layer.
    steps = np.arange(cells - 1)
    cuts = np.minimum(np.maximum.accumulate(cuts - steps), len(each) - (cells - 2)) + steps
    return np.diff(cuts, prepend=0, append=len(each))


def _start(problem: BalancingProblem) -> Counts:
    layers = [layer for layer in problem.layers for _ in range(layer.count)]
    each = [layer.forward + min(layer.options.values()).backward for layer in layers]
    ends = sum(problem.head[:2]), sum(problem.tail[:2])
    return problem.place(proportional_sizes(each, *ends, problem.schedule.cells))


def _solve_programs(problem: BalancingProblem, seconds: float) -> list[Solution]:
    """A small relaxation bounds even the largest case; the exact program proves small ones."""
    solutions = [IntegerProgram(problem).minimise_time(every_operation=False).solve(seconds / 4)]
    if len(graph_of(problem.schedule).ops) <= MAX_TIMED_OPERATIONS:
        solutions.append(IntegerProgram(problem).minimise_time().solve(seconds * 3 / 4))
    return solutions


def _scored(problem: BalancingProblem, counts: Counts) -> ScoredAssignment:
    simulation = problem.simulate(counts)
    return ScoredAssignment(problem.to_assignment(counts), simulation, problem.fits(simulation))


def _nothing_fits(problem: BalancingProblem, seconds: float) -> PlanError:
    counts, bound = IntegerProgram(problem).minimise_memory().solve(max(seconds, 1.0))
    least = max(problem.simulate(counts).peak_memory) if counts is not None else bound
    if least <= problem.memory:
        return PlanError("No plan that fits was found in time. Raise the time limit.")
    return PlanError(
        f"No plan fits in {problem.memory:,.0f} MB: the smallest found needs {math.ceil(least):,} "
        f"MB on its fullest stage, {math.ceil(least - problem.memory):,} MB more. Raise the limit, "
        "add stages, or offer more recompute."
    )
