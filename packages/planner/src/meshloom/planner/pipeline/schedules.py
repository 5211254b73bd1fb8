"""Each schedule as the order of operations that `torch.distributed.pipelining` runs.

A stage is one pipeline rank. It holds `chunks` parts of the model; each part is a cell, and cells
are numbered in model order (torch calls them stages, others virtual stages).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from meshloom.planner.errors import PlanError, unknown

MAX_OPERATIONS = 2_000_000
V_SHAPED = ("zbv", "dualpipev")
SINGLE_CHUNK = ("gpipe", "1f1b")
SPLIT_BACKWARD = ("zero_bubble", *V_SHAPED)


class Op(NamedTuple):
    """One operation on one micro-batch."""

    kind: str
    """F (forward), B (backward), or B's halves: I (input gradient) and W (weight gradient)."""
    cell: int
    micro_batch: int


@dataclass(frozen=True)
class Schedule:
    """A pipeline schedule, such as 1f1b, with its sizes.

    Args:
        stages: The number of pipeline ranks.
        chunks: The parts of the model on each rank. Each part is called a cell.
        micro_batches: The number of micro-batches in a step.
    """

    name: str
    stages: int
    chunks: int
    micro_batches: int

    def __post_init__(self) -> None:
        if self.name not in _BUILDERS:
            raise unknown("schedule", self.name, _BUILDERS)
        if min(self.stages, self.chunks, self.micro_batches) < 1:
            raise PlanError("Stages, chunks per stage and micro-batches must each be at least 1.")
        fixed = 1 if self.name in SINGLE_CHUNK else 2 if self.name in V_SHAPED else self.chunks
        if self.chunks != fixed:
            raise PlanError(f"{self.name} runs {fixed} chunk(s) per stage, not {self.chunks}.")
        if 3 * self.cells * self.micro_batches > MAX_OPERATIONS:
            raise PlanError(
                f"{self.cells} cells and {self.micro_batches} micro-batches make more than the "
                f"{MAX_OPERATIONS:,} operations that can be simulated. Use fewer of either."
            )
        usable = usable_micro_batches(self.name, self.stages, self.micro_batches)
        # Megatron and SAPP run 1F1B on fewer micro-batches than stages, so it is simulated too.
        if usable != self.micro_batches and self.name != "1f1b":
            raise PlanError(
                f"{self.name} on {self.stages} stages cannot run {self.micro_batches} "
                f"micro-batches. The next number that works is {usable}."
            )

    @property
    def cells(self) -> int:
        return self.stages * self.chunks

    def cells_of(self, stage: int) -> list[int]:
        """Return the cells that a stage holds, by chunk."""
        return stage_cells(self.name, self.stages, self.chunks, stage)

    def order(self, stage: int) -> list[Op]:
        """Return a stage's operations in the order in which it runs them."""
        ops = _number(_BUILDERS[self.name](self, stage), self.cells_of(stage))
        return [op for op in ops if op.micro_batch < self.micro_batches]


def stage_cells(name: str, stages: int, chunks: int, stage: int) -> list[int]:
    """Return a stage's cells: the model loops over the stages, or goes down and back up."""
    if name in V_SHAPED:
        return [stage, 2 * stages - 1 - stage]
    return [chunk * stages + stage for chunk in range(chunks)]


def usable_micro_batches(name: str, stages: int, wanted: int) -> int:
    """Return the least number of micro-batches, from `wanted` up, that torch accepts."""
    if name in ("gpipe", "zbv"):
        return wanted
    if name in ("1f1b", "dualpipev"):
        return max(wanted, stages * (2 if name == "dualpipev" else 1))
    while wanted % max(1, wanted // stages):
        wanted += 1
    return wanted


# A builder spells an order as words such as "F0": a kind and a chunk. A bare "W" takes the oldest
# weight gradient that is waiting in any chunk.


def _number(words: Iterable[str], cells: list[int]) -> Iterable[Op]:
    forwards, backwards = [0] * len(cells), [0] * len(cells)
    waiting: list[Op] = []
    for word in words:
        kind, chunk = word[0], int(word[1:] or -1)
        if kind == "W":
            ready = next((op for op in waiting if chunk < 0 or op.cell == cells[chunk]), None)
            if ready is not None:
                waiting.remove(ready)
                yield ready
            continue
        done = forwards if kind == "F" else backwards
        yield Op(kind, cells[chunk], done[chunk])
        if kind == "I":
            waiting.append(Op("W", cells[chunk], done[chunk]))
        done[chunk] += 1


def _gpipe(schedule: Schedule, stage: int) -> list[str]:
    return ["F0"] * schedule.micro_batches + ["B0"] * schedule.micro_batches


def _alternating(schedule: Schedule, stage: int) -> list[str]:
    """Warm up with forwards, then alternate a forward and a backward, then drain."""
    chunks, total = schedule.chunks, schedule.chunks * schedule.micro_batches
    group = schedule.micro_batches // max(1, schedule.micro_batches // schedule.stages)
    lead = 2 if schedule.name == "interleaved" else 1
    warm_up = min(total, (chunks - 1) * group + lead * (schedule.stages - 1 - stage))
    split = schedule.name == "zero_bubble"
    words = [f"F{index // group % chunks}" for index in range(warm_up)]
    for index in range(total):
        if warm_up + index < total:
            words.append(f"F{(warm_up + index) // group % chunks}")
        words.append(f"{'I' if split else 'B'}{chunks - 1 - index // group % chunks}")
        if split and index >= stage:
            words.append("W")
    return words + ["W"] * (stage if split else 0)


def _zbv(schedule: Schedule, stage: int) -> list[str]:
    below = schedule.stages - stage
    # The pattern needs a full pipeline; `order` drops the micro-batches that were added for that.
    count = max(2 * schedule.stages - 1, schedule.micro_batches)
    words = ["F0"] * (2 * below - 1) + ["F1", "F0"] * stage + ["F1", "I1", "W1"] * below
    for turn in range(count - schedule.stages):
        words += ["F0"] * (2 * below - 1 + stage + turn < count)
        words += ["I0", "W0", "F1", "I1", "W1"]
    return words + ["I0", "I1"] * stage + ["I0", "W0"] * below + ["W1"] * stage + ["W0"] * stage


def _dualpipev(schedule: Schedule, stage: int) -> list[str]:
    """torch runs the two halves of an overlapped forward and backward one after the other."""
    below, above = schedule.stages - stage - 1, stage + 1
    steady = schedule.micro_batches - 2 * schedule.stages + above
    words = ["F0"] * (2 * below) + ["F0", "F1"] * above + ["I1", "W", "F1"] * below
    words += ["F0", "B1", "F1", "B0"] * steady + ["B1", "F1", "B0"] * below
    words += [f"{'B' if turn < above else 'I'}{1 - turn % 2}" for turn in range(2 * above)]
    return words + ["W", "I0"] * below + ["W"] * above


_BUILDERS: dict[str, Callable[[Schedule, int], list[str]]] = {
    "gpipe": _gpipe,
    "1f1b": _alternating,
    "interleaved": _alternating,
    "zero_bubble": _alternating,
    "zbv": _zbv,
    "dualpipev": _dualpipev,
    "low_memory": _alternating,
}
SCHEDULES = tuple(_BUILDERS)
