"""Causal attention as plain products, a band of queries at a time.

torch's own kernel for the CPU skips hidden keys only in blocks of 512, so on short sequences it
computes the whole square.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.core.precision import without_autocast

_ROWS = 64
_LONGEST = 2048
"""Beyond this a band's scores leave the cache, and torch's kernel is as fast."""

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
    """Implements `api.PackedAttention`."""
    if query.dtype.itemsize < 4 or max(spans.keys) > _LONGEST:
        return None
    bands = list(bands_of(spans.queries, spans.keys, window))
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    with without_autocast(query):
        output: Tensor = BandedAttention.apply(query, key, value, bands, factor, window)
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


def _folded(states: Tensor, kv_heads: int) -> Tensor:
    """[tokens, heads, size] as [key-value heads, tokens, their heads, size]."""
    return states.unflatten(1, (kv_heads, states.shape[1] // kv_heads)).transpose(0, 1)


@functools.lru_cache(maxsize=256)
def _hidden(rows: int, columns: int, window: int | None, device: torch.device) -> Tensor:
    """[rows, 1, columns]: what to add to the scores of the last `columns` keys."""
    visible = torch.ones(rows, columns, dtype=torch.bool, device=device).tril(columns - rows)
    visible = visible.triu(columns - rows - window + 1) if window else visible
    return torch.where(visible, 0.0, -torch.inf).unsqueeze(1)


def _weights(scaled: Tensor, key: Tensor, window: int | None) -> Tensor:
    """The softmax of one band: [key-value heads, rows * their heads, keys]."""
    rows, group = scaled.shape[1:3]
    scores = torch.bmm(scaled.flatten(1, 2), key.mT)
    columns = key.shape[1] if window and key.shape[1] > window else rows
    scores.unflatten(1, (rows, group))[..., -columns:].add_(
        _hidden(rows, columns, window, key.device)
    )
    return torch.softmax(scores, -1, out=scores)


def _scaled(query: Tensor, kv_heads: int, scale: float) -> Tensor:
    folded = _folded(query, kv_heads)
    return torch.mul(folded, scale, out=query.new_empty(folded.shape))


class BandedAttention(torch.autograd.Function):
    """The backward pass forms each band's weights again, and keeps none."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bands: Sequence[_Band],
        scale: float,
        window: int | None,
    ) -> Tensor:
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        q, out = _scaled(query, key.shape[1], scale), _folded(output, key.shape[1])
        k, v = key.transpose(0, 1), value.transpose(0, 1)
        for rows, reach in bands:
            mixed = torch.bmm(_weights(q[:, rows], k[:, reach], window), v[:, reach])
            out[:, rows] = mixed.unflatten(1, (-1, q.shape[2]))
        ctx.settings = bands, scale, window
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        api.refuse_double_backward()
        (query, key, value, output), (bands, scale, window) = ctx.saved_tensors, ctx.settings
        heads, k, v = key.shape[1], key.transpose(0, 1), value.transpose(0, 1)
        means = _folded((upstream * output).sum(-1, keepdim=True), heads).contiguous()
        q, g = _scaled(query, heads, scale), _folded(upstream, heads)
        to_query, to_key, to_value = (
            query.new_empty(query.shape),
            *map(torch.zeros_like, (key, value)),
        )
        to_q, to_k, to_v = (
            _folded(to_query, heads),
            to_key.transpose(0, 1),
            to_value.transpose(0, 1),
        )
        for rows, reach in bands:
            weights, own = _weights(q[:, rows], k[:, reach], window), g[:, rows].flatten(1, 2)
            to_v[:, reach].add_(torch.bmm(weights.mT, own))
            to_scores = (
                torch.bmm(own, v[:, reach].mT).sub_(means[:, rows].flatten(1, 2)).mul_(weights)
            )
            to_k[:, reach].add_(torch.bmm(to_scores.mT, q[:, rows].flatten(1, 2)))
            moved = torch.bmm(to_scores, k[:, reach]).unflatten(1, (-1, q.shape[2]))
            torch.mul(moved, scale, out=to_q[:, rows])
        return to_query, to_key, to_value, None, None, None
