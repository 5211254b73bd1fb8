"""FlashAttention through torch, for sequences that share no prefix."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from meshloom.core import api
from meshloom.core.utils import torch_private

_GROUPED = torch_private.grouped_heads_option(varlen_attn)
_BATCHED_MULTIPLE = 512
_PADDING_ROWS, _HARMLESS_ROWS = 128, 8192
"""The backward pass sums the queries' gradient in fp32, with so many spare rows for each sequence.
A rank of a ring has a few tokens of every document, and would need many times its own memory."""
_CU_SEQLENS: WeakKeyDictionary[api.PackedSequences, Tensor] = WeakKeyDictionary()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: api.PackedSequences,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor | None:
    """An `api.KernelTable.attention`."""
    if sinks is not None or not _takes(query, key, value, sequences, softcap):
        return None
    longest = max(sequences.keys)
    q, k, v = query.contiguous(), key.contiguous(), value.contiguous()
    window = window if window and window < longest else None
    # On a batch torch can use cuDNN, which is faster on Hopper. It makes a plan for each new
    # shape, so it gets only the even lengths of pretraining.
    if not window and longest == min(sequences.keys) and longest % _BATCHED_MULTIPLE == 0:
        q, k, v = (x.unflatten(0, (-1, longest)).transpose(1, 2) for x in (q, k, v))
        batch = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return batch.transpose(1, 2).flatten(0, 1)
    sizes, window_size = _sizes(sequences), (window - 1 if window else -1, 0)
    output = varlen_attn(q, k, v, *sizes, scale=scale, window_size=window_size, **_GROUPED)
    assert isinstance(output, Tensor)
    return output


def partial_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: api.PackedSequences,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor] | None:
    """An `api.KernelTable.partial_attention`."""
    if not _takes(query, key, value, sequences, softcap):
        return None
    output, totals, *_ = torch_private.flash_attention(
        query, key, value, *_sizes(sequences), return_debug_mask=False, **_options(scale, window)
    )
    return output, totals.T


def partial_attention_backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    totals: Tensor,
    sequences: api.PackedSequences,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, ...] | None:
    """An `api.KernelTable.partial_attention_backward`."""
    is_wasteful = _PADDING_ROWS * len(sequences.keys) > max(2 * len(query), _HARMLESS_ROWS)
    if is_wasteful or not _takes(query, key, value, sequences, softcap):
        return None
    states = upstream, query, key, value, output, totals.T.contiguous()
    # Only dropout reads these.
    seeds = {"rng_state": query.new_empty(2, dtype=torch.uint64), "unused": totals.new_empty(0)}
    gradients: tuple[Tensor, ...] = torch_private.flash_attention_backward(
        *states, *_sizes(sequences), **seeds, **_options(scale, window)
    )
    return gradients


def _takes(
    query: Tensor, key: Tensor, value: Tensor, sequences: api.PackedSequences, softcap: float | None
) -> bool:
    size, is_plain = query.shape[-1], not softcap and sequences.queries == sequences.keys
    fits = query.dtype.itemsize == 2 and size % 8 == 0 and size <= 256
    return is_plain and fits and key.shape == value.shape


def _sizes(sequences: api.PackedSequences) -> tuple[Tensor, Tensor, int, int]:
    """The bounds of the queries and of the keys, and the most of each in a sequence."""
    if sequences not in _CU_SEQLENS:
        _CU_SEQLENS[sequences] = sequences.upload(np.cumsum([0, *sequences.keys])).to(torch.int32)
    bounds, longest = _CU_SEQLENS[sequences], max(sequences.keys)
    return bounds, bounds, longest, longest


def _options(scale: float, window: int | None) -> dict[str, Any]:
    """As `varlen_attn` passes them."""
    sides = {"window_size_left": window - 1 if window else -1, "window_size_right": 0}
    return {"dropout_p": 0.0, "is_causal": not window, "scale": scale, **sides}
