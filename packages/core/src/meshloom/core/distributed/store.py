"""The key-value store through which the ranks of one start of a job find each other."""

import datetime
import functools
import os
import socket
import time
import uuid

import torch.distributed as dist

from meshloom.core.distributed.faults import RankLostError
from meshloom.core.distributed.rank_info import RankInfo

_ELASTIC_PATIENCE = datetime.timedelta(seconds=60)
"""For a rank to arrive. In an elastic job, its host may have been lost since the rendezvous."""
_POLLS_A_SECOND = 2048
"""Of all ranks together. A poll is up to four requests, and one thread answers 50,000 a second."""
_LONGEST_POLL_SECONDS = 4.0


def poll_seconds(shortest: float, world_size: int) -> float:
    """How long a rank waits between two looks at the store, so that many do not swamp it."""
    return min(max(shortest, world_size / _POLLS_A_SECOND), _LONGEST_POLL_SECONDS)


def meets_on_loopback() -> bool:
    return os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1")


def open_store(rank_info: RankInfo, patience: datetime.timedelta) -> dist.Store:
    if rank_info.world_size == 1:
        return dist.HashStore()
    store: dist.Store
    if rank_info.store_file:
        store = dist.FileStore(rank_info.store_file, -1)
    else:
        store = _torchrun_store(rank_info, _ELASTIC_PATIENCE if rank_info.is_elastic else patience)
    store.set_timeout(patience)
    return store


def _torchrun_store(rank_info: RankInfo, patience: datetime.timedelta) -> dist.Store:
    rank, size = rank_info.rank, rank_info.world_size
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if is_server and meets_on_loopback():
        _loopback_server(int(os.environ["MASTER_PORT"]))
    try:
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=patience))
        name = _open_start(store, size) if rank == 0 else _join_start(store, rank, size, patience)
    except (dist.DistError, TimeoutError) as error:
        raise RankLostError(f"Rank {rank} could not meet the other ranks: {error}") from error
    return dist.PrefixStore(name, store)


@functools.cache
def _loopback_server(port: int) -> dist.Store:
    """torch's own would listen on every address. It shares this one, which has its port."""
    listener = socket.create_server(("127.0.0.1", port)).detach()
    return dist.TCPStore(
        "127.0.0.1", port, None, True, multi_tenant=True, master_listen_fd=listener
    )


def _open_start(store: dist.Store, size: int) -> str:
    """Name this start. An agent's store keeps earlier ones' keys, and agents count them unalike."""
    store.set("meshloom/start", name := f"meshloom/{uuid.uuid4().hex}")
    store.wait([f"{name}/joined/{rank}" for rank in range(1, size)])
    store.set(f"{name}/complete", "")
    return name


def _join_start(store: dist.Store, rank: int, size: int, patience: datetime.timedelta) -> str:
    deadline, joined = time.monotonic() + patience.total_seconds(), None
    while not (joined and store.check([f"{joined}/complete"])):
        name = store.get("meshloom/start").decode()
        # One that is complete without this rank is an earlier start.
        if name != joined and not store.check([f"{name}/complete"]):
            store.set(f"{name}/joined/{rank}", "")
            joined = name
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all came within {patience.total_seconds():g} s")
        time.sleep(poll_seconds(0.1, size))
    return joined
