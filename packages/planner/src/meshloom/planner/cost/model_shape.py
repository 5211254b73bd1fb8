"""A model as the cost model sees it: runs of equal blocks, each a list of matrices."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class LinearShape:
    """A weight matrix. Tensor parallelism cuts its outputs, its inputs or neither."""

    name: str
    inputs: int
    outputs: int
    split: Literal["outputs", "inputs", "none"]
    bias: bool = False
    routed: bool = False
    """Whether each expert has one."""

    def shape(self, tp: int) -> tuple[float, float]:
        """Return (inputs, outputs) on one of `tp` ranks."""
        return (
            self.inputs / (tp if self.split == "inputs" else 1),
            self.outputs / (tp if self.split == "outputs" else 1),
        )

    def parameters(self, tp: int = 1) -> float:
        inputs, outputs = self.shape(tp)
        return (inputs + self.bias) * outputs


@dataclass(frozen=True)
class AttentionShape:
    """The sizes of a block's attention: its heads and its weight matrices."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    linears: tuple[LinearShape, ...]
    norm_parameters: int = 0
    """Of the norms inside: on queries and keys, or on MLA's latents."""
    latent: bool = False
    rotary: bool = True
    window: int = 0
    windowed: float = 0.0
    """The share of the layers that attend within `window`."""

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """Numbers per token in the query, key, value and output."""
        key, value = self.key_size, self.value_size
        return self.heads * key, self.kv_heads * key, self.kv_heads * value, self.heads * value


@dataclass(frozen=True)
class BlockShape:
    """`count` equal transformer blocks in a row."""

    kind: Literal["dense", "moe", "vision"]
    count: int
    hidden: int
    attention: AttentionShape
    mlp: tuple[LinearShape, ...]
    gated: bool = True
    layer_norm: bool = False
    """LayerNorm, with a bias, in place of RMSNorm."""
    experts: int = 0
    chosen: int = 0
    """Experts per token."""
    sandwich: bool = False
    """As in Gemma 3: norms also follow the attention and the MLP, and all compute in fp32."""
    fusable: frozenset[str] = frozenset()
    """Which of `norms`, `mlp` and `attention` our trainer has a fused form of."""

    @property
    def linears(self) -> tuple[LinearShape, ...]:
        return self.attention.linears + self.mlp

    @property
    def norm_parameters(self) -> int:
        return (
            2 * self.hidden * (1 + self.layer_norm + self.sandwich) + self.attention.norm_parameters
        )

    def uses(self, linear: LinearShape) -> int:
        """How many times a token meets this matrix."""
        return self.chosen if linear.routed else 1

    @cached_property
    def parameters(self) -> int:
        copies = sum(x.parameters() * (self.experts if x.routed else 1) for x in self.linears)
        return round(copies) + self.norm_parameters

    @cached_property
    def active_parameters(self) -> int:
        used = sum(x.parameters() * self.uses(x) for x in self.linears)
        return round(used) + self.norm_parameters

    @cached_property
    def inner_width(self) -> int:
        """Numbers per token at the MLP's widest, over all the experts that it meets."""
        return sum(x.inputs * self.uses(x) for x in self.mlp if x.split == "inputs")


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model, which are all that the cost model needs. `read_model` makes one."""

    name: str
    hidden: int
    vocabulary: int
    blocks: tuple[BlockShape, ...]
    """The decoder, in order."""
    tied: bool = False
    positions: int = 0
    """Rows of a learned position embedding."""
    capped_logits: bool = False
    vision: BlockShape | None = None
    vision_stem: int = 0
    """Parameters of the vision tower outside its blocks: patch embedding and projectors."""

    @cached_property
    def layers(self) -> tuple[int, ...]:
        """For each decoder layer, its index in `blocks`."""
        return tuple(i for i, block in enumerate(self.blocks) for _ in range(block.count))

    @property
    def experts(self) -> int:
        return max(block.experts for block in self.blocks)

    @property
    def final_norm(self) -> int:
        return self.hidden * (1 + self.blocks[-1].layer_norm)

    @property
    def parameters(self) -> int:
        """Every parameter, a tied one once."""
        blocks = (*self.blocks, self.vision) if self.vision else self.blocks
        rows = self.vocabulary * (1 if self.tied else 2) + self.positions
        inside = sum(block.count * block.parameters for block in blocks)
        return inside + rows * self.hidden + self.final_norm + self.vision_stem
