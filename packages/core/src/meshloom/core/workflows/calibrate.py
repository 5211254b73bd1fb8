"""`meshloom calibrate` as a function: measure the machine at hand, for the planner."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from meshloom.core import api
from meshloom.core.distributed import launcher
from meshloom.core.distributed.context import DistContext, init_distributed
from meshloom.core.distributed.rank_info import RankInfo, choose_accelerator

_TIMEOUT_SECONDS = 300
_OPERATIONS_PER_BLOCK = 150
"""Small operations that take the host as long as one of transformers' blocks does."""
_SOFTMAX_FLOPS = 100
_UNMEASURED_LINK = {"gb_per_s": 1.25, "latency_us": 100.0}


def measure_cluster(
    nproc: int | None = None, accelerator: str = "auto", seconds: float = 0.5
) -> dict[str, Any] | None:
    """Return the content of a cluster file, from about `seconds` of each kind of work.

    All ranks work at once, as they do in training, and the slowest counts. Under torchrun the link
    between nodes is measured too, and ranks other than the first return None.
    """
    rank_info = RankInfo.from_environment()
    if rank_info.world_size > 1 and nproc is not None:
        raise api.UserError("torchrun has already started the ranks: leave out --nproc.")
    name, device = choose_accelerator(accelerator, nproc or rank_info.local_world_size)
    count = nproc or device.count()
    if rank_info.world_size > 1 or count == 1:
        cluster = _measure(rank_info, name, seconds)
        return cluster if rank_info.rank == 0 else None
    launcher.preload([__name__])
    return launcher.run_ranks(count, _measure, name, seconds)[0]


def _measure(rank_info: RankInfo, name: str, seconds: float) -> dict[str, Any]:
    _, accelerator = choose_accelerator(name, rank_info.local_world_size)
    with init_distributed(rank_info, accelerator, _TIMEOUT_SECONDS) as ranks:
        bench = _Bench(ranks, seconds, scale=1 if accelerator.shared else 8)
        dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
        formats = ["fp32", "bf16"] if accelerator.has_fast_bf16() else ["fp32"]
        flops = {key: bench.product_flops(dtypes[key]) for key in formats}
        attention = bench.attention_flops(dtypes[formats[-1]]) / flops[formats[-1]]
        bandwidth, host, links = bench.bandwidth(), bench.host_time(), bench.links()
    memory = (
        accelerator.memory() / 2**30 / (rank_info.local_world_size if accelerator.shared else 1)
    )
    unmeasured = [link for link, figures in links.items() if figures is None]
    # The figures are what was reached, not a data sheet's peak, so no share is taken off them.
    reached = ("matmul", "elementwise", "loss", "optimizer", "within_node", "between_nodes")
    rates = {"attention": attention, "softmax": _SOFTMAX_FLOPS, "host_us": host * 1e6}
    return {
        "version": 1,
        "name": accelerator.describe(),
        "kind": "cpu" if accelerator.shared else "accelerator",
        "devices": rank_info.world_size,
        "devices_per_node": rank_info.local_world_size,
        "memory_gib": _rounded(memory),
        "reserved_gib": _rounded(min(1.0, memory / 4) + memory / 20),
        "tflops": {key: _rounded(value / 1e12) for key, value in flops.items()},
        "memory_gb_per_s": _rounded(bandwidth / 1e9),
        **{link: figures or dict(_UNMEASURED_LINK) for link, figures in links.items()},
        "rates": dict.fromkeys(reached, 1.0) | {k: _rounded(v) for k, v in rates.items()},
        "sources": [
            f"measured by meshloom calibrate, with torch {torch.__version__}",
            f"assumed: {', '.join(['reserved_gib', *unmeasured])}",
        ],
    }


class _Bench:
    """Timed kinds of work. `scale` makes them large enough to fill an accelerator."""

    def __init__(self, ranks: DistContext, seconds: float, scale: int) -> None:
        self.ranks, self.seconds, self.scale = ranks, seconds, scale

    def product_flops(self, dtype: torch.dtype) -> float:
        side = 768 * self.scale
        matrix = self._random(side, side, dtype=dtype)
        return 2 * side**3 / self._time(lambda: matrix @ matrix)

    def attention_flops(self, dtype: torch.dtype) -> float:
        """Forward and backward, in FLOPs as the planner counts them."""
        heads, length, size = 2 * self.scale, 512 * self.scale, 64
        states = self._random(1, heads, length, size, dtype=dtype).requires_grad_()

        def work() -> Tensor:
            output = scaled_dot_product_attention(states, states, states, is_causal=True)
            return torch.autograd.grad(output, states, output)[0]

        scores = heads * length * (length / 2 + 128)
        return 3.5 * scores * (4 * size + _SOFTMAX_FLOPS) / self._time(work)

    def bandwidth(self) -> float:
        values, others = self._random(2, (1 << 23) * self.scale)
        return 3 * int(values.nbytes) / self._time(lambda: values.add_(others, alpha=1e-6))

    def host_time(self) -> float:
        start = self._random(8).requires_grad_()

        def work() -> Tensor:
            value = start
            for _ in range(_OPERATIONS_PER_BLOCK):
                value = value * start
            return torch.autograd.grad(value, start, value)[0]

        return self._time(work)

    def links(self) -> dict[str, dict[str, float] | None]:
        """Each link's figures; None where this job has no two ranks that it would join."""
        ranks, per_node = range(self.ranks.world_size), self.ranks.rank_info.local_world_size
        groups = {
            "within_node": [list(ranks[first : first + per_node]) for first in ranks[::per_node]],
            "between_nodes": [list(ranks[first::per_node]) for first in range(per_node)],
        }
        return {
            name: self._link(each) if len(each[0]) > 1 else None for name, each in groups.items()
        }

    def _link(self, members: list[list[int]]) -> dict[str, float]:
        """An all-reduce is a reduce-scatter and an all-gather, each with its own latency."""
        group, _ = dist.new_subgroups_by_enumeration(members)

        def reduce(values: Tensor) -> Tensor:
            dist.all_reduce(values, group=group)
            return values

        small, large = (self._random(count) * 0 for count in (1, (1 << 21) * self.scale))
        latency, whole = (self._time(partial(reduce, values)) / 2 for values in (small, large))
        sent = large.nbytes * (1 - 1 / len(members[0]))
        speed = sent / max(whole - latency, whole / 2)
        return {"gb_per_s": _rounded(speed / 1e9), "latency_us": _rounded(latency * 1e6)}

    def _random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return (1 + torch.rand(shape, device=self.ranks.device) / 100).to(dtype)

    def _time(self, work: Callable[[], Tensor]) -> float:
        """The slowest rank's median time for `work`. All ranks repeat it equally often."""

        def timed(repeats: int) -> float:
            started = time.perf_counter()
            for _ in range(repeats):
                result = work()
            result[(0,) * result.dim()].item()  # waits for the device
            return (time.perf_counter() - started) / repeats

        timed(1)
        (once,) = self.ranks.all_max(timed(1))
        repeats = max(1, round(self.seconds / 5 / once))
        self.ranks.heartbeat()
        return self.ranks.all_max(statistics.median(timed(repeats) for _ in range(5)))[0]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
