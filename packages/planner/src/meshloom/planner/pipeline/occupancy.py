"""What a stage holds over a step. This follows from the order alone, whatever the times."""

import itertools
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshloom.planner.pipeline.graph import Floats
from meshloom.planner.pipeline.schedules import Schedule


class Moment(NamedTuple):
    """The start of a backward operation on a stage. The tuples are by chunk."""

    chunk: int
    kind: str
    held: tuple[int, ...]
    """Micro-batches whose activations are held: from their forward to their weight gradient."""
    waiting: tuple[int, ...]
    """Those among them that only wait for their weight gradient."""
    graded: tuple[int, ...]
    """1 once the chunk's weights have a gradient."""


def until_it_repeats(name: str, stages: int, micro_batches: int) -> int:
    """Return micro-batches enough to reach every peak: four rounds, unless all are held at once."""
    rounds = micro_batches // stages
    return micro_batches if name == "gpipe" or rounds <= 4 else 4 * (micro_batches // rounds)


@lru_cache(maxsize=16384)
def fullest_moments(
    schedule: Schedule, stage: int, whole: tuple[int, ...] = ()
) -> tuple[Moment, ...]:
    """Return the moments at which a stage's memory can peak: no other holds more of everything.

    The cells in `whole` form their weights' gradient together with their input's.
    """
    if schedule.name == "gpipe" and schedule.micro_batches > 1:
        count = schedule.micro_batches
        return Moment(0, "B", (count,), (0,), (0,)), Moment(0, "B", (count - 1,), (0,), (1,))
    enough = until_it_repeats(schedule.name, schedule.stages, schedule.micro_batches)
    if enough < schedule.micro_batches:
        return fullest_moments(replace(schedule, micro_batches=enough), stage, whole)
    chunk_of = {cell: chunk for chunk, cell in enumerate(schedule.cells_of(stage))}
    held, waiting, graded = ([0] * schedule.chunks for _ in range(3))
    moments = set()
    for op in schedule.order(stage):
        chunk, is_whole = chunk_of[op.cell], op.cell in whole
        if is_whole and op.kind == "W":
            continue
        kind = "B" if is_whole and op.kind == "I" else op.kind
        if kind != "F":
            moments.add(Moment(chunk, kind, tuple(held), tuple(waiting), tuple(graded)))
        held[chunk] += {"F": 1, "I": 0}.get(kind, -1)
        waiting[chunk] += {"I": 1, "W": -1}.get(kind, 0)
        graded[chunk] |= kind in "BW"
    peaks: list[Moment] = []
    for _, group in itertools.groupby(sorted(moments), key=lambda moment: moment[:2]):
        alike = list(group)
        peaks += itertools.compress(alike, _uncovered(np.array([sum(x[2:], ()) for x in alike])))
    return tuple(peaks)


def _uncovered(rows: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Mark the rows, all different, of which no other is at least as large everywhere."""
    alone: NDArray[np.bool_] = (rows[:, None] <= rows).all(axis=2).sum(axis=1) == 1
    return alone


@lru_cache(maxsize=4096)
def in_flight(schedule: Schedule, stage: int) -> Floats:
    """Return the micro-batches held, as [moment that can be the peak of activations, chunk]."""
    held = np.unique([moment.held for moment in fullest_moments(schedule, stage)], axis=0)
    return held[_uncovered(held)].astype(np.float64)
