"""The ranks of one job, connected."""

import datetime
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from meshloom.core import api
from meshloom.core.distributed import torchrun
from meshloom.core.distributed.faults import RankLostError, is_transient
from meshloom.core.distributed.host_reduce import reduce_on_host
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.distributed.store import meets_on_loopback, open_store
from meshloom.core.distributed.watchdog import Watchdog

T = TypeVar("T")

_DOWNLOAD_PATIENCE = datetime.timedelta(days=7)


@dataclass(frozen=True)
class DistContext:
    """This process's connection to the other ranks of its job.

    `all_max`, `all_gather`, `on_main` and `untimed_section` are collective: every rank calls them,
    in the same order.
    """

    rank_info: RankInfo
    device: torch.device
    heartbeat: Callable[[], None] = lambda: None
    """Tells the watchdog that this rank is making progress."""
    no_timeout: Callable[[], AbstractContextManager[None]] = nullcontext
    """A block that may take longer than the timeout. Failures of other ranks still end it."""
    untimed_group: dist.ProcessGroup | None = None
    """For `all_gather`. Only the watchdog limits its waits, so `no_timeout` can lift the limit."""

    @property
    def rank(self) -> int:
        return self.rank_info.rank

    @property
    def world_size(self) -> int:
        return self.rank_info.world_size

    @property
    def is_main(self) -> bool:
        return self.rank_info.rank == 0

    def all_max(self, *values: float) -> list[float]:
        """Return the maximum of each value over all ranks."""
        found = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            reduce_on_host(found, "max")
        return cast(list[float], found.tolist())

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.untimed_group)
        return values

    @contextmanager
    def untimed_section(self) -> Iterator[None]:
        """A block without a timeout that all ranks leave together, such as a download."""
        with self.no_timeout():
            yield
            self.all_gather(None)

    def on_main(self, work: Callable[[], T]) -> T:
        """Call a function on the main rank only, and return its result on every rank."""
        return cast(T, self.all_gather(work() if self.is_main else None)[0])


def bind_to_loopback(accelerator: api.Accelerator) -> None:
    """Keep the sockets of ranks that share a host off the network."""
    names = {name for _, name in socket.if_nameindex()}
    for variable in ("GLOO_SOCKET_IFNAME", *accelerator.interface_variables):
        os.environ.setdefault(variable, "lo" if "lo" in names else "lo0")


def collective_timeout(timeout: float) -> datetime.timedelta:
    """How long a collective may wait. The watchdog speaks first: it can name the missing rank."""
    return datetime.timedelta(seconds=timeout + 60)


@contextmanager
def init_distributed(
    rank_info: RankInfo, accelerator: api.Accelerator, timeout: float, *, needs_group: bool = False
) -> Iterator[DistContext]:
    """Connect to the other ranks. If the block fails on one of them, all stop."""
    index = rank_info.first_device + rank_info.local_rank
    device = accelerator.build(index, rank_info.local_world_size)
    # A lone rank has a watchdog too, if an agent would restart it.
    is_watched = bool(accelerator.backend) and torchrun.would_restart()
    if rank_info.world_size == 1 and not (needs_group or is_watched):
        yield DistContext(rank_info, device)
        return
    if not accelerator.backend:
        raise api.UserError(
            f"The {device.type} device has no collectives, which several ranks and "
            "parallel.cpu_offload need. Use one rank without it, or set train.accelerator=cpu."
        )
    if dist.is_initialized():
        raise api.UserError("meshloom makes its own process group: do not call init_process_group.")
    if rank_info.local_world_size == rank_info.world_size or meets_on_loopback():
        bind_to_loopback(accelerator)
    patience = collective_timeout(timeout)
    store = open_store(rank_info, patience)
    # A connection of its own, since the main thread may be blocked in the store.
    line = store.clone()  # type: ignore[attr-defined]
    watchdog = Watchdog(dist.PrefixStore("watchdog", line), rank_info, timeout)
    watchdog.start()
    try:
        dist.init_process_group(
            accelerator.backend,
            store=store,
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            timeout=patience,
        )
        untimed_group = dist.new_group(backend="gloo", timeout=_DOWNLOAD_PATIENCE)
        yield DistContext(rank_info, device, watchdog.heartbeat, watchdog.paused, untimed_group)
        dist.all_reduce(torch.zeros(1))
    except Exception as error:
        _fail(error, rank_info, watchdog)
        if is_transient(error) and not isinstance(error, api.RunError):
            raise RankLostError(f"Rank {rank_info.rank} was cut off: {error}") from error
        raise
    finally:
        watchdog.finish()
    dist.destroy_process_group()


def _fail(error: Exception, rank_info: RankInfo, watchdog: Watchdog) -> None:
    """Return on the rank that failed first. On the others the error is an echo, and is dropped."""
    watchdog.finish()
    if rank_info.world_size == 1:
        dist.destroy_process_group()
        return
    expected = isinstance(error, api.UserError | api.RunError)
    cause = str(error) if expected else f"{type(error).__name__}: {error}"
    if not watchdog.claim_failure(f"rank {rank_info.rank} failed: {cause}", is_transient(error)):
        time.sleep(watchdog.grace)
        watchdog.relay_failure()
        raise SystemExit(2 if isinstance(error, api.UserError) else 1)
