"""A mixture of SwiGLU experts as two grouped products, over the tokens sorted by expert."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.core.kernels.pointwise import Gate
from meshloom.core.utils.tensors import compute_dtype, without_autocast

if TYPE_CHECKING:
    from meshloom.core.kernels.table import DeviceKernels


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


def mix(
    kernels: DeviceKernels,
    tokens: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
) -> Tensor:
    """Implements `api.Kernels.experts`."""
    wanted, order = chosen.flatten().sort(stable=True)
    groups, dtype = Groups(wanted, len(down)), compute_dtype(tokens)
    with without_autocast(tokens):
        rows = tokens.to(dtype)[order // chosen.shape[1]]
        rows = GroupedProduct.apply(rows, gate_up.to(dtype), groups, kernels)  # type: ignore[no-untyped-call]
        rows = Gate.apply(*rows.chunk(2, dim=1), kernels)  # type: ignore[no-untyped-call]
        rows = GroupedProduct.apply(rows, down.to(dtype), groups, kernels)  # type: ignore[no-untyped-call]
    by_token = rows.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    mixed: Tensor = (by_token * weights.unsqueeze(-1)).sum(1)
    return mixed.to(tokens.dtype)


class GroupedProduct(torch.autograd.Function):
    """Each group of rows [n, in] through its own linear layer of [experts, out, in]."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, groups: Groups, kernels: DeviceKernels
    ) -> Tensor:
        ctx.groups, ctx.kernels = groups, kernels
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights)
        result: Tensor = kernels.experts(rows, weights.mT, groups)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        api.refuse_double_backward()
        (rows, weights), kernels, groups = ctx.saved_tensors, ctx.kernels, ctx.groups
        wants_rows, wants_weights = ctx.needs_input_grad[:2]
        to_rows = kernels.experts(upstream, weights, groups) if wants_rows else None
        if not wants_weights:
            return to_rows, None, None, None
        return to_rows, kernels.experts_weight_gradient(upstream, rows, groups), None, None


def plain_experts(rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    result = rows.new_empty(len(rows), weights.shape[2])
    parts = rows.split(groups.sizes), weights, result.split(groups.sizes)
    for own, weight, part in zip(*parts, strict=True):
        torch.mm(own, weight, out=part)
    return result


def plain_experts_weight_gradient(upstream: Tensor, rows: Tensor, groups: Groups) -> Tensor:
    result = rows.new_empty(len(groups.sizes), upstream.shape[1], rows.shape[1])
    parts = upstream.split(groups.sizes), rows.split(groups.sizes), result
    for gradient, own, part in zip(*parts, strict=True):
        torch.mm(gradient.T, own, out=part)
    return result
