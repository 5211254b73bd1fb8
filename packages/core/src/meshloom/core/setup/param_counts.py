"""Count a model's parameters, in all and on each device, without building it."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from meshloom.core.distributed.placement import ShardingRule, place
from meshloom.core.model.capabilities import capabilities
from meshloom.core.model.parameters import ParamInfo, on_stage
from meshloom.core.setup.run_setup import RunSetup
from meshloom.core.utils.console import format_bytes


@dataclass(frozen=True)
class Counts:
    """The numbers of parameters in one module."""

    total: int
    trainable: int
    per_device: list[int]
    """By rank."""


@dataclass(frozen=True)
class Summary(Counts):
    """A model's parameters and their memory, in all and on each device."""

    layout: str
    modules: dict[str, Counts]
    """A tied parameter counts under its first name."""
    memory_bytes: dict[str, list[int]]
    """`weights`, `gradients` and `optimizer`, by rank, as stored between steps."""
    capabilities: dict[str, Literal[True] | str]
    """For each `api.Capability`, True or the reason why the model lacks it."""

    def table(self) -> str:
        rows = [("module", "parameters", "trainable", "per device")]
        for name, counts in {**self.modules, "all": self}.items():
            spread = "-".join(f"{n:,}" for n in _bounds(counts.per_device))
            rows.append((name, f"{counts.total:,}", f"{counts.trainable:,}", spread))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        memory = ", ".join(
            f"{kind} {format_bytes(max(n))}" for kind, n in self.memory_bytes.items()
        )
        return "\n".join([*lines, f"On the fullest device ({self.layout}): {memory}."])

    def capabilities_text(self) -> str:
        able = [name for name, reason in self.capabilities.items() if reason is True]
        lacks = (f"No {name}: {why}." for name, why in self.capabilities.items() if why is not True)
        return "\n".join([f"Capabilities: {', '.join(able) or 'none'}.", *lacks])


def _bounds(values: Sequence[int]) -> list[int]:
    return sorted({min(values), max(values)})


def held_by_rank(
    setup: RunSetup, weights: Sequence[ParamInfo], *, encoded: bool = False
) -> list[int]:
    """How many values of `weights` each rank stores or, if `encoded`, how many codecs' bytes."""
    layout, anatomy, stages = setup.layout, setup.spec.family.anatomy, setup.stages
    rules = [collections.Counter[ShardingRule]() for _ in range(layout.pp)]
    for pp_rank, counter in enumerate(rules):
        for stage in (stages[index] for index in layout.stages_of(pp_rank)):
            here = (w for w in weights if any(on_stage(n, anatomy, stage) for n in w.names))
            counter.update(weight.held if encoded else weight.rule for weight in here)
    return [
        sum(place(rule, layout, at).count * times for rule, times in rules[at.pp].items())
        for at in map(layout.coordinates, range(layout.world_size))
    ]


def _count(setup: RunSetup, weights: Sequence[ParamInfo]) -> Counts:
    total = sum(math.prod(weight.rule.shape) for weight in weights)
    trainable = sum(math.prod(weight.rule.shape) for weight in weights if weight.trainable)
    return Counts(total, trainable, held_by_rank(setup, weights))


def summarise(setup: RunSetup, depth: int = 2) -> Summary:
    """Count the parameters of each module down to `depth`."""
    groups: dict[str, list[ParamInfo]] = {}
    parameters = [weight for weight in setup.params if not weight.rule.buffer]
    for weight in parameters:
        module = weight.name.split(".")[:-1] or [weight.name]
        groups.setdefault(".".join(module[:depth]), []).append(weight)
    whole = _count(setup, parameters)
    trained = held_by_rank(setup, [weight for weight in setup.params if weight.trainable])
    frozen_bytes = 4 if setup.recipe.train.precision in ("fp32", "auto") else 2
    plain = held_by_rank(setup, [weight for weight in parameters if not weight.codec])
    encoded = held_by_rank(setup, [w for w in parameters if w.codec], encoded=True)
    sizes = zip(plain, trained, encoded, strict=True)
    memory = {
        "weights": [4 * part + frozen_bytes * (held - part) + data for held, part, data in sizes],
        "gradients": [4 * part for part in trained],
        "optimizer": [round(4 * setup.recipe.optimizer.state_tensors * part) for part in trained],
    }
    modules = {name: _count(setup, weights) for name, weights in groups.items()}
    layout, able = setup.layout.describe(), capabilities(setup.spec)
    return Summary(whole.total, whole.trainable, whole.per_device, layout, modules, memory, able)
