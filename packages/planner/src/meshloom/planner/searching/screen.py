"""Rough estimates that let the search skip most layouts without simulating them."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from meshloom.planner.cost.cluster import Cluster
from meshloom.planner.cost.job import Job, Layout, teacher_of
from meshloom.planner.cost.memory import PeakMemory
from meshloom.planner.cost.module_memory import ModuleSizer
from meshloom.planner.cost.step_time import StepTimer, contents
from meshloom.planner.searching.space import Pins, recompute_kinds
from meshloom.planner.searching.stages import cut_by_time


class RoughEstimate(NamedTuple):
    """A layout's time with just enough recompute to fit, and the least memory that it can need."""

    time: float
    memory: float
    layout: Layout


def state_bytes(job: Job, layout: Layout, cluster: Cluster) -> float:
    """Bytes of weights, gradients and optimizer state on the mean device: no plan needs less."""
    parts, layers = ModuleSizer(job, layout, cluster), Counter(job.model.layers)
    own = sum(count * parts.states(index) for index, count in layers.items()) / layout.pp
    teacher = teacher_of(job, layout)
    return own + (state_bytes(*teacher, cluster) if teacher else 0)


def best_case(job: Job, layout: Layout, cluster: Cluster, pins: Pins) -> float:
    """The step time with perfect balance, no bubble and no more recompute than is pinned."""
    step = StepTimer(job, layout, cluster)
    blocks = zip(job.model.blocks, step.blocks, strict=True)
    body = sum(block.count * sum(times[pins.recompute or "none"][:2]) for block, times in blocks)
    each = (body + sum(step.first[:2]) + sum(step.last[:2])) / layout.pp
    return step.batch.micro_batches * each + step.outside


def rough_estimate(
    job: Job, layout: Layout, cluster: Cluster, pins: Pins, bar: float = math.inf
) -> RoughEstimate:
    """Price a layout under each uniform recompute, and mix them as the balancer could.

    One that is slower than `bar` whatever its memory is returned with its memory as 0.
    """
    step, memory = StepTimer(job, layout, cluster), PeakMemory(job, layout, cluster)
    points: list[tuple[float, Layout]] = []
    for kind in recompute_kinds(layout, pins):
        cut = replace(layout, stages=pins.stages) if pins.stages else cut_by_time(step, kind)
        if not points and (time := step.with_stages(cut).rough_time()) > bar:
            return RoughEstimate(time, 0.0, cut)
        cells = contents(job, cut)
        ends = {0, min(1, layout.pp - 1), layout.pp - 1}
        points.append((max(float(memory.peak(s, cells).sum()) for s in ends), cut))
        if points[-1][0] <= cluster.usable_bytes or pins.stages:
            break
    least, cut = min(points, key=lambda point: point[0])
    if least > cluster.usable_bytes:
        return RoughEstimate(math.inf, least, cut)
    timed = [(size, step.with_stages(cut).rough_time()) for size, cut in points]
    mixes = [
        fast + (slow - fast) * (large - cluster.usable_bytes) / (large - small)
        for (large, fast), (small, slow) in itertools.product(timed[:-1], timed[-1:])
    ]
    return RoughEstimate(min(mixes, default=timed[0][1]), least, cut)
