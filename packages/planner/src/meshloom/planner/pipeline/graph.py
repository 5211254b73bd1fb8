"""A schedule's operations as a dependency graph: the step time is its longest path."""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from meshloom.planner.pipeline.schedules import Op, Schedule

Floats = NDArray[np.float64]

KINDS = "FBIW"
SHARES = np.array([[1.0, 0, 0], [0, 1, 0], [0, 1, -1], [0, 0, 1]])
"""Each kind's duration in terms of a cell's times: forward, backward, and W's part of backward."""


class Graph:
    """Operations in an order that respects their dependencies.

    Each waits for the one before it on its stage and for its input. Nodes count from 1; node 0 is
    the start of the step. `times` is always an array [cell, (forward, backward, weight)].
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.ops: list[Op] = []
        self.stage: list[int] = []
        self.edges: list[tuple[int, int, bool, int]] = []
        """Per operation: previous node, input node, whether the input is sent, duration's slot."""
        latest = [0] * schedule.stages
        for stage, op, source in _in_dependency_order(schedule):
            sent = source > 0 and self.stage[source - 1] != stage
            slot = len(KINDS) * op.cell + KINDS.index(op.kind)
            self.edges.append((latest[stage], source, sent, slot))
            self.ops.append(op)
            self.stage.append(stage)
            latest[stage] = len(self.ops)
        self.last = latest

    def ends(self, times: Floats, transfer: float = 0.0) -> list[float]:
        """Return the time at which each node ends."""
        durations = (times @ SHARES.T).ravel().tolist()
        ends = [0.0]
        for previous, source, sent, slot in self.edges:
            free, ready = ends[previous], ends[source] + transfer if sent else ends[source]
            ends.append((free if free > ready else ready) + durations[slot])
        return ends

    def step_time(self, times: Floats, transfer: float = 0.0) -> float:
        return max(self.ends(times, transfer))

    def critical_path(self, times: Floats, transfer: float = 0.0) -> tuple[Floats, float]:
        """Return the longest path as (visits, delay): its length is sum(visits * times) + delay."""
        ends = self.ends(times, transfer)
        node = max(self.last, key=ends.__getitem__)
        slots, delay = [], 0.0
        while node:
            previous, source, sent, slot = self.edges[node - 1]
            slots.append(slot)
            waited = ends[source] + transfer * sent > ends[previous]
            delay += transfer * (sent and waited)
            node = source if waited else previous
        counts = np.bincount(slots, minlength=len(KINDS) * self.schedule.cells)
        return counts.reshape(-1, len(KINDS)) @ SHARES, delay


def _in_dependency_order(schedule: Schedule) -> Iterator[tuple[int, Op, int]]:
    """Yield (stage, operation, node of its input)."""
    queues = [deque(schedule.order(stage)) for stage in range(schedule.stages)]
    nodes: dict[tuple[str, int, int] | None, int] = {None: 0}
    while any(queues):
        before = len(nodes)
        for stage, queue in enumerate(queues):
            while queue and (source := _input_of(queue[0], schedule.cells)) in nodes:
                op = queue.popleft()
                nodes["B" if op.kind == "I" else op.kind, op.cell, op.micro_batch] = len(nodes)
                yield stage, op, nodes[source]
        assert len(nodes) > before, f"{schedule} deadlocks"


def _input_of(op: Op, cells: int) -> tuple[str, int, int] | None:
    if op.kind == "F":
        return ("F", op.cell - 1, op.micro_batch) if op.cell else None
    if op.kind == "W":
        return "B", op.cell, op.micro_batch
    if op.cell == cells - 1:
        return "F", op.cell, op.micro_batch
    return "B", op.cell + 1, op.micro_batch


@lru_cache(maxsize=32)
def graph_of(schedule: Schedule) -> Graph:
    return Graph(schedule)
