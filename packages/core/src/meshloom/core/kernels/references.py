"""The entries of `api.KernelTable` in plain torch, for any device. Attention has its own file."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import silu

from meshloom.core import api
from meshloom.core.utils.tensors import at_least_fp32


def norm(rows: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=at_least_fp32(rows.dtype))
    inverse = length.square_().div_(rows.shape[-1]).add_(eps).rsqrt_()
    unit = (rows * inverse).to(rows.dtype)
    return unit.to(torch.promote_types(rows.dtype, weight.dtype)).mul_(weight), inverse


def norm_backward(
    upstream: Tensor, rows: Tensor, inverse: Tensor, weight: Tensor, is_trained: bool
) -> tuple[Tensor, Tensor | None]:
    upstream, gain = upstream.to(inverse.dtype), weight.to(inverse.dtype)
    products = upstream * rows
    to_weight = (inverse.T @ products)[0] if is_trained else None
    along = (products @ gain).unsqueeze(1).mul_(inverse.square()).div_(-rows.shape[-1])
    del products
    return (rows * along).addcmul_(upstream, gain).mul_(inverse), to_weight


def gate(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def gate_backward(upstream: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(upstream, gate).mul_(up), silu(gate).mul_(upstream)


def rotary(states: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    result, half, sign = states * cos, states.shape[-1] // 2, -1 if transposed else 1
    sines = sin.chunk(2, dim=-1)[::sign]
    result[..., :half].addcmul_(states[..., half:], sines[0], value=-sign)
    result[..., half:].addcmul_(states[..., :half], sines[1], value=sign)
    return result.to(states.dtype)


def loss(logits: Tensor, targets: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    # torch's own kernel, so that the rounding is that of every other trainer. Summing the
    # exponentials apart is closer to exact, but moves a real model's gradients by 4e-4.
    exact, column = logits.to(at_least_fp32(logits.dtype)), targets.unsqueeze(1)
    losses = -torch.log_softmax(exact, 1, out=exact).gather(1, column).squeeze(1)
    exact.exp_().scatter_add_(1, column, exact.new_full(column.shape, -1))
    return losses, logits.copy_(exact if factor == 1 else exact.mul_(factor))


def loss_weight_gradient(total: Tensor, gradient: Tensor, rows: Tensor) -> Tensor:
    if total.dtype == gradient.dtype:
        return total.addmm_(gradient.T, rows)
    # A mean over the rows, by a power of two: their sum could overflow fp16.
    count = 1 << len(rows).bit_length()
    return total.add_(gradient.T @ (rows / count), alpha=count)


class Groups:
    """Implements `api.Groups`, from each row's expert. The rows must be sorted by expert."""

    def __init__(self, experts_of_rows: Tensor, experts: int) -> None:
        self._experts_of_rows, self._experts = experts_of_rows, experts

    @cached_property
    def ends(self) -> Tensor:
        # Not `bincount`, which waits for the device to learn the largest value.
        experts = torch.arange(self._experts, device=self._experts_of_rows.device)
        return torch.searchsorted(self._experts_of_rows, experts, right=True, out_int32=True)

    @cached_property
    def sizes(self) -> list[int]:
        """The rows of each group. Reading them waits for the device."""
        return api.count_rows(self._experts_of_rows, self._experts)


def experts(rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    result = rows.new_empty(len(rows), weights.shape[2])
    parts = rows.split(groups.sizes), weights, result.split(groups.sizes)
    for own, weight, part in zip(*parts, strict=True):
        torch.mm(own, weight, out=part)
    return result


def experts_weight_gradient(upstream: Tensor, rows: Tensor, groups: Groups) -> Tensor:
    result = rows.new_empty(len(groups.sizes), upstream.shape[1], rows.shape[1])
    parts = upstream.split(groups.sizes), rows.split(groups.sizes), result
    for gradient, own, part in zip(*parts, strict=True):
        torch.mm(gradient.T, own, out=part)
    return result


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    # Row by row: one fp32 sum over millions of values loses digits, differently on each layout.
    return torch.stack([torch.linalg.vector_norm(x, dim=-1).square().sum() for x in tensors])
