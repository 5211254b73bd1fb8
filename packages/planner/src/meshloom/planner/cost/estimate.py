"""Time and memory together: what one layout would cost."""

from collections import Counter
from dataclasses import dataclass

from meshloom.planner.cost.cluster import Cluster
from meshloom.planner.cost.job import Job, Layout, why_invalid
from meshloom.planner.cost.memory import PeakMemory
from meshloom.planner.cost.peer_memory import peer_memory, with_cache
from meshloom.planner.cost.peer_stalls import stall_time
from meshloom.planner.cost.step_time import StepTimer
from meshloom.planner.errors import PlanError


@dataclass(frozen=True)
class Estimate:
    """The predicted step time (seconds) and memory (bytes) of a layout. `estimate` makes one."""

    job: Job
    layout: Layout
    cluster: Cluster
    micro_batches: int
    time_by_cause: dict[str, float]
    stage_memory: list[dict[str, float]]
    """For each pipeline stage, one device's tensors at their peak, by kind."""
    time_ahead: float = 0.0
    """For each step, the time spent before the first, on a reference's scores."""

    @property
    def step_time(self) -> float:
        return sum(self.time_by_cause.values())

    @property
    def memory(self) -> dict[str, float]:
        """The fullest stage."""
        return max(self.stage_memory, key=lambda stage: sum(stage.values()))

    @property
    def peak_memory(self) -> float:
        return sum(self.memory.values())

    @property
    def recompute(self) -> str:
        """The one kind of recompute, or how many layers have each."""
        cells = self.layout.cells(len(self.job.model.layers))
        kinds = Counter(kind for cell in cells for kind in cell)
        if len(kinds) == 1:
            return next(iter(kinds))
        return ", ".join(f"{kinds[kind]} {kind}" for kind in ("full", "selective") if kinds[kind])

    @property
    def fits(self) -> bool:
        return self.peak_memory <= self.cluster.usable_bytes

    @property
    def mfu(self) -> float:
        """The model's own FLOPs, without recompute or masked scores, over the devices' peak."""
        peak = self.cluster.peak_flops(self.cluster.rate_of(self.job.precision))
        return model_flops(self.job) / (self.step_time * self.layout.devices * peak)

    @property
    def run_hours(self) -> float | None:
        steps = self.job.steps
        return None if steps is None else steps * (self.step_time + self.time_ahead) / 3600

    @property
    def run_cost(self) -> float | None:
        price, hours = self.cluster.price_per_device_hour, self.run_hours
        return None if price is None or hours is None else price * hours * self.layout.devices


def estimate(job: Job, layout: Layout, cluster: Cluster) -> Estimate:
    """Predict a step of `job` under `layout` on devices like the cluster's."""
    if reason := why_invalid(job, layout):
        raise PlanError(f"The layout {layout} cannot run this model: {reason}.")
    step = StepTimer(job, layout, cluster)
    count, times = step.batch.micro_batches, step.time_by_cause()
    if job.framework == "meshloom":
        memory = PeakMemory(job, layout, cluster).stages()
    else:
        memory = [with_cache(stage, step.rates) for stage in peer_memory(job, layout)]
        peak = max(sum(stage.values()) for stage in memory)
        times["stalls"] = count * float(stall_time(peak, layout, cluster, step.rates))
    is_ahead = job.reference and "reference" not in times
    ahead = (1 + job.feedback) * step.forward_time() if is_ahead else 0.0
    return Estimate(job, layout, cluster, count, times, memory, ahead)


def model_flops(job: Job) -> float:
    """Floating-point operations in one step's forward and backward."""
    model, passes = job.model, 2 if job.lora else 3
    flops = 2.0 * passes * job.tokens * job.label_share * model.head_outputs * model.hidden
    for block in (*model.blocks, model.vision) if model.vision else model.blocks:
        length = job.image_patches if block.kind == "vision" else job.seq_len
        seen = length if block.kind == "vision" else length / (4 if job.pairs else 2)
        query, _, _, output = block.attention.widths if block.attention else (0, 0, 0, 0)
        per_token = 2 * passes * block.active_parameters + 6 * seen * (query + output)
        per_token += 3 * block.mixer.flops if block.mixer else 0
        flops += block.count * job.batch_size * length * per_token
    return flops
