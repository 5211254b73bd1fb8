"""Tabu search on the simulated step time.

The step time is the longest path through the schedule, and a path's length is linear in the cells'
times. So the critical paths met so far stand in for the simulator while moves are compared. A move
changes two stages; under a soft maximum over paths its score factors into one term per stage, so
one matrix product scores every pair. Only simulated plans are ever kept.
"""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshloom.planner.balancing.choices import ChoiceTable, Load
from meshloom.planner.balancing.problem import BalancingProblem, Counts
from meshloom.planner.pipeline.graph import Floats, graph_of

_PATHS = 192
_STAGES_PER_MOVE = 8
_LOADS_PER_STAGE = 32
_PATIENCE = 60
"""Moves without a gain before the search starts again near its best plan."""
_SOFTNESS = (0.0006, 0.004)
"""The range of the soft maximum's width, as a share of the step time."""


class _State(NamedTuple):
    """One stage: its layers, and which of their choices it takes."""

    load: Load
    choice: int


class _Neighbours(NamedTuple):
    """Every choice of every load that is one layer away from a stage's load, which comes first."""

    loads: list[Load]
    starts: Counts
    """Where each load's choices start in `times`."""
    owner: Counts
    times: Floats
    excess: Floats
    added: Counts
    """Per load, the layer * cells + cell that gains a layer, or -1."""
    removed: Counts


class _Halves(NamedTuple):
    """Changes to one stage each; a move is two of them."""

    stage: Counts
    load: Counts
    choice: Counts
    added: Counts
    removed: Counts
    excess: Floats
    growth: Floats
    """[half, path]: how much longer each path gets."""


class _Paths:
    """The critical paths that mattered most recently."""

    def __init__(self, problem: BalancingProblem) -> None:
        self.graph, self.transfer = graph_of(problem.schedule), problem.transfer
        self.visits = np.zeros((0, problem.schedule.cells, 3))
        self.delays = np.zeros(0)
        self.used = np.zeros(0)

    def lengths(self, times: Floats) -> Floats:
        lengths: Floats = self.visits.reshape(-1, times.size) @ times.ravel() + self.delays
        return lengths

    def simulate(self, times: Floats) -> float:
        """Return the true step time, and learn its path if no known one is as long."""
        visits, delay = self.graph.critical_path(times, self.transfer)
        length = float((visits * times).sum()) + delay
        if length > self.lengths(times).max(initial=-1.0) * (1 + 1e-12):
            keep = np.argsort(self.used)[1 - _PATHS :]
            self.visits = np.concatenate([self.visits[keep], visits[None]])
            self.delays = np.append(self.delays[keep], delay)
            self.used = np.append(self.used[keep], self.used.max(initial=0) + 1)
        return length

    def touch(self, paths: Counts) -> None:
        self.used[paths] = self.used.max() + 1


class TabuSearch:
    """A seeded search that keeps its best plan: least memory over the limit, then least time."""

    def __init__(self, problem: BalancingProblem, start: Counts, seed: int = 0) -> None:
        self.problem, self.schedule = problem, problem.schedule
        self.cells = [self.schedule.cells_of(stage) for stage in range(self.schedule.stages)]
        self.choice_table, self.paths = ChoiceTable(problem), _Paths(problem)
        self.random = np.random.default_rng(seed)
        self.neighbours: dict[tuple[int, Load, bytes], _Neighbours] = {}
        self.times = np.zeros((self.schedule.cells, 3))
        self.placement = start.copy()
        self.excess = np.zeros(self.schedule.stages)
        self.states = [_State((), 0)] * self.schedule.stages
        self.moves = self.improved_at = 0
        self.best = (np.inf, np.inf)
        self.best_states, self.best_placement = list(self.states), start
        self.restart(start)

    def run(self, patience: int, deadline: float = np.inf, target: float = 0.0) -> None:
        """Search until `patience` moves bring no gain, the clock passes or the target is met."""
        stale, local = 0, (np.inf, np.inf)
        while self.moves - self.improved_at < patience and time.monotonic() < deadline:
            if self.best <= (0, target * (1 + 1e-8)):
                return
            self._move()
            score = self._record(simulate=self.moves % 2 == 0)
            stale, local = (0, score) if score < local else (stale + 1, local)
            if stale > _PATIENCE:
                self.restart(self._shaken(self.best_placement))
                stale, local = 0, (np.inf, np.inf)

    def counts(self) -> Counts:
        """Return the best plan."""
        counts = self.problem.empty()
        for stage, (load, choice) in enumerate(self.best_states):
            picks = self.choice_table.choices(stage, load).picks[choice]
            counts[:, :, self.cells[stage]] = self.choice_table.mixes(load, picks)
        return counts

    def restart(self, placement: Counts) -> None:
        """Go on from a placement, with the least recompute on each stage."""
        for stage, cells in enumerate(self.cells):
            load = tuple(map(tuple, placement[:, cells].T.tolist()))
            totals = self.choice_table.choices(stage, load).times[:, :, 1].sum(axis=1)
            self._set(stage, _State(load, int(totals.argmin())))
        self.softness = float(np.exp(self.random.uniform(*np.log(_SOFTNESS))))
        # The last entry of each row is never set: it answers for "no cell", which is -1.
        self.banned_until = np.zeros((2, placement.size + 1), dtype=np.int64)
        self._record(simulate=True)

    def _set(self, stage: int, state: _State) -> None:
        choices = self.choice_table.choices(stage, state.load)
        self.states[stage], self.excess[stage] = state, choices.excess
        self.times[self.cells[stage]] = choices.times[state.choice]
        self.placement[:, self.cells[stage]] = np.array(state.load).T

    def _record(self, simulate: bool) -> tuple[float, float]:
        excess = float(self.excess.sum())
        length = float(self.paths.lengths(self.times).max(initial=0))
        bar = (self.best[0], self.best[1] * (1 - 1e-12))
        if simulate or (excess, length) < bar:
            length = self.paths.simulate(self.times)
            if (excess, length) < bar:
                self.best, self.improved_at = (excess, length), self.moves
                self.best_states, self.best_placement = list(self.states), self.placement.copy()
        return excess, length

    def _shaken(self, placement: Counts) -> Counts:
        """Move a few layers' worth of the cuts, which also shifts the borders between kinds."""
        sizes = placement.sum(axis=0)
        for _ in range(self.random.integers(1, 3 + len(sizes) // 4)):
            source, target = self.random.integers(len(sizes), size=2)
            if sizes[source] > (0 < source < len(sizes) - 1):
                sizes[source] -= 1
                sizes[target] += 1
        return self.problem.place(sizes)

    def _move(self) -> None:
        self.moves += 1
        lengths = self.paths.lengths(self.times)
        width = self.softness * lengths.max() or 1.0
        slack = (lengths - lengths.max()) / width
        allowed = self._allowed()
        stages = self.random.permutation(self.schedule.stages)[:_STAGES_PER_MOVE].tolist()
        around = {stage: self._around(stage, allowed[:, self.cells[stage]]) for stage in stages}
        parts = [self._halves(stage, near, slack, width) for stage, near in around.items()]
        halves = _Halves(*map(np.concatenate, zip(*parts, strict=True)))
        pair = self._best_pair(halves, slack)
        before = [(int(stage), self.states[stage]) for stage in halves.stage[pair]]
        for (stage, _), half in zip(before, pair, strict=True):
            self._set(stage, _State(around[stage].loads[halves.load[half]], halves.choice[half]))
        until = self.moves + self.random.integers(2, 5 + self.schedule.cells // 4)
        self.banned_until[0, halves.removed[pair]] = until
        self.banned_until[1, halves.added[pair]] = until
        self.banned_until[:, -1] = 0
        if len(self.problem.layers) > 1 and self.problem.fault(self.placement):
            for stage, state in before:  # Two kinds of layer passed each other.
                self._set(stage, state)
        self.paths.touch((halves.growth + slack).argmax(axis=1))

    def _allowed(self) -> Counts:
        """Return, as [layer, cell], where a layer may be added without changing the order."""
        cells = np.arange(self.schedule.cells)
        first = np.where(self.placement > 0, cells, len(cells)).min(axis=1)
        last = np.where(self.placement > 0, cells, 0).max(axis=1)
        low, high = np.append(0, last[:-1]), np.append(first[1:], len(cells))
        return ((low[:, None] <= cells) & (cells <= high[:, None])).astype(np.int64)

    def _around(self, stage: int, allowed: Counts) -> _Neighbours:
        key = (stage, self.states[stage].load, allowed.tobytes())
        if key not in self.neighbours:
            if len(self.neighbours) > 4096:
                self.neighbours.clear()
            loads, added, removed = zip(*self._loads_near(stage, allowed), strict=True)
            choices = [self.choice_table.choices(stage, load) for load in loads]
            sizes = np.array([len(x.times) for x in choices])
            self.neighbours[key] = _Neighbours(
                list(loads),
                np.cumsum(sizes) - sizes,
                np.repeat(np.arange(len(sizes)), sizes),
                np.concatenate([x.times for x in choices]).reshape(sizes.sum(), -1),
                np.array([x.excess for x in choices]),
                np.array(added),
                np.array(removed),
            )
        return self.neighbours[key]

    def _loads_near(self, stage: int, allowed: Counts) -> Iterator[tuple[Load, int, int]]:
        """Yield the stage's load, then with a layer added, removed, or moved between chunks."""
        load, cells, total = self.states[stage].load, self.cells[stage], self.schedule.cells
        yield load, -1, -1
        for layer in range(len(self.problem.layers)):
            gains = [c for c in range(len(cells)) if allowed[layer, c]]
            spare = [sum(x) > (0 < cell < total - 1) for x, cell in zip(load, cells, strict=True)]
            losses = [c for c in range(len(cells)) if load[c][layer] and spare[c]]
            pairs = [(a, b) for a, b in itertools.product([-1, *gains], [-1, *losses]) if a != b]
            for index in self.random.permutation(len(pairs))[:_LOADS_PER_STAGE]:
                changed, places = [list(cell) for cell in load], []
                for chunk, step in zip(pairs[index], (1, -1), strict=True):
                    changed[chunk][layer] += step * (chunk >= 0)
                    places.append(layer * total + cells[chunk] if chunk >= 0 else -1)
                yield tuple(map(tuple, changed)), places[0], places[1]

    def _halves(self, stage: int, near: _Neighbours, slack: Floats, width: float) -> _Halves:
        """Return the two most promising choices of each load near a stage's."""
        cells = self.cells[stage]
        visits = self.paths.visits[:, cells].reshape(len(slack), -1)
        growth = ((near.times - self.times[cells].ravel()) / width) @ visits.T
        rows = np.arange(len(growth))
        if len(rows) > 2 * len(near.loads):
            alone = (growth + slack).astype(np.float32)
            top = alone.max(axis=1, keepdims=True)
            score = top[:, 0] + np.log(np.exp(np.maximum(alone - top, -30)).sum(axis=1))
            rows = np.lexsort((score, near.owner))[rows - near.starts[near.owner] < 2]
        load = near.owner[rows]
        return _Halves(
            np.full(len(rows), stage),
            load,
            rows - near.starts[load],
            near.added[load],
            near.removed[load],
            near.excess[load] - self.excess[stage],
            growth[rows],
        )

    def _best_pair(self, halves: _Halves, slack: Floats) -> list[int]:
        factors = np.exp(np.clip(halves.growth + slack / 2, -300, 300))
        scores = np.log(factors @ factors.T)
        # Memory over the limit outweighs time, but not so much that the search cannot cross it.
        penalty = halves.excess / self.problem.memory / self.softness
        penalty += 2 * np.sign(halves.excess) * (self.excess[halves.stage] == 0)
        scores += penalty[:, None] + penalty
        total = self.schedule.cells
        net = (halves.added // total + 1) - (halves.removed // total + 1)
        valid = (net[:, None] == -net) & (halves.stage[:, None] != halves.stage)
        # Changing recompute alone, or undoing a recent move, must pay off: either could cycle.
        banned = (self.banned_until[0, halves.added] > self.moves) | (
            self.banned_until[1, halves.removed] > self.moves
        )
        still = halves.load == 0
        now = np.log(np.exp(slack).sum())
        record = (self.best[1] / self.paths.lengths(self.times).max() - 1) / self.softness
        valid &= ~(still[:, None] & still) | (scores < now - 1e-3)
        valid &= ~(banned[:, None] | banned) | (scores < min(record, now - 1e-3))
        if not valid.any():
            return []
        return list(divmod(int(np.where(valid, scores, np.inf).argmin()), len(scores)))
