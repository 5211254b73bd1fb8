"""The data-parallel rank and size of this process."""

import os
import sys
from typing import Any, NamedTuple

from meshloom.data.errors import OptionError

_PEER_DIMENSIONS = {"tp", "pp", "cp", "sp", "tensor", "pipeline", "context", "sequence", "model"}


class Topology(NamedTuple):
    """This process's `rank` among the `size` ranks that read different samples."""

    rank: int = 0
    size: int = 1


def detect_topology() -> Topology:
    """Take every rank for a data-parallel one: from torch.distributed, or else the launcher."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Topology(distributed.get_rank(), distributed.get_world_size())
    rank = os.environ.get("RANK") or os.environ.get("GLOBAL_RANK")
    if rank and (size := os.environ.get("WORLD_SIZE")):
        return topology_of((int(rank), int(size)))
    return Topology()


def topology_of(group: Any) -> Topology:
    """Interpret a process group, a device mesh or a (rank, size) pair."""
    if hasattr(group, "mesh_dim_names"):
        rank, size = _mesh_place(group)
    elif isinstance(group, tuple | list):
        rank, size = group
    elif hasattr(group, "rank"):
        rank, size = group.rank(), group.size()
    else:
        raise OptionError("data_parallel must be a process group, a device mesh or (rank, size).")
    if not 0 <= rank < size:
        raise OptionError(f"Rank {rank} is not one of {size} data-parallel ranks.")
    return Topology(rank, size)


def worker_topology() -> Topology:
    """This process's place among the workers of a torch DataLoader."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return Topology(worker.id, worker.num_workers) if worker else Topology()


def _mesh_place(mesh: Any) -> tuple[int, int]:
    rank, size = 0, 1
    for axis, name in enumerate(mesh.mesh_dim_names or [""] * mesh.ndim):
        if name.lower().removesuffix("_parallel") not in _PEER_DIMENSIONS:
            rank, size = rank * mesh.size(axis) + mesh.get_local_rank(axis), size * mesh.size(axis)
    return rank, size
