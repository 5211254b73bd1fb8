"""Causal attention within each sequence of a micro-batch. A mask would pay for the whole square."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from meshloom.core import api
from meshloom.core.fused.remaking import offer
from meshloom.core.precision import compute_dtype

_SMALLEST_BAND, _LARGEST_BAND = 16, 512

Transfer = Callable[[NDArray[np.integer]], Tensor]


class Attention:
    """For one micro-batch and all layers.

    `places` says where each sequence's tokens lie, and `borrowed` how many of them it takes from
    another. Those give it keys, and their own outputs are the lender's to compute.
    """

    def __init__(
        self,
        places: Sequence[NDArray[np.int64]],
        borrowed: Sequence[int],
        transfer: Transfer,
        kernel: api.PackedAttention | None = None,
    ) -> None:
        self._kernel, self._masks = kernel, dict[tuple[object, ...], Tensor]()
        parts = [(at, n) for at, n in zip(places, borrowed, strict=True) if n < len(at)]
        # A masked call computes its whole rectangle, and a causal one half of its square. So a
        # short prefix's queries are computed again, and dropped.
        skipped = [n if kernel or 2 * n > len(at) else 0 for at, n in parts]
        self._shapes = [
            (len(at) - s, len(at), n - s) for (at, n), s in zip(parts, skipped, strict=True)
        ]
        self._queries = self._keys = None
        if any(borrowed):
            self._keys = transfer(np.concatenate([at for at, _ in parts]))
        if any(dropped for _, _, dropped in self._shapes):
            pairs = zip(parts, skipped, strict=True)
            self._queries = transfer(np.concatenate([at[s:] for (at, _), s in pairs]))
        if kernel:
            sizes = np.array([(0, 0), *(shape[:2] for shape in self._shapes)]).T
            self._edges = transfer(sizes.cumsum(1)).int().contiguous(), sizes.max(1).tolist()

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None,
        dropout: float,
        window: int | None = None,
    ) -> Tensor:
        """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size]."""
        dtype = compute_dtype(query)
        q, k, v = (
            _gathered(states[0].transpose(0, 1).to(dtype), index)
            for states, index in ((query, self._queries), (key, self._keys), (value, self._keys))
        )
        if self._kernel and not dropout:
            (q_edges, k_edges), longest = self._edges
            output = self._kernel(q, k, v, q_edges, k_edges, *longest, scale, window)
            if output is not None:
                return output.unsqueeze(0)
        attention = partial(scaled_dot_product_attention, dropout_p=dropout, scale=scale)
        outputs = self._one_by_one(attention, q, k, v, window)
        if len(outputs) == 1:
            return outputs[0].unsqueeze(0)
        return offer(_joined(*outputs), _joined, *outputs).unsqueeze(0)

    def _one_by_one(
        self, attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> list[Tensor]:
        # Neighbours of one shape, the usual case in pretraining, go through as one batch.
        runs = [(shape, len(list(same))) for shape, same in itertools.groupby(self._shapes)]
        pieces = [
            states.split([shape[side] * count for shape, count in runs])
            for states, side in ((q, 0), (k, 1), (v, 1))
        ]
        outputs = []
        for ((rows, length, dropped), count), *states in zip(runs, *pieces, strict=True):
            q, k, v = (piece.unflatten(0, (count, -1)).transpose(1, 2) for piece in states)
            if window and length > window:
                for one in zip(q[:, :, dropped:].split(1), k.split(1), v.split(1), strict=True):
                    outputs += self._in_bands(attention, *one, window)
                continue
            if rows < length:
                output = self._after_prefix(attention, q, k, v, None)
            else:
                output = attention(q, k, v, is_causal=True, enable_gqa=True)
            output = output.transpose(1, 2)
            outputs.append((output[:, dropped:] if dropped else output).flatten(0, 1))
        return outputs

    def _in_bands(
        self, attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, window: int
    ) -> Iterator[Tensor]:
        """Give each band of queries only the keys within its reach, so that the cost is linear."""
        stop = k.shape[2] - q.shape[2]
        for band in q.split(min(max(window, _SMALLEST_BAND), _LARGEST_BAND), dim=2):
            stop += band.shape[2]
            reach = slice(max(stop - band.shape[2] - window + 1, 0), stop)
            output = self._after_prefix(attention, band, k[:, :, reach], v[:, :, reach], window)
            yield output[0].transpose(0, 1)

    def _after_prefix(
        self, attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> Tensor:
        """The queries are the last of their sequence."""
        count, heads, rows, size = q.shape
        group, before = heads // k.shape[1], k.shape[2] - rows
        if (kind := (rows, before, window, group, q.dtype)) not in self._masks:
            visible = q.new_ones(rows, before + rows, dtype=torch.bool).tril(before)
            visible = visible.triu(before - window + 1) if window else visible
            # Additive, or each layer would make and keep such a copy.
            additive = q.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
            self._masks[kind] = additive.repeat(group, 1)
        # Not every fused kernel takes both a mask and grouped heads: a group becomes more rows.
        folded = q.reshape(count, k.shape[1], group * rows, size)
        return attention(folded, k, v, attn_mask=self._masks[kind]).reshape(count, heads, rows, -1)


def _gathered(states: Tensor, index: Tensor | None) -> Tensor:
    return states if index is None else states.index_select(0, index)


def _joined(*outputs: Tensor) -> Tensor:
    return torch.cat(outputs)
