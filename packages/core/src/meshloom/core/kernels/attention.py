"""Causal attention within each sequence of a micro-batch. A mask would pay for the whole square."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from meshloom.core import api
from meshloom.core.kernels.projections import mark_recomputable
from meshloom.core.utils.tensors import causal_mask, compute_dtype
from meshloom.core.utils.torch_private import is_fake

_SMALLEST_BAND, _LARGEST_BAND = 16, 512

Transfer = Callable[[NDArray[np.integer]], Tensor]


class PackedCausalAttention:
    """The attention of one micro-batch, for all layers.

    Args:
        positions: For each sequence, where its tokens lie in the micro-batch.
        shared_prefix_lens: For each sequence, how many leading tokens it shares with another.
            Those tokens give it keys and values, and the other sequence computes their outputs.
        transfer: Copies an index array to the device.
        kernel: The accelerator's kernel. Without one, torch runs a sequence at a time.
    """

    def __init__(
        self,
        positions: Sequence[NDArray[np.int64]],
        shared_prefix_lens: Sequence[int],
        transfer: Transfer,
        kernel: api.PackedAttention | None = None,
    ) -> None:
        self._kernel, self._transfer = kernel, transfer
        self._masks: dict[tuple[object, ...], Tensor] = {}
        pairs = zip(positions, shared_prefix_lens, strict=True)
        self._parts = [(at, n) for at, n in pairs if n < len(at)]
        self._keys = None
        if any(shared_prefix_lens):
            self._keys = transfer(np.concatenate([at for at, _ in self._parts]))

    @cached_property
    def _lengths(self) -> api.SequenceLengths:
        sizes = np.array([(0, 0), *((len(at) - n, len(at)) for at, n in self._parts)]).T
        queries, keys = sizes[:, 1:].tolist()
        return api.SequenceLengths(queries, keys, self._transfer(sizes.cumsum(1)).int())

    @cached_property
    def _shapes(self) -> list[tuple[int, int, int]]:
        """Without a kernel: each sequence's queries, its keys, and the queries to drop after.

        A masked call computes its whole rectangle, and a causal one half of its square. So a
        short prefix's queries are computed again.
        """
        sizes = ((len(at), n) for at, n in self._parts)
        return [(size - n, size, 0) if 2 * n > size else (size, size, n) for size, n in sizes]

    @cached_property
    def _queries(self) -> Tensor | None:
        if not any(dropped for _, _, dropped in self._shapes):
            return None
        pairs = zip(self._parts, self._shapes, strict=True)
        return self._transfer(np.concatenate([at[-rows:] for (at, _), (rows, _, _) in pairs]))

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
        q, k, v = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
        k, v = _gathered(k, self._keys), _gathered(v, self._keys)
        # A dry run keeps the same tensors either way, and would be slow in a kernel's loops.
        if self._kernel and not dropout and not is_fake(q):
            output = self._kernel(q, k, v, self._lengths, scale, window)
            if output is not None:
                return output.unsqueeze(0)
        attention = partial(scaled_dot_product_attention, dropout_p=dropout, scale=scale)
        outputs = self._one_by_one(attention, _gathered(q, self._queries), k, v, window)
        if len(outputs) == 1:
            return outputs[0].unsqueeze(0)
        return mark_recomputable(_joined(*outputs), _joined, *outputs).unsqueeze(0)

    def _one_by_one(
        self, attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> list[Tensor]:
        # Neighbours of one shape, the usual case in pretraining, go through as one batch.
        runs = [(shape, len(list(same))) for shape, same in itertools.groupby(self._shapes)]
        pieces = [
            states.split([shape[side] * count for shape, count in runs])
            for states, side in ((q, 0), (k, 1), (v, 1))
        ]
        outputs: list[Tensor] = []
        for ((rows, length, dropped), count), *states in zip(runs, *pieces, strict=True):
            q, k, v = (piece.unflatten(0, (count, -1)).transpose(1, 2) for piece in states)
            if window and length > window:
                for one in zip(q[:, :, dropped:].split(1), k.split(1), v.split(1), strict=True):
                    outputs += self._in_bands(attention, *one, window)
                continue
            if rows < length:
                output = self._after_prefix(attention, q, k, v, None)
            else:
                if q.device.type != "cpu" and (group := q.shape[1] // k.shape[1]) > 1:
                    # Without FlashAttention, grouped heads take the kernel that keeps every score.
                    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
                output = attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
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
            # Additive, or each layer would make and keep such a copy.
            self._masks[kind] = causal_mask(rows, before + rows, window, q).repeat(group, 1)
        # Not every fused kernel takes both a mask and grouped heads: a group becomes more rows.
        folded = q.reshape(count, k.shape[1], group * rows, size)
        return attention(folded, k, v, attn_mask=self._masks[kind]).reshape(count, heads, rows, -1)


def _gathered(states: Tensor, index: Tensor | None) -> Tensor:
    if index is None:
        return states
    # In two dimensions the backward pass adds whole rows, and not one value at a time.
    return states.flatten(1).index_select(0, index).view(-1, *states.shape[1:])


def _joined(*outputs: Tensor) -> Tensor:
    return torch.cat(outputs)
