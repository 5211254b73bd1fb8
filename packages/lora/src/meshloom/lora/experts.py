"""Adapters on fused experts, whose weights are one parameter [experts, outputs, inputs], and on
routers. Neither is a linear layer, so their modules are given the adapted weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshloom.lora.codec import BlockCodec
from meshloom.lora.matmul import compute_dtype

FUSED = ("gate_up_proj", "up_proj", "down_proj")
"""transformers' fused parameters, in their order. Experts without a gate have the second."""


def is_fused(name: str, parameter: Tensor) -> bool:
    return parameter.dim() == 3 and name.rpartition(".")[2] in FUSED


def is_router(module: nn.Module) -> bool:
    """Whether it is a router of transformers that holds its own matrix [experts, hidden]."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return type(module).__name__.endswith("Router") and weight is not None and weight.dim() == 2


def stores_transposed(experts: nn.Module) -> bool:
    """gpt-oss has [experts, inputs, outputs]. PEFT's factors are then ours, swapped."""
    return bool(getattr(experts, "is_transposed", False))


def adapt(experts: nn.Module, parameter: str, rank: int, scale: float) -> None:
    """Add A [experts, rank, inputs] and B [experts, outputs, rank] to a fused parameter.

    A router's have no dimension [experts].
    """
    *count, outputs, inputs = experts.get_parameter(parameter).shape
    for factor, shape in {"A": (*count, rank, inputs), "B": (*count, outputs, rank)}.items():
        experts.register_parameter(f"{parameter}_lora_{factor}", nn.Parameter(torch.empty(shape)))
    _swap_class(experts)
    vars(experts)["lora_scales"][parameter] = scale


def quantize(experts: nn.Module, parameter: str, codec: BlockCodec) -> None:
    """Make the experts decode `parameter` with `codec` in each pass."""
    _swap_class(experts)
    vars(experts)["codecs"][parameter] = codec


def with_attributes(module: nn.Module, base: Any, **others: Any) -> Any:
    """Return a shallow copy of `module`, of the class `base`, with some attributes replaced."""
    view = object.__new__(base)
    vars(view).update(vars(module), **others)
    return view


def _swap_class(experts: nn.Module) -> None:
    if "lora_scales" not in vars(experts):
        base: Any = type(experts)
        experts.__class__ = _adapted(base)
        vars(experts).update(lora_scales={}, codecs={})


@functools.cache
def _adapted(base: Any) -> Any:
    """A subclass whose forward sees the adapted weights, so that the model's own kernels run."""

    def run(self: Any, tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
        weights = {name: getattr(self, name) for name in (*self.codecs, *self.lora_scales)}
        for name, codec in self.codecs.items():
            if weights[name].dtype == torch.uint8:  # calibration has plain values
                weights[name] = codec.decode(weights[name], compute_dtype(tokens))
        for name, scale in self.lora_scales.items():
            a, b = (getattr(self, f"{name}_lora_{factor}") for factor in "AB")
            add = torch.baddbmm if a.dim() == 3 else torch.addmm
            weights[name] = add(weights[name], b, a, alpha=scale)
        return base.forward(with_attributes(self, base, **weights), tokens, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.codecs:  # those kernels would keep the decoded weights for the backward pass
            return checkpoint(run, self, *args, use_reentrant=False, **kwargs)
        return run(self, *args, **kwargs)

    return type(base.__name__, (base,), {"forward": forward})


def to_peft(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """PEFT stores two matrices: A's rows by expert then rank, B's columns by rank then expert."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def from_peft(a: Tensor, b: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    return a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)
