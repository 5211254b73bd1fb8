"""A micro-batch's attention on the CPU as one operation: in C where that can be, or in bands."""

from typing import Any

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.core.kernels.cpu import attention as bands
from meshloom.core.kernels.cpu import compiler
from meshloom.core.kernels.cpu import native as tiles
from meshloom.core.utils.tensors import without_autocast

_LONGEST = 2048
"""Beyond this, one call to torch for the whole sequence is as fast."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: api.SequenceLengths,
    scale: float | None,
    window: int | None,
) -> Tensor | None:
    """Implements `api.PackedAttention`. In 16 bits, summing over the bands would lose digits."""
    if query.dtype.itemsize < 4 or max(spans.keys) > _LONGEST or key.shape != value.shape:
        return None
    reach = bands.Reach(spans.queries, spans.keys, scale, window)
    with without_autocast(query):
        output: Tensor = CpuAttention.apply(query, key, value, reach)  # type: ignore[no-untyped-call]
    return output


class CpuAttention(torch.autograd.Function):
    """Takes states as [tokens, heads, size]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, reach: bands.Reach) -> Tensor:
        ctx.in_c, ctx.reach = tiles.takes(query, key, value, reach), reach
        output, totals = (tiles.forward if ctx.in_c else bands.forward)(query, key, value, reach)
        ctx.save_for_backward(query, key, value, output, totals)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        api.refuse_double_backward()
        saved = ctx.saved_tensors  # a hook may have put anything in their place
        in_c = ctx.in_c and compiler.can_read(upstream, *saved)
        return *(tiles.backward if in_c else bands.backward)(upstream, saved, ctx.reach), None
