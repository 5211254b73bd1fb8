"""RMSNorm, SwiGLU and rotary positions. Each keeps only its inputs for the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from meshloom.core import api
from meshloom.core.kernels.cpu import native
from meshloom.core.kernels.projections import mark_recomputable, project
from meshloom.core.utils.tensors import at_least_fp32, without_autocast


def norm_forward(module: Any, eps: str, recomputable: bool, hidden: Tensor) -> Tensor:
    """The fused `forward` of an RMSNorm module, whose attribute `eps` holds its epsilon."""
    return rms_norm(hidden, module.weight, getattr(module, eps), recomputable=recomputable)


def mlp_forward(module: nn.Module, names: tuple[str, str, str], hidden: Tensor) -> Tensor:
    """The fused `forward` of a SwiGLU MLP, whose gate, up and down layers have these names."""
    gate, up, down = map(module.get_submodule, names)
    return project(gated(*project(hidden, gate, up)), down)[0]


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, *, recomputable: bool) -> Tensor:
    """With `recomputable`, a projection of the result computes it again and does not keep it."""
    with without_autocast(hidden):
        normed, inverse = RmsNorm.apply(hidden, weight, eps)  # type: ignore[no-untyped-call]
    return mark_recomputable(normed, _normed, hidden, inverse, weight) if recomputable else normed


def _normed(hidden: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
    unit = (hidden * inverse).to(hidden.dtype)
    return unit.to(torch.promote_types(hidden.dtype, weight.dtype)).mul_(weight)


class RmsNorm(torch.autograd.Function):
    """RMSNorm of [..., hidden]. Returns the result and 1 / rms."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        exact = at_least_fp32(hidden.dtype)
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=exact)
        inverse = length.square_().div_(hidden.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, inverse, weight)
        ctx.mark_non_differentiable(inverse)
        return _normed(hidden, inverse, weight), inverse

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        api.refuse_double_backward()
        hidden, inverse, weight = ctx.saved_tensors
        width, gain = hidden.shape[-1], weight.to(inverse.dtype)
        rows, inverse = hidden.reshape(-1, width), inverse.reshape(-1, 1)
        upstream = upstream.reshape(-1, width).to(inverse.dtype)
        products = upstream * rows
        to_weight = (inverse.T @ products)[0] if ctx.needs_input_grad[1] else None
        along = (products @ gain).unsqueeze(1).mul_(inverse.square()).div_(-width)
        del products
        to_rows = (rows * along).addcmul_(upstream, gain).mul_(inverse)
        return to_rows.view(hidden.shape), to_weight, None


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return mark_recomputable(Gate.apply(gate, up), _gated, gate, up)  # type: ignore[no-untyped-call]


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return native.gate_forward(gate, up) if native.takes_gate(gate, up) else silu(gate).mul_(up)


class Gate(torch.autograd.Function):
    """SwiGLU's activation, on two tensors of one shape."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        api.refuse_double_backward()
        gate, up = ctx.saved_tensors
        if native.takes_gate(gate, up, upstream):
            return native.gate_backward(gate, up, upstream)
        return torch.ops.aten.silu_backward(upstream, gate).mul_(up), _gated(gate, upstream)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Implements `api.Kernels.rotate`."""
    if cos.requires_grad or sin.requires_grad:
        raise api.RunError("The fused rotation cannot train its angles. Set train.fuse=false.")
    turned: Tensor = Rotation.apply(states, cos, sin)  # type: ignore[no-untyped-call]
    return turned


def _turned(states: Tensor, cos: Tensor, sines: tuple[Tensor, ...], sign: int) -> Tensor:
    result, half = states * cos, states.shape[-1] // 2
    result[..., :half].addcmul_(states[..., half:], sines[0], value=-sign)
    result[..., half:].addcmul_(states[..., :half], sines[1], value=sign)
    return result.to(states.dtype)


class Rotation(torch.autograd.Function):
    """Rotary positions. The backward pass is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(states, cos, sin.chunk(2, dim=-1), 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        api.refuse_double_backward()
        cos, sin = ctx.saved_tensors
        return _turned(upstream, cos, sin.chunk(2, dim=-1)[::-1], -1), None, None
