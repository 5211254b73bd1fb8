"""Causal attention on the CPU, a band of queries at a time.

torch's kernel skips hidden keys only in blocks of 512, so on a short sequence it computes the
whole square. Here each band gets the keys within its reach, and writes into shared results.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.core.precision import without_autocast
from meshloom.core.torch_private import host_attention, host_attention_backward

_ROWS = 96
_LONGEST = 2048
"""Beyond this, one call for the whole sequence is as fast."""

_Band = tuple[slice, slice]
"""Queries, and the keys within their reach. The last query is at the last key."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: api.Spans,
    scale: float | None,
    window: int | None,
) -> Tensor | None:
    """Implements `api.PackedAttention`. In 16 bits, summing over the bands would lose digits."""
    if query.dtype.itemsize < 4 or max(spans.keys) > _LONGEST or key.shape != value.shape:
        return None
    bands = list(bands_of(spans.queries, spans.keys, window))
    with without_autocast(query):
        output: Tensor = BandedAttention.apply(query, key, value, bands, scale, window)  # type: ignore[no-untyped-call]
    return output


def bands_of(queries: Sequence[int], keys: Sequence[int], window: int | None) -> Iterator[_Band]:
    row = column = 0
    for rows, length in zip(queries, keys, strict=True):
        count, before = -(-rows // _ROWS), length - rows
        edges = (rows * index // max(count, 1) for index in range(count + 1))
        for start, stop in itertools.pairwise(edges):
            first = max(before + start - window + 1, 0) if window else 0
            yield slice(row + start, row + stop), slice(column + first, column + before + stop)
        row, column = row + rows, column + length


@functools.cache
def _largest_mask(rows: int, window: int | None, dtype: torch.dtype) -> Tensor:
    visible = torch.ones(rows, _LONGEST, dtype=torch.bool).tril(_LONGEST - rows)
    visible = visible.triu(_LONGEST - rows - window + 1) if window else visible
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


def _mask(band: _Band, window: int | None, dtype: torch.dtype) -> Tensor:
    rows, reach = band
    return _largest_mask(_ROWS, window, dtype)[rows.start - rows.stop :, reach.start - reach.stop :]


def _by_head(states: Tensor) -> Tensor:
    """[tokens, heads, size] as [1, heads, tokens, size]. The kernel needs each size in a row."""
    return (states if states.stride(-1) == 1 else states.contiguous()).transpose(0, 1).unsqueeze(0)


class BandedAttention(torch.autograd.Function):
    """Takes states as [tokens, heads, size], the bands, the scale and the window."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bands: Sequence[_Band],
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        output, totals = query.new_empty(query.shape), query.new_empty(*query.shape[:2], 1)
        q, k, v, out, total = map(_by_head, (query, key, value, output, totals))
        for band in bands:
            rows, reach = band
            states = q[:, :, rows], k[:, :, reach], v[:, :, reach]
            mask = _mask(band, window, query.dtype)
            out[:, :, rows], total[:, :, rows, 0] = host_attention(
                *states, attn_mask=mask, scale=scale
            )
        ctx.settings = bands, scale, window
        ctx.save_for_backward(query, key, value, output, totals)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        api.refuse_double_backward()
        saved, (bands, scale, window) = ctx.saved_tensors, ctx.settings
        g, q, k, v, out, total = map(_by_head, (upstream, *saved))
        gradients = upstream.new_empty(saved[0].shape), *(x.new_zeros(x.shape) for x in saved[1:3])
        to_q, to_k, to_v = map(_by_head, gradients)
        for band in bands:
            rows, reach = band
            states = q[:, :, rows], k[:, :, reach], v[:, :, reach]
            results, mask = (out[:, :, rows], total[:, :, rows, 0]), _mask(band, window, q.dtype)
            to_q[:, :, rows], by_key, by_value = host_attention_backward(
                g[:, :, rows], *states, *results, 0.0, False, attn_mask=mask, scale=scale
            )
            to_k[:, :, reach].add_(by_key)
            to_v[:, :, reach].add_(by_value)
        return *gradients, None, None, None
