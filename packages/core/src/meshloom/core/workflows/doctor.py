"""`meshloom doctor` as a function."""

import platform
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

import torch
import torch.distributed as dist

from meshloom.core import api
from meshloom.core.distributed import launcher
from meshloom.core.distributed.context import init_distributed
from meshloom.core.distributed.rank_info import RankInfo, choose_accelerator
from meshloom.core.recipe import registry

_LIBRARIES = ("torch", "transformers", "safetensors", "pydantic")
_MEMBERS = "checkpoint conformance core data example hf lora planner trackers"
_TIMEOUT_SECONDS = 120
_VALUES = 1 << 22


@dataclass(frozen=True)
class Finding:
    """One line of the diagnosis."""

    subject: str
    detail: str
    ok: bool = True


def diagnose(nproc: int | None = None) -> list[Finding]:
    """Report versions, load every plugin, list the devices, and test collectives on real ranks."""
    rank_info = RankInfo.from_environment()
    findings = [*_versions(), *_plugins()]
    try:
        name, accelerator = choose_accelerator("auto", nproc or rank_info.local_world_size)
        memory = f"{accelerator.memory() / 2**30:.0f} GiB"
        findings.append(
            Finding("devices", f"{accelerator.count()} {name} ({accelerator.describe()}), {memory}")
        )
        if not accelerator.backend:
            findings.append(Finding("collectives", f"none on {name}, which trains on one rank"))
        elif rank_info.world_size > 1:
            findings.append(_collectives(rank_info, name))
        else:
            launcher.preload([__name__])
            count = nproc or (2 if accelerator.shared else accelerator.count())
            findings.append(launcher.run_ranks(count, _collectives, name)[0])
    except (api.UserError, api.RunError) as error:
        findings.append(Finding("collectives", str(error), ok=False))
    return findings if rank_info.rank == 0 else []


def _versions() -> Iterator[Finding]:
    installed = {d.name.lower(): d.version for d in metadata.distributions() if d.name}
    yield Finding("python", platform.python_version())
    yield from (Finding(name, installed.get(name, "not installed")) for name in _LIBRARIES)
    members = {f"meshloom-{name}" for name in _MEMBERS.split()}
    found = {name: installed[name] for name in sorted(members & installed.keys())}
    detail = ", ".join(f"{name} {version}" for name, version in found.items())
    agree = len(set(found.values())) == 1
    yield Finding("meshloom", detail if agree else f"{detail} should be one version", agree)


def _plugins() -> Iterator[Finding]:
    loaded = 0
    for kind in registry.KINDS:
        for name in kind.names():
            try:
                kind.load(name)
                loaded += 1
            except api.UserError as error:
                yield Finding("plugins", str(error), ok=False)
    yield Finding("plugins", f"{loaded} load")


def _collectives(rank_info: RankInfo, name: str) -> Finding:
    _, accelerator = choose_accelerator(name, rank_info.local_world_size)
    with init_distributed(rank_info, accelerator, _TIMEOUT_SECONDS, needs_group=True) as ranks:
        size = ranks.world_size
        values = torch.full((_VALUES,), rank_info.rank + 1.0, device=ranks.device)
        traded = values.new_empty(size)
        dist.all_to_all_single(traded, values[:size])
        started = time.perf_counter()
        dist.all_reduce(values)
        is_right = bool((values == size * (size + 1) / 2).all())
        seconds = time.perf_counter() - started
        is_right &= traded.tolist() == list(range(1, size + 1))
        all_right = all(ranks.all_gather(is_right))
    detail = (
        f"all-to-all, and an all-reduce of 16 MiB in {seconds * 1000:.0f} ms, on {size} rank(s)"
    )
    return Finding("collectives", detail if all_right else f"wrong values from {detail}", all_right)
