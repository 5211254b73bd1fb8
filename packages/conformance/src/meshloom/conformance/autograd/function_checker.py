"""Run the checks of one entry, in one process or on each rank of a collective."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshloom.conformance.autograd import probes, rules
from meshloom.conformance.autograd.sampling import (
    ROWS,
    Arguments,
    Problem,
    Sampler,
    reference_of,
    samples_by_rank,
)
from meshloom.conformance.checks import Check, NotApplicable, explain, require
from meshloom.conformance.compare import assert_close, within
from meshloom.core import api

Probe = Callable[[Problem], probes.Results]
TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


class FunctionChecker:
    def __init__(self, entry: api.AutogradFunction, device: torch.device, compiler: str) -> None:
        self._entry, self._device, self._compiler = entry, device, compiler

    @property
    def _rank(self) -> int:
        return dist.get_rank() if self._entry.ranks > 1 else 0

    def checks(self) -> dict[str, Callable[[], str]]:
        """By name. Nothing runs until one is called."""
        twice = [partial(probes.double_backward, squared=s) for s in (False, True)]
        compiled = partial(probes.compiled, backend=self._compiler)
        features: dict[str, Sequence[Probe]] = {
            "double_backward": twice,
            "forward_mode": [probes.forward_mode],
            "forward_over_backward": [probes.forward_over_backward],
            "vmap": [partial(probes.vmap, last=last) for last in (False, True)],
            "non_contiguous": [probes.non_contiguous],
            "recompute": [probes.recompute],
            "compile": [compiled],
        }
        return {
            "values": partial(self._in_each_dtype, probes.values),
            "backward": partial(self._in_each_dtype, partial(probes.backward, twice=True)),
            "gradcheck": self._gradcheck,
            "in_place": partial(self._rule, rules.in_place),
            "non_differentiable": partial(self._rule, rules.non_differentiable),
            **{name: partial(self._feature, name, uses) for name, uses in features.items()},
            "empty": self._empty,
            "autocast": self._autocast,
        }

    @cached_property
    def _mesh(self) -> DeviceMesh | None:
        ranks = self._entry.ranks
        return init_device_mesh(self._device.type, (ranks,)) if ranks > 1 else None

    @cached_property
    def _dtypes(self) -> list[str]:
        """Those of the entry that the device has, the most exact first."""
        odd = sorted(set(self._entry.dtypes) - TOLERANCES.keys())
        require(not odd, f"dtypes holds {api.listing(odd)}. Choose from {', '.join(TOLERANCES)}.")
        found = [d for d in TOLERANCES if d in self._entry.dtypes and _has(self._device, d)]
        require(found, f"It declares no dtype that {self._device.type} has.")
        return found

    def _samples(self, dtype: str, rows: int = ROWS) -> list[tuple[Arguments, ...]]:
        make = partial(Sampler, self._device, getattr(torch, dtype), rows, self._mesh)
        found = list(samples_by_rank(self._entry, make))
        require(found, "It has no samples.")
        return found

    def _mine(self, sample: Sequence[Arguments]) -> Problem:
        return Problem(self._entry, {self._rank: sample[self._rank]})

    def _together(self, work: Callable[[], Any]) -> Any:
        """If one rank went on after another had failed, it would wait for ever."""
        if self._entry.ranks == 1:
            return work()
        result, fault = None, None
        try:
            result = work()
        except Exception as error:
            fault = f"Rank {self._rank}: {explain(error)}"
        faults: list[Any] = [None] * self._entry.ranks
        dist.all_gather_object(faults, fault)
        require(not any(faults), next(filter(None, faults), ""))
        return result

    def _compare(
        self, probe: Probe, sample: Sequence[Arguments], dtype: str, may_raise: bool
    ) -> float | None:
        """The largest error, or None if it raised."""
        try:
            found = probe(self._mine(sample))
        except Exception:
            if may_raise:
                return None
            raise
        expected = probe(reference_of(self._entry, sample))
        what = f"{'undeclared ' * may_raise}results in {dtype}"
        return assert_close(self._held(found), self._held(expected), TOLERANCES[dtype], what)

    def _held(self, results: probes.Results) -> dict[str, Tensor]:
        return {
            f"{what} {at}": t for (what, (rank, at)), t in results.items() if rank == self._rank
        }

    def _in_each_dtype(self, probe: Probe) -> str:
        for dtype in self._dtypes:
            for sample in self._samples(dtype):
                self._together(partial(self._compare, probe, sample, dtype, False))
        return ", ".join(self._dtypes)

    def _feature(
        self,
        name: str,
        uses: Sequence[Probe],
        samples: Sequence[Sequence[Arguments]] = (),
        precision: str | None = None,
    ) -> str:
        """What is not declared may raise. Whatever returns must be right."""
        declared, dtype = name in self._entry.supports, precision or self._dtypes[0]
        errors = [
            self._together(partial(self._compare, probe, sample, dtype, not declared))
            for sample in samples or self._samples(dtype)
            for probe in uses
        ]
        if None in errors:
            return "not supported, and raises"
        return within(max(errors)) + ("" if declared else ", although not declared")

    def _empty(self) -> str:
        samples = self._samples(self._dtypes[0], rows=0)
        values = (value for sample in samples for arguments in sample for value in arguments)
        has_empty = any(isinstance(value, Tensor) and not value.numel() for value in values)
        if not has_empty and "empty" not in self._entry.supports:
            raise NotApplicable("no sample has a size of draw.rows")
        require(has_empty, "It declares `empty`, and no sample has a size of draw.rows.")
        return self._feature("empty", [probes.backward], samples)

    def _autocast(self) -> str:
        dtype = "float32" if "float32" in self._dtypes else self._dtypes[0]
        mixes = (False, True) if "bfloat16" in self._dtypes else (False,)
        uses = [partial(probes.autocast, mixed=mixed) for mixed in mixes]
        return self._feature("autocast", uses, self._samples(dtype), "bfloat16")

    def _rule(self, rule: Callable[[Problem], str]) -> str:
        samples = self._samples(self._dtypes[0])
        return str([self._together(partial(rule, self._mine(s))) for s in samples][-1])

    def _gradcheck(self) -> str:
        if "float64" not in self._dtypes:
            raise NotApplicable("finite differences need float64")
        return self._rule(rules.gradcheck if self._entry.ranks == 1 else rules.joint_gradcheck)


def _has(device: torch.device, dtype: str) -> bool:
    """Some devices refuse float64, and some put float32 in its place."""
    wanted = getattr(torch, dtype)
    try:
        return bool(torch.ones(1, dtype=wanted, device=device).exp().dtype == wanted)
    except (RuntimeError, TypeError):
        return False


def examine(
    device: torch.device, entry: api.AutogradFunction, compiler: str, only: Sequence[str] = ()
) -> dict[str, api.Outcome]:
    """Run an entry's checks on this rank: all of them, or `only` those."""
    found = FunctionChecker(entry, device, compiler).checks().items()
    return {name: Check(name, run).outcome() for name, run in found if not only or name in only}
