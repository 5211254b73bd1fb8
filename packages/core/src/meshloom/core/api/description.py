"""A model's structure as plain numbers. Core derives it from the model, and a planner prices it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from meshloom.core.api.model import Capability, Dimensions

SublayerKind = Literal["attention", "delta_net", "state_space", "convolution", "mlp", "other"]


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer."""

    name: str
    """The last part of its layer's name."""
    inputs: int
    outputs: int
    _: KW_ONLY
    role: Literal["input", "output", "router"]
    """Tensor parallelism cuts an `input` by its outputs, and an `output` by its inputs."""
    is_split: bool
    bias: bool
    experts: int
    """The number of routed experts that have one each, or 0."""
    is_adapted: bool
    """Whether a transform added parameters to it."""


@dataclass(frozen=True)
class Heads:
    """The heads of attention or of a recurrence, whose state is `key_size` by `value_size`."""

    count: int
    kv_count: int
    key_size: int
    value_size: int
    span: int
    """Attention's sliding window or a recurrence's chunk, in tokens. Without one, 0."""


@dataclass(frozen=True)
class Sublayer:
    """A part of a block that holds matrices."""

    kind: SublayerKind
    matrices: tuple[Matrix, ...]
    _: KW_ONLY
    heads: Heads | None
    channels: int
    """The width of its short convolution, or 0."""
    norm_parameters: int
    """Those of the norms inside it."""
    activation: str
    """The class name of its activation, if that is a module."""
    is_fused: bool
    """Whether `train.fuse` changes how it runs, apart from its norms and routed experts."""


@dataclass(frozen=True)
class BlockDescription:
    """One block of a decoder or of a vision tower."""

    sublayers: tuple[Sublayer, ...]
    _: KW_ONLY
    hidden: int
    parameters: int
    norms: int
    """The number of norms between its sublayers."""
    layer_norm: bool
    """Whether those are LayerNorm, and not RMSNorm."""
    fuses_norms: bool
    fuses_experts: bool
    chosen: int
    """Routed experts for each token."""
    recomputes_mlp: bool
    """Whether selective recompute repeats only an MLP. Otherwise it repeats the whole block."""


@dataclass(frozen=True)
class ModelDescription:
    """A whole model. Its counts of parameters leave out those that transforms added."""

    name: str
    dimensions: Dimensions
    blocks: tuple[BlockDescription, ...]
    _: KW_ONLY
    tower: tuple[BlockDescription, ...]
    """The blocks of a vision tower."""
    parameters: int
    """All of them, a tied one once."""
    final_parameters: int
    """Those after the last block, without the head's weight."""
    idle_parameters: int
    """Those of the modules that never run, and so are never trained."""
    tied: bool
    learned_positions: bool
    linear_head: bool
    """Whether the logits are one product, with no bias, cap or scale."""
    lacks: Mapping[Capability, str]
    """The reason for each capability that the model lacks."""
    tp_sizes: tuple[int, ...]
    """The values of `parallel.tp` that its heads, widths and quantised blocks allow."""
