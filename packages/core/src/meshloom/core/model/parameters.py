"""Look up a model's modules, and the facts about each of its parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from meshloom.core.api import Anatomy, Codec, ModelSpec, VisionFamily
from meshloom.core.distributed.pipeline_stages import StagePlan
from meshloom.core.distributed.placement import ShardingRule

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class ParamInfo:
    """One parameter of the whole model."""

    names: tuple[str, ...]
    """More than one when it is tied. It is stored under the first."""
    rule: ShardingRule
    trainable: bool
    added: bool = False
    """Whether a transform added or rewrote it."""
    codec: Codec | None = None

    @property
    def held(self) -> ShardingRule:
        """The sharding rule of what the ranks store, which with a codec is the encoded bytes."""
        return replace(self.rule, shape=self.codec.encoded_shape) if self.codec else self.rule

    @property
    def is_own(self) -> bool:
        """Whether every checkpoint stores it. Unless it has a codec, it is then held in fp32."""
        return self.trainable or self.added or self.rule.buffer

    @property
    def name(self) -> str:
        return self.names[0]


def blocks_of(spec: ModelSpec) -> nn.ModuleList:
    return cast("nn.ModuleList", spec.module.get_submodule(spec.family.anatomy.blocks))


def submodule(module: nn.Module, name: str) -> nn.Module | None:
    try:
        return module.get_submodule(name)
    except AttributeError:
        return None


def assign(model: nn.Module, names: Sequence[str], value: Tensor) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value)


def routed_layers(spec: ModelSpec) -> list[int]:
    """The positions of the blocks that have a router."""
    router = experts.router if (experts := spec.family.anatomy.experts) else None
    blocks = enumerate(blocks_of(spec))
    return [index for index, block in blocks if router and submodule(block, router)]


def param_infos(spec: ModelSpec) -> list[ParamInfo]:
    """Every parameter once, in the model's order, then the buffers that are stored."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in spec.module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    parameters = [
        ParamInfo(
            tuple(tied),
            _rule(spec, tied[0], parameter),
            parameter.requires_grad,
            tied[0] in spec.added or tied[0] in spec.rewritten,
            spec.codecs.get(tied[0]),
        )
        for parameter, tied in names.items()
    ]
    buffers = stored_buffers(spec.module, spec.family.anatomy).items()
    return parameters + [
        ParamInfo((n,), ShardingRule(tuple(b.shape), buffer=True), False) for n, b in buffers
    ]


def stored_buffers(model: nn.Module, anatomy: Anatomy) -> dict[str, Tensor]:
    endings = tuple(f".{ending}" for ending in anatomy.stored_buffers)
    return {name: buffer for name, buffer in model.named_buffers() if f".{name}".endswith(endings)}


def _rule(spec: ModelSpec, name: str, parameter: nn.Parameter) -> ShardingRule:
    anatomy = spec.family.anatomy
    within = name.removeprefix(f"{anatomy.blocks}.").partition(".")[2]
    of_experts = anatomy.experts is not None and within.startswith(f"{anatomy.experts.module}.")
    of_tower = isinstance(family := spec.family, VisionFamily) and family.tower.holds(name)
    return ShardingRule(tuple(parameter.shape), spec.splits.get(name), of_experts, of_tower)


def on_stage(name: str, anatomy: Anatomy, stage: StagePlan) -> bool:
    """Whether a stage runs the parameter or module `name`."""
    if name.startswith(f"{anatomy.blocks}."):
        return int(name.removeprefix(f"{anatomy.blocks}.").partition(".")[0]) in stage.blocks
    at_end = f"{name}.".startswith((f"{anatomy.norm}.", f"{anatomy.head}."))
    return stage.last if at_end else stage.first
