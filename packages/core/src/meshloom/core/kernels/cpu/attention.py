"""Causal attention on the CPU with torch's kernel, a band of queries at a time.

That kernel skips hidden keys only in blocks of 512, so on a short sequence it computes the whole
square. Here each band gets the keys within its reach, and writes into shared results.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshloom.core.utils.torch_private import host_attention, host_attention_backward

_ROWS = 96


class Reach(NamedTuple):
    """How many queries and keys each sequence has. Its last query is at its last key."""

    queries: Sequence[int]
    keys: Sequence[int]
    scale: float | None
    window: int | None


def forward(query: Tensor, key: Tensor, value: Tensor, reach: Reach) -> tuple[Tensor, Tensor]:
    """Returns the output, and the logarithm of each softmax's denominator."""
    output, totals = query.new_empty(query.shape), query.new_empty(*query.shape[:2], 1)
    q, k, v, out, total = map(_by_head, (query, key, value, output, totals))
    for rows, keys, mask in _bands(reach, query):
        out[:, :, rows], total[:, :, rows, 0] = host_attention(
            q[:, :, rows], k[:, :, keys], v[:, :, keys], attn_mask=mask, scale=reach.scale
        )
    return output, totals


def backward(upstream: Tensor, saved: Sequence[Tensor], reach: Reach) -> tuple[Tensor, ...]:
    """`saved` is the arguments and the results of `forward`."""
    g, q, k, v, out, total = map(_by_head, (upstream, *saved))
    gradients = upstream.new_empty(saved[0].shape), *(x.new_zeros(x.shape) for x in saved[1:3])
    to_q, to_k, to_v = map(_by_head, gradients)
    for rows, keys, mask in _bands(reach, q):
        states = q[:, :, rows], k[:, :, keys], v[:, :, keys]
        results = out[:, :, rows], total[:, :, rows, 0]
        to_q[:, :, rows], by_key, by_value = host_attention_backward(
            g[:, :, rows], *states, *results, 0.0, False, attn_mask=mask, scale=reach.scale
        )
        to_k[:, :, keys].add_(by_key)
        to_v[:, :, keys].add_(by_value)
    return gradients


def _bands(reach: Reach, like: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Queries, the keys within their reach, and the mask between them."""
    row, column, longest = 0, 0, max(reach.keys, default=0)
    largest = causal_mask(min(_ROWS, longest), longest, reach.window, like)
    for rows, length in zip(reach.queries, reach.keys, strict=True):
        count, before = -(-rows // _ROWS), length - rows
        edges = (rows * index // max(count, 1) for index in range(count + 1))
        for start, stop in itertools.pairwise(edges):
            first = max(before + start - reach.window + 1, 0) if reach.window else 0
            mask = largest[start - stop :, first - before - stop :]
            yield (
                slice(row + start, row + stop),
                slice(column + first, column + before + stop),
                mask,
            )
        row, column = row + rows, column + length


def causal_mask(rows: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """What to add to the scores of a sequence's last queries."""
    visible = like.new_ones(rows, keys, dtype=torch.bool).tril(keys - rows)
    visible = visible.triu(keys - rows - window + 1) if window else visible
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)


def _by_head(states: Tensor) -> Tensor:
    """[tokens, heads, size] as [1, heads, tokens, size]. The kernel needs each size in a row."""
    return (states if states.stride(-1) == 1 else states.contiguous()).transpose(0, 1).unsqueeze(0)
