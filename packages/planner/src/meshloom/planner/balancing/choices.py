"""The ways to recompute a stage's layers that are worth trying: they fit, and waste no time."""

from typing import NamedTuple

import numpy as np

from meshloom.planner.balancing.problem import KINDS, BalancingProblem, Counts
from meshloom.planner.pipeline.graph import Floats
from meshloom.planner.pipeline.occupancy import in_flight

Load = tuple[tuple[int, ...], ...]
"""The layers on one stage: a count for each [chunk][layer]."""

_MAX_FRONTIER = 1024
_MAX_COMBINATIONS = 1500
_MAX_CHOICES = 16


class _Frontier(NamedTuple):
    """The mixes of recompute kinds in one cell, from least memory to least time."""

    kept: Floats
    backward: Floats
    mixes: Counts
    """[mix, layer, kind]"""


class Choices(NamedTuple):
    """The ways to recompute one stage's layers that are worth trying."""

    times: Floats
    """[candidate, chunk, (forward, backward, weight)]"""
    picks: Counts
    """[candidate, chunk]: which mix of that chunk's frontier."""
    excess: float
    """Memory over the limit. If there is any, the one candidate is the smallest."""


class ChoiceTable:
    """A cache of each stage's `Choices`, computed on first use."""

    def __init__(self, problem: BalancingProblem) -> None:
        self.problem = problem
        types = len(problem.layers)
        nothing = np.zeros((1, types, len(KINDS)), dtype=np.int64)
        self._frontiers = {(0,) * types: _Frontier(np.zeros(1), np.zeros(1), nothing)}
        self._choices: dict[tuple[int, Load], Choices] = {}
        self._plain = np.array([[x.forward, 0, x.weight, 0, 0, x.fixed] for x in problem.layers])
        chunks = problem.schedule.chunks
        self._prices = np.random.default_rng(0).dirichlet(np.full(chunks, 2.0), 24).T

    def choices(self, stage: int, load: Load) -> Choices:
        if (stage, load) not in self._choices:
            self._choices[stage, load] = self._enumerate(stage, load)
        return self._choices[stage, load]

    def mixes(self, load: Load, picks: Counts) -> Counts:
        """Return one candidate's counts, as [layer, kind, chunk]."""
        cells = zip(load, picks, strict=True)
        return np.stack([self._frontier(cell).mixes[pick] for cell, pick in cells], axis=-1)

    def _frontier(self, cell: tuple[int, ...]) -> _Frontier:
        missing = []
        while cell not in self._frontiers:
            layer = max(index for index, count in enumerate(cell) if count)
            missing.append((cell, layer))
            cell = (*cell[:layer], cell[layer] - 1, *cell[layer + 1 :])
        frontier = self._frontiers[cell]
        for larger, layer in reversed(missing):
            frontier = self._frontiers[larger] = self._add_layer(frontier, layer)
        return frontier

    def _add_layer(self, frontier: _Frontier, layer: int) -> _Frontier:
        options = self.problem.layers[layer].options
        kinds = np.array([KINDS.index(kind) for kind in options])
        kept = np.add.outer(frontier.kept, [x.kept for x in options.values()]).ravel()
        backward = np.add.outer(frontier.backward, [x.backward for x in options.values()]).ravel()
        order = np.lexsort((backward, kept))
        fastest = np.minimum.accumulate(backward[order])
        order = order[np.r_[True, fastest[1:] < fastest[:-1] * (1 - 1e-12)]]
        order = order[_spread(len(order), _MAX_FRONTIER)]
        mixes = frontier.mixes[order // len(kinds)]
        mixes[np.arange(len(order)), layer, kinds[order % len(kinds)]] += 1
        return _Frontier(kept[order], backward[order], mixes)

    def _enumerate(self, stage: int, load: Load) -> Choices:
        schedule = self.problem.schedule
        base = self.problem.ends[schedule.cells_of(stage)] + np.array(load) @ self._plain
        held = in_flight(schedule, stage)
        frontiers = [self._frontier(cell) for cell in load]
        least = base[:, 4] + [frontier.kept[0] for frontier in frontiers]
        room = self.problem.memory * (1 + 1e-13) - base[:, 5].sum() - held @ least
        if room.min() < 0:
            picks = np.zeros((1, len(load)), dtype=np.int64)
        else:
            picks = _tight_picks([x.kept - x.kept[0] for x in frontiers], held, room)
        backward = np.stack([x.backward[picks[:, c]] for c, x in enumerate(frontiers)], axis=1)
        if len(picks) > _MAX_CHOICES:
            # How much each chunk's time matters is not known here: keep what wins at some price.
            costs = backward @ self._prices
            regret = costs - costs.min(axis=0)
            best = np.lexsort((regret.mean(axis=1), regret.min(axis=1)))[:_MAX_CHOICES]
            picks, backward = picks[best], backward[best]
        times = np.repeat(base[None, :, :3], len(picks), axis=0)
        times[:, :, 1] += backward
        return Choices(times, picks, max(0.0, -float(room.min())))


def _tight_picks(extras: list[Floats], held: Floats, room: Floats) -> Counts:
    """Return the picks, one per chunk, that fit `room` and leave too little for a faster mix."""
    picks, left = np.zeros((1, 0), dtype=np.int64), room[None, :]
    share = np.maximum(held, 1e-30)
    for chunk, extra in enumerate(extras):
        fitting = np.searchsorted(extra, (left / share[:, chunk]).min(axis=1), side="right")
        if chunk == len(extras) - 1:
            rows, pick = np.arange(len(picks)), fitting - 1
        else:
            rows, pick = np.nonzero(np.arange(len(extra)) < fitting[:, None])
            some = _spread(len(rows), _MAX_COMBINATIONS)
            rows, pick = rows[some], pick[some]
        picks = np.column_stack([picks[rows], pick])
        left = np.maximum(left[rows] - np.outer(extra[pick], held[:, chunk]), 0)
    loose = np.zeros(len(picks), dtype=bool)
    for chunk, extra in enumerate(extras[:-1]):
        step = np.diff(extra, append=np.inf)[picks[:, chunk]]
        loose |= step <= (left / share[:, chunk]).min(axis=1)
    return picks if loose.all() else picks[~loose]


def _spread(count: int, limit: int) -> Counts:
    """Return at most `limit` indices below `count`, evenly spaced, with both ends."""
    if count <= limit:
        return np.arange(count)
    return np.linspace(0, count - 1, limit).round().astype(np.int64)
