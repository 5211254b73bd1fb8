"""What a family declares so that core may do the same work faster."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Shortcuts:
    """Modules are named by their exact class, wherever they are in a block."""

    shared_prefixes: bool = False
    """Tokens meet only in `MicroBatch.attend`, and nothing reads an example's length. A prefix
    that examples have in common is then computed once."""
    norms: Mapping[type, str] = field(default_factory=dict)
    """Those that compute `weight * x / sqrt(mean(x²) + eps)`, with the attribute that is eps."""
    gated_mlps: Mapping[type, tuple[str, str, str]] = field(default_factory=dict)
    """Those that compute `down(silu(gate(x)) * up(x))`, with the names of these three."""


class Kernels(Protocol):
    """Core's fused operations, for a family that builds its attention from them."""

    def project(self, hidden: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
        """Return `layer(hidden)` for each layer, as one operation where they allow it."""

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turn each pair `(x[i], x[i + size / 2])` of the last dimension. The tables broadcast."""


class Factors(NamedTuple):
    """`x W' + bias + scale * x A' B'`."""

    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0


@runtime_checkable
class Factored(Protocol):
    """A transform's layer that can take part in a grouped projection."""

    def factors(self) -> Factors | None:
        """What its `forward` would compute now, or None if that is anything else."""
