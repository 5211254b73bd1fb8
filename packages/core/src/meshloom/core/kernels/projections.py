"""Linear layers that share an input, with any low-rank updates, as one operation.

The input is read once for all the updates, each update is added in place, and the input's
gradient is summed in place. The weights are not joined: FSDP and the checkpoints keep each apart.

To save memory, the outputs of RMSNorm and SwiGLU are not stored. They are marked with
`mark_recomputable`, and the backward pass of the projection that reads them recomputes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from meshloom.core import api
from meshloom.core.utils.tensors import compute_dtype, without_autocast
from meshloom.core.utils.torch_private import has_hooks, version_of, view_base

if TYPE_CHECKING:
    from meshloom.core.kernels.table import DeviceKernels

_FIRST_TENSOR = 4
_FIELDS = 4
_CPU_COLUMNS = 2048
_MARK = "meshloom_recompute"


@dataclass(frozen=True)
class RecomputeMark:
    """How to compute a tensor again, from tensors that autograd keeps anyway."""

    function: Callable[..., Tensor]
    """Returns the same values in the same order, in any shape."""
    sources: tuple[Tensor, ...]
    version: int
    """The tensor's version counter when it was marked."""


def mark_recomputable(result: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Mark `result` as equal to `function(*sources)`, and return it."""
    if result.requires_grad:
        kept = tuple(source.detach() for source in sources)
        setattr(result, _MARK, RecomputeMark(function, kept, version_of(result)))
    return result


def _mark_of(tensor: Tensor) -> RecomputeMark | None:
    """The mark of `tensor`, or of the tensor that it reshapes, unless that has changed since."""
    for marked in (tensor, view_base(tensor)):
        mark: RecomputeMark | None = getattr(marked, _MARK, None)
        if mark and marked is not None and marked.numel() == tensor.numel():
            in_order = marked.is_contiguous() and tensor.is_contiguous()
            return mark if in_order and version_of(marked) == mark.version else None
    return None


def project(kernels: DeviceKernels, hidden: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    """Implements `api.Kernels.project`."""
    found = [factors for factors in map(_factors, layers) if factors is not None]
    is_traced = torch.compiler.is_compiling()
    if len(found) < len(layers) or (is_traced and any(one.decode is not None for one in found)):
        return tuple(layer(hidden) for layer in layers)
    return _traced(hidden, found) if is_traced else grouped(kernels, hidden, found)


def _traced(hidden: Tensor, found: Sequence[api.Factors]) -> tuple[Tensor, ...]:
    """The same out of place: torch 2.11 compiles a Function that works in place wrongly."""
    outputs = [linear(hidden, layer.weight, layer.bias) for layer in found]
    stacked, ranks = _stacked(found)
    lows = () if stacked is None else linear(hidden, stacked).split(ranks, dim=-1)
    for index, (layer, low) in enumerate(zip(found, lows, strict=False)):
        if layer.b is not None:
            outputs[index] = outputs[index] + linear(low * layer.scale, layer.b)
    return tuple(outputs)


def grouped(
    kernels: DeviceKernels, hidden: Tensor, found: Sequence[api.Factors]
) -> tuple[Tensor, ...]:
    dtype = compute_dtype(hidden)
    given = (tensor for one in found for tensor in (one.weight, one.bias, one.a, one.b))
    tensors = [x.to(dtype) if x is not None and x.is_floating_point() else x for x in given]
    rows, settings = hidden.flatten(0, -2).to(dtype), tuple(one[_FIELDS:] for one in found)
    with without_autocast(hidden):
        outputs = Projections.apply(rows, kernels, _mark_of(hidden), settings, *tensors)  # type: ignore[no-untyped-call]
    return tuple(output.unflatten(0, hidden.shape[:-1]) for output in outputs)


def _factors(layer: nn.Module) -> api.Factors | None:
    if has_hooks(layer) or "forward" in vars(layer):
        return None
    if type(layer) is nn.Linear:
        return api.Factors(layer.weight, layer.bias)
    # Asking the protocol itself takes as long as a small product.
    factors: Callable[[], api.Factors | None] | None = getattr(layer, "factors", None)
    return None if factors is None else factors()  # torch 2.11 cannot trace a method's truth


def _layers(tensors: Sequence[Any], settings: Sequence[Any]) -> list[api.Factors]:
    starts = range(0, len(settings) * _FIELDS, _FIELDS)
    pairs = zip(starts, settings, strict=True)
    return [api.Factors(*tensors[at : at + _FIELDS], *rest) for at, rest in pairs]


def _matrix(layer: api.Factors, dtype: torch.dtype) -> Tensor:
    """A quantised weight is decoded for one product at a time, and only its bytes are kept."""
    return layer.decode(layer.weight, dtype) if layer.decode else layer.weight


def plain_product(total: Tensor | None, rows: Tensor, matrix: Tensor, scale: float) -> Tensor:
    """The reference of `api.KernelTable.product`."""
    if total is not None:
        return total.addmm_(rows, matrix, alpha=scale)
    # A CPU keeps a piece of a head in its cache, and not the whole.
    width = _CPU_COLUMNS if rows.is_cpu and matrix.shape[1] > 8 * _CPU_COLUMNS else None
    if scale == 1 and not width:
        return rows @ matrix
    result = rows.new_empty(len(rows), matrix.shape[1])
    for piece, part in zip(
        *(x.split(width or x.shape[1], 1) for x in (matrix, result)), strict=True
    ):
        part.addmm_(rows, piece, beta=0, alpha=scale)
    return result


def _stacked(layers: Sequence[api.Factors]) -> tuple[Tensor | None, list[int]]:
    """All the A's one above the other, and each layer's rank."""
    found = [layer.a for layer in layers if layer.a is not None]
    ranks = [0 if layer.a is None else len(layer.a) for layer in layers]
    return (torch.cat(found) if len(found) > 1 else next(iter(found), None)), ranks


def _b_gradient(upstream: Tensor, low: Tensor, scale: float) -> Tensor:
    """A CPU is faster with the thin matrix on the left, which would cost a GPU a copy."""
    if upstream.is_cpu:
        return plain_product(None, low.T, upstream, scale).T
    return plain_product(None, upstream.T, low, scale)


class Projections(torch.autograd.Function):
    """Takes rows [tokens, in], and at the end each layer's weight, bias, A and B.

    A thin product goes before the wide one, which then adds to its result at no cost.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        kernels: DeviceKernels,
        mark: RecomputeMark | None,
        settings: Sequence[Any],
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        layers, product = _layers(tensors, settings), kernels.product
        stacked, ranks = _stacked(layers)
        low = rows.new_empty(len(rows), 0) if stacked is None else product(None, rows, stacked.T, 1)
        outputs = []
        for layer, own in zip(layers, low.split(ranks, dim=1), strict=True):
            update = None if layer.b is None else product(None, own, layer.b.T, layer.scale)
            if layer.bias is None:
                outputs.append(product(update, rows, _matrix(layer, rows.dtype).T, 1))
            elif update is None:
                outputs.append(linear(rows, _matrix(layer, rows.dtype), layer.bias))
            else:
                outputs.append(
                    product(update.add_(layer.bias), rows, _matrix(layer, rows.dtype).T, 1)
                )
        wanted = ctx.needs_input_grad[_FIRST_TENSOR:]
        kept = () if not any(wanted[::2]) else mark.sources if mark else (rows,)
        ctx.settings, ctx.recompute = settings, mark.function if mark else None
        ctx.rows_shape, ctx.product = rows.shape, product
        ctx.save_for_backward(low, *tensors, *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        api.refuse_double_backward()
        (low, *saved), product = ctx.saved_tensors, ctx.product
        layers, kept = _layers(saved, ctx.settings), saved[len(ctx.settings) * _FIELDS :]
        rows: Any = None
        if kept:
            whole = ctx.recompute(*kept) if ctx.recompute else kept[0]
            rows = whole.reshape(ctx.rows_shape).to(low.dtype)
        stacked, ranks = _stacked(layers)
        pairs = list(zip(layers, upstream, strict=True))
        parts = [
            product(None, g, layer.b, layer.scale) for layer, g in pairs if layer.b is not None
        ]
        to_low = torch.cat(parts, dim=1) if len(parts) > 1 else next(iter(parts), low)
        to_a = (to_low.T @ rows).split(ranks) if parts and kept else [None] * len(layers)
        gradients: list[Tensor | None] = []
        for index, ((layer, g), own) in enumerate(zip(pairs, low.split(ranks, 1), strict=True)):
            weight, bias, a, b = ctx.needs_input_grad[_FIRST_TENSOR + index * _FIELDS :][:_FIELDS]
            gradients += [
                g.T @ rows if weight else None,
                g.sum(0) if bias else None,
                to_a[index] if a else None,
                _b_gradient(g, own, layer.scale) if b else None,
            ]
        del rows
        to_rows = None
        if ctx.needs_input_grad[0]:
            to_rows = None if stacked is None else product(None, to_low, stacked, 1)
            for layer, g in pairs:
                to_rows = product(to_rows, g, _matrix(layer, g.dtype), 1)
        return to_rows, None, None, None, *gradients
