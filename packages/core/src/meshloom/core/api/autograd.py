"""How a custom `autograd.Function` is declared, so that the conformance suite can check it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from meshloom.core.api.component import Component

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

AutogradFeature = Literal[
    "double_backward",
    "forward_mode",
    "forward_over_backward",
    "vmap",
    "autocast",
    "recompute",
    "compile",
    "non_contiguous",
    "empty",
]


class Draw(Protocol):
    """Makes the sample inputs of a check. They are seeded, and on the device that is checked."""

    device: torch.device
    dtype: torch.dtype
    rows: int
    """A size for whichever dimension may be empty: a few, and 0 in the check of empty inputs."""
    mesh: DeviceMesh | None
    """For a collective, the one-dimensional mesh of its ranks."""
    rank: int
    """The rank whose inputs these are. It need not be this process's."""

    def floats(
        self, *shape: int, low: float = -1, high: float = 1, grad: bool = True, shared: bool = False
    ) -> torch.Tensor:
        """Uniform values of `dtype`. Each rank gets its own, unless they are `shared`."""

    def integers(self, below: int, *shape: int, shared: bool = False) -> torch.Tensor:
        """Uniform int64 values from 0."""


class AutogradFunction(Component):
    """Declares a custom `torch.autograd.Function`, so that `meshloom plugins check` can test it.

    A subclass implements `build`, `samples` and `reference`. The checks compare the Function's
    values and gradients with the reference's, in each mode that `supports` lists.
    """

    dtypes: ClassVar[tuple[str, ...]] = ("float64", "float32", "bfloat16")
    """The dtypes to check. Without float64, which finite differences need, gradients are compared
    only with the reference's."""
    supports: ClassVar[frozenset[AutogradFeature]] = frozenset(
        {"autocast", "recompute", "compile", "non_contiguous", "empty"}
    )
    """The modes that work, besides the backward pass. Any other must raise an error, and never give
    a wrong value."""
    in_place: ClassVar[tuple[int, ...]] = ()
    """The positions of the arguments that it overwrites."""
    non_differentiable: ClassVar[tuple[int, ...]] = ()
    """The positions of the outputs that have no gradient."""
    device_types: ClassVar[tuple[str, ...]] = ()
    """The device types that it is limited to. If empty, it runs on all."""
    ranks: ClassVar[int] = 1
    """The number of ranks to check on: more than one for a collective. The loss is then the sum of
    all ranks' losses."""
    replicated: ClassVar[bool] = False
    """For a collective: all ranks return the same outputs, which count once in the loss."""

    @abstractmethod
    def build(self) -> type[torch.autograd.Function]:
        """Return the class."""

    @abstractmethod
    def samples(self, draw: Draw) -> Iterable[tuple[Any, ...]]:
        """Yield the arguments of a few small calls. Tensors must not be nested in other values."""

    def call(self, *arguments: Any) -> Any:
        """Use the Function as its callers do. Returns a tensor or a tuple of tensors."""
        return self.build().apply(*arguments)

    @abstractmethod
    def reference(self, *arguments: Any) -> Any:
        """Compute what `call` does, in plain torch and without changing an argument.

        Floating-point tensors arrive as float64, on the CPU. For a collective, each argument is one
        rank's tuple of arguments, and the result is a list with each rank's result.
        """


def refuse_double_backward() -> None:
    """Call this first in a `backward` that cannot be differentiated.

    torch's `once_differentiable` raises only if the incoming gradient has a graph. Otherwise a
    gradient penalty silently counts as a constant.
    """
    import torch

    if torch.is_grad_enabled():
        raise RuntimeError("This operation has no double backward: leave out create_graph=True.")
