"""FlashAttention through torch, for sequences that share no prefix."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from meshloom.core import api
from meshloom.core.utils.torch_private import grouped_heads_option

_GROUPED = grouped_heads_option(varlen_attn)
_BATCHED_MULTIPLE = 512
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
    size, longest = query.shape[-1], max(sequences.keys)
    is_plain = not softcap and sinks is None and sequences.queries == sequences.keys
    if (
        not is_plain
        or query.dtype.itemsize != 2
        or size % 8
        or size > 256
        or key.shape != value.shape
    ):
        return None
    q, k, v = query.contiguous(), key.contiguous(), value.contiguous()
    window = window if window and window < longest else None
    # On a batch torch can use cuDNN, which is faster on Hopper. It makes a plan for each new
    # shape, so it gets only the even lengths of pretraining.
    if not window and longest == min(sequences.keys) and longest % _BATCHED_MULTIPLE == 0:
        q, k, v = (x.unflatten(0, (-1, longest)).transpose(1, 2) for x in (q, k, v))
        batch = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return batch.transpose(1, 2).flatten(0, 1)
    if sequences not in _CU_SEQLENS:
        _CU_SEQLENS[sequences] = sequences.upload(np.cumsum([0, *sequences.keys])).to(torch.int32)
    sizes = _CU_SEQLENS[sequences], _CU_SEQLENS[sequences], longest, longest
    window_size = (window - 1 if window else -1, 0)
    output = varlen_attn(q, k, v, *sizes, scale=scale, window_size=window_size, **_GROUPED)
    assert isinstance(output, Tensor)
    return output
