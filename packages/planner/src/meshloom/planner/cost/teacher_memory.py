"""The memory of a distillation's teacher, which runs all micro-batches before its student does."""

from meshloom.planner.cost.cluster import Cluster
from meshloom.planner.cost.job import Job, Layout
from meshloom.planner.cost.module_memory import (
    ACTIVATIONS,
    NOTHING,
    TEMPORARY,
    ModuleSizer,
    largest,
)
from meshloom.planner.cost.step_time import contents
from meshloom.planner.pipeline.graph import Floats


class TeacherMemory:
    """Predicts a teacher's memory, from the job and the layout that `teacher_of` returns."""

    def __init__(self, job: Job, layout: Layout, cluster: Cluster) -> None:
        self._parts, self._cells = ModuleSizer(job, layout, cluster), contents(job, layout)

    def on(self, numbers: list[int]) -> tuple[Floats, Floats]:
        """For the stage with these cells: what it holds all the time, and what its pass adds."""
        parts, last = self._parts, len(self._cells) - 1
        layers = [index for number in numbers for index, _ in self._cells[number]]
        runs = [(layers.count(index), parts.block(index, "none")) for index in set(layers)]
        runs += [*(parts.first if 0 in numbers else ()), (last in numbers, parts.last)]
        received = sum(number > 0 for number in numbers) * parts.activations.message
        output = (last in numbers) * parts.activations.teacher_output()
        each = received * TEMPORARY + output * ACTIVATIONS
        held = sum((n * part.fixed for n, part in runs), NOTHING) + parts.micro_batches * each
        # A pipeline holds on to what it has sent until its pass ends.
        sent = sum(number < last for number in numbers) * parts.activations.message
        peak = max(map(parts.no_grad_peak, set(layers)), default=0) + parts.micro_batches * sent
        return held, largest(peak * TEMPORARY, parts.root_gather(0 in numbers, last in numbers))
