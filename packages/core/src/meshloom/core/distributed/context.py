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
from meshloom.core.distributed.rank_info import Seat
from meshloom.core.distributed.watchdog import GRACE_SECONDS, Watchdog

T = TypeVar("T")

_DOWNLOAD_PATIENCE = datetime.timedelta(days=7)


@dataclass(frozen=True)
class Job:
    """All ranks call the methods that communicate, in the same order."""

    seat: Seat
    device: torch.device
    tick: Callable[[], None] = lambda: None
    """Tells the watchdog that this rank is making progress."""
    unhurried: Callable[[], AbstractContextManager[None]] = nullcontext
    """A block that may take longer than the timeout. Failures of other ranks still end it."""
    patient: dist.ProcessGroup | None = None
    """For `gather`. Only the watchdog limits its waits, so that `unhurried` can lift the limit."""

    @property
    def is_first(self) -> bool:
        return self.seat.rank == 0

    def largest(self, *values: float) -> list[float]:
        """For each value, the largest that any rank has."""
        found = torch.tensor(values, dtype=torch.float64)
        if self.seat.world_size > 1:
            dist.all_reduce(found, dist.ReduceOp.MAX)
        return cast(list[float], found.tolist())

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values: list[Any] = [value] * self.seat.world_size
        if self.seat.world_size > 1:
            dist.all_gather_object(values, value, self.patient)
        return values

    @contextmanager
    def each_at_its_pace(self) -> Iterator[None]:
        """An unhurried block that all leave together: one host may download what another has."""
        with self.unhurried():
            yield
            self.gather(None)

    def on_first(self, work: Callable[[], T]) -> T:
        """Do something once for the job; the other ranks wait, and get the result."""
        return cast(T, self.gather(work() if self.is_first else None)[0])


def bind_to_loopback(accelerator: api.Accelerator) -> None:
    """Keep the sockets of ranks that share a host off the network."""
    names = {name for _, name in socket.if_nameindex()}
    for variable in ("GLOO_SOCKET_IFNAME", *accelerator.interface_variables):
        os.environ.setdefault(variable, "lo" if "lo" in names else "lo0")


def patience_of(timeout: float) -> datetime.timedelta:
    """How long a collective may wait. The watchdog speaks first: it can name the missing rank."""
    return datetime.timedelta(seconds=timeout + 60)


@contextmanager
def join(
    seat: Seat, accelerator: api.Accelerator, timeout: float, *, needs_group: bool = False
) -> Iterator[Job]:
    """Connect to the other ranks. If the block fails on one of them, all stop."""
    device = accelerator.build(seat.local_rank, seat.local_ranks)
    if seat.world_size == 1 and not needs_group:
        yield Job(seat, device)
        return
    if dist.is_initialized():
        raise api.UserError("meshloom makes its own process group: do not call init_process_group.")
    if seat.local_ranks == seat.world_size:
        bind_to_loopback(accelerator)
    patience = patience_of(timeout)
    store = _store(seat, patience)
    # A connection of its own, since the main thread may be blocked in the store.
    line = store.clone()  # type: ignore[attr-defined]
    watchdog = Watchdog(dist.PrefixStore("watchdog", line), seat, timeout)
    watchdog.start()
    try:
        dist.init_process_group(
            accelerator.backend,
            store=store,
            rank=seat.rank,
            world_size=seat.world_size,
            timeout=patience,
        )
        patient = dist.new_group(backend="gloo", timeout=_DOWNLOAD_PATIENCE)
        yield Job(seat, device, watchdog.tick, watchdog.paused, patient)
        dist.all_reduce(torch.zeros(1))
    except Exception as error:
        _fail(error, seat, watchdog)
        raise
    finally:
        watchdog.finish()
    dist.destroy_process_group()


def _store(seat: Seat, patience: datetime.timedelta) -> dist.Store:
    if seat.world_size == 1:
        return dist.HashStore()
    if seat.store_file:
        store: dist.Store = dist.FileStore(seat.store_file, -1)
        store.set_timeout(patience)
        return store
    store, _, _ = next(dist.rendezvous("env://", seat.rank, seat.world_size, timeout=patience))
    # torchrun keeps its store over a restart, with the keys of the attempt that failed.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    jobs_before = store.add(f"meshloom/{attempt}/joined/{seat.rank}", 1)
    return dist.PrefixStore(f"meshloom/{attempt}/{jobs_before}", store)


def _fail(error: Exception, seat: Seat, watchdog: Watchdog) -> None:
    """Return on the rank that failed first. On the others the error is an echo, and is dropped."""
    watchdog.finish()
    if seat.world_size == 1:
        dist.destroy_process_group()
        return
    expected = isinstance(error, api.UserError | api.RunError)
    cause = str(error) if expected else f"{type(error).__name__}: {error}"
    if not watchdog.claim_failure(f"rank {seat.rank} failed: {cause}"):
        time.sleep(GRACE_SECONDS)
        watchdog.relay_failure()
        raise SystemExit(2 if isinstance(error, api.UserError) else 1)
