"""What a cluster can hold of a job: the least memory that it needs, and the longest context."""

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from meshloom.planner.cost.cluster import GIB, Cluster
from meshloom.planner.cost.job import MAX_STEP_TOKENS, Job, Layout, why_invalid, with_rollouts
from meshloom.planner.errors import PlanError
from meshloom.planner.searching import screen, space

_LENGTHS = tuple(digits * 10**power for power in range(1, 7) for digits in range(10, 100))
"""The contexts that are tried: each number of two significant digits, from 100 up."""


@dataclass(frozen=True)
class Capacity:
    """Whether a job fits a cluster, and with how much room. `capacity` makes one."""

    fits: bool
    least_memory: float
    """Bytes of tensors on the fullest device, under the most frugal layout."""
    longest_context: int | None
    """The most tokens in one sequence with which the job fits; None if not even 100 do.

    That is one answer of a pair, or a prompt together with its sampled reply.
    """


def capacity(job: Job, cluster: Cluster, pins: Mapping[str, Any] | None = None) -> Capacity:
    """Say whether a job fits, without ranking its layouts.

    Only the layout, the micro-batch and the recompute vary, as in `search`.

    Raises:
        PlanError: No layout can run the job, whatever the memory.
    """
    kept = space.read_pins(pins or {})
    least = _least_memory(job, cluster, kept)
    fitting, longest = least <= cluster.usable_bytes, _longest_context(job, cluster, kept)
    if fitting and (longest or 0) < context_of(job):
        longest = context_of(job)
    return Capacity(fitting, least, longest)


def fits(job: Job, cluster: Cluster, pins: space.Pins) -> bool:
    room = cluster.usable_bytes
    return any(_need(job, x, cluster, pins) <= room for _, x in _layouts(job, cluster, pins, room))


def context_of(job: Job) -> int:
    return (job.longest or job.seq_len) // (2 if job.pairs else 1)


def at_context(job: Job, tokens: int) -> Job:
    """Stretch or shrink every example alike, so that the longest sequence has `tokens`."""
    scale = tokens / max(1, context_of(job))
    if plan := job.rollouts:
        new_tokens = min(max(1, math.floor(plan.new_tokens * scale)), tokens - 1)
        plan = replace(plan, prompt_len=math.ceil(plan.prompt_len * scale), new_tokens=new_tokens)
        prompts = job.batch_size // plan.group_size
        return with_rollouts(replace(job, batch_size=prompts, longest=tokens - new_tokens), plan)
    longest = tokens * (2 if job.pairs else 1)
    mean = math.ceil(job.seq_len * longest / (job.longest or job.seq_len))
    return replace(job, seq_len=mean, longest=longest)


def _least_memory(job: Job, cluster: Cluster, pins: space.Pins) -> float:
    """Sampling takes more where there is more, so its need is sought on a device just as large."""
    if not job.rollouts:
        return _least_on(job, cluster, pins)
    room = 1.0
    while True:
        device = cluster.model_copy(update={"memory_gib": cluster.reserved_gib + room / GIB})
        if (least := _least_on(job, device, pins)) <= room:
            return room
        room = 1.001 * least


def _least_on(job: Job, cluster: Cluster, pins: space.Pins) -> float:
    least = math.inf
    for floor, layout in _layouts(job, cluster, pins, math.inf):
        if floor < least:
            least = min(least, _need(job, layout, cluster, pins))
    if least == math.inf:
        raise PlanError(
            f"No layout can run on {cluster.devices:,} devices. Change a pinned size, or the "
            "number of devices."
        )
    return least


def _longest_context(job: Job, cluster: Cluster, pins: space.Pins) -> int | None:
    """Each layout is tried just beyond the best length so far, and bisected only if it fits."""
    lengths = [n for n in _LENGTHS if 2 * n * job.batch_size <= MAX_STEP_TOKENS]
    room, fitting = cluster.usable_bytes, 0
    # The most ranks on one sequence come first, since they are likely to go furthest.
    layouts = [x for _, x in _layouts(at_context(job, lengths[-1]), cluster, pins, room)]
    for layout in sorted(layouts, key=lambda x: -x.tp * x.cp):

        def is_too_long(tokens: int, layout: Layout = layout) -> bool:
            longer = at_context(job, tokens)
            size = pins.micro_batch_tokens or longer.longest or tokens
            if pins.micro_batch_tokens and longer.seq_len == longer.longest:
                # Equal examples may leave half of it empty, and shorter ones would then not fit.
                longer = replace(longer, seq_len=longer.seq_len - 1)
            return _need(longer, replace(layout, micro_batch_tokens=size), cluster, pins) > room

        if fitting < len(lengths) and not is_too_long(lengths[fitting]):
            found = bisect.bisect_left(lengths, True, lo=fitting + 1, key=is_too_long)
            # The search offers a ring only for examples that are long enough.
            methods = space.context_methods(
                at_context(job, lengths[found - 1]), layout, cluster, pins
            )
            fitting = found if layout.cp_method in methods else fitting
    return lengths[fitting - 1] if fitting else None


def _layouts(
    job: Job, cluster: Cluster, pins: space.Pins, room: float
) -> Iterator[tuple[float, Layout]]:
    """Yield the layouts whose weights and their state fit into `room`, the smallest first."""
    meshes = space.meshes(job, cluster, pins)
    layouts = [x for mesh in meshes if (x := next(space.schedules(job, mesh, pins), None))]
    usable = (x for x in layouts if not why_invalid(job, replace(x, stages=pins.stages)))
    sized = sorted(((screen.state_bytes(job, x, cluster), x) for x in usable), key=lambda p: p[0])
    return (pair for pair in sized if pair[0] <= room)


def _need(job: Job, layout: Layout, cluster: Cluster, pins: space.Pins) -> float:
    """A single micro-batch may need less than many small ones: no gradient exists beside it."""
    frugal = pins.model_copy(update={"recompute": pins.recompute or "full"})
    sizes = space.micro_batch_sizes(job, layout, pins)
    tried = {sizes[0], sizes[-1]} if layout.pp == 1 else {sizes[0]}
    layouts = (replace(layout, micro_batch_tokens=tokens) for tokens in tried)
    return min(screen.rough_estimate(job, x, cluster, frugal).memory for x in layouts)
