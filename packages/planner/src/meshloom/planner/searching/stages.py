"""Fill in a layout's `stages`: the balancer, fed by the cost model."""

from dataclasses import replace

import numpy as np

from meshloom.planner.balancing.problem import KINDS, BalancingProblem, Counts, Layer, Option
from meshloom.planner.balancing.solver import proportional_sizes
from meshloom.planner.balancing.tabu import TabuSearch
from meshloom.planner.cost.cluster import Cluster
from meshloom.planner.cost.job import Job, Layout, Recompute
from meshloom.planner.cost.memory import PeakMemory
from meshloom.planner.cost.module_memory import ModuleMemory, ModuleSizer
from meshloom.planner.cost.module_time import ModuleTime
from meshloom.planner.cost.step_time import StepTimer, schedule_of
from meshloom.planner.pipeline.simulator import Cell

_KIND: dict[Recompute, str] = {"full": "FULL", "selective": "SLCT", "none": "NONE"}
_PATIENCE = 25
_TURNS = 6
_OPERATIONS = 12_000
"""The balancer sees a step cut to about this size: more micro-batches only repeat its middle."""


def cut_by_time(step: StepTimer, recompute: Recompute) -> Layout:
    """Return the step's layout with cells of about equal time, and one kind of recompute."""
    each = [sum(step.blocks[index][recompute][:2]) for index in step.job.model.layers]
    cells = step.layout.pp * step.layout.interleave
    sizes = proportional_sizes(each, sum(step.first[:2]), sum(step.last[:2]), cells)
    return replace(step.layout, stages=tuple((recompute,) * size for size in sizes.tolist()))


def balance_stages(
    job: Job, layout: Layout, cluster: Cluster, kinds: tuple[Recompute, ...]
) -> Layout:
    """Place the layers and choose each one's recompute from `kinds`, the last the smallest.

    The result needs the least memory found where nothing fits.
    """
    step, parts = StepTimer(job, layout, cluster), ModuleSizer(job, layout, cluster)
    problem = _problem(step, parts, cluster.usable_bytes, kinds)
    start = cut_by_time(step, kinds[-1])
    placement = problem.place(np.array([len(cell) for cell in start.cells(0)]))
    counts = problem.empty()
    counts[:, KINDS.index(_KIND[kinds[-1]])] = placement
    limit, reserved, tried = cluster.usable_bytes, np.full(layout.pp, -np.inf), []
    # The balancer's memory is a sum over layers. What the true peak adds to that sum depends on the
    # plan, so it is reserved and the plan made again; after a few turns the reserve only grows.
    for turn in range(_TURNS):
        balanced, simulation = replace(layout, stages=_stages(counts)), problem.simulate(counts)
        peaks = np.array([sum(x.values()) for x in PeakMemory(job, balanced, cluster).stages()])
        tried.append((max(0.0, peaks.max() - limit), simulation.step_time, balanced))
        missed = peaks - simulation.peak_memory + 1
        settled = turn > 2 or (missed > reserved - limit / 100).all()
        if turn and settled and (peaks.max() <= limit or (missed <= reserved).all()):
            break
        reserved = missed if turn < 2 else np.maximum(reserved, missed)
        search = TabuSearch(replace(problem, reserved=tuple(reserved.tolist())), counts.sum(axis=1))
        search.run(_PATIENCE if layout.pp > 1 else 0)
        counts = search.counts()
    return min(tried, key=lambda plan: plan[:2])[2]


def _problem(
    step: StepTimer, parts: ModuleSizer, limit: float, kinds: tuple[Recompute, ...]
) -> BalancingProblem:
    layers = []
    for index, (block, times) in enumerate(zip(step.job.model.blocks, step.blocks, strict=True)):
        cells = {kind: _cell(times[kind], [(1, parts.block(index, kind))]) for kind in kinds}
        options = {_KIND[kind]: Option(cell.backward, cell.kept) for kind, cell in cells.items()}
        cell = cells[kinds[0]]
        layers.append(
            Layer(str(index), block.count, cell.forward, cell.fixed, options, cell.weight)
        )
    stages, count = step.layout.pp, step.batch.micro_batches
    if step.layout.schedule != "gpipe":
        rounds = max(4, _OPERATIONS // (2 * stages**2 * step.layout.interleave))
        count = min(count, rounds * stages)
    head, tail = _cell(step.first, parts.first), _cell(step.last, [(1, parts.last)])
    return BalancingProblem(
        schedule_of(step.layout, count), tuple(layers), head, tail, limit, step.send
    )


def _cell(times: ModuleTime, parts: list[tuple[int, ModuleMemory]]) -> Cell:
    kept = sum(count * float(part.kept.sum()) for count, part in parts)
    fixed = sum(count * float((part.fixed + part.gradients).sum()) for count, part in parts)
    return Cell(*times[:4], kept, fixed)


def _stages(counts: Counts) -> tuple[tuple[Recompute, ...], ...]:
    """Recomputed layers come first in a cell: by their backward, later ones have freed memory."""
    return tuple(
        tuple(
            kind
            for layer in cell
            for kind, name in _KIND.items()
            for _ in range(layer[KINDS.index(name)])
        )
        for cell in counts.transpose(2, 0, 1).tolist()
    )
