"""torch_npu's fused norm, rotation and attention, within the limits that its manual states."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from meshloom.core import api

_MASK_SIDE = 2048
"""The side of the compressed causal mask, which stands for one of any size."""
_CAUSAL, _BAND = 3, 4
"""Values of `sparse_mode`. Both count from a sequence's last query and its last key."""
_MOST_SEQUENCES, _MOST_TOKENS, _MOST_HEADS, _LARGEST_HEAD = 2000, 10**6, 256, 768


def kernel_table(torch_npu: Any) -> api.KernelTable:
    return api.KernelTable(
        norm=[functools.partial(_norm, torch_npu)],
        norm_backward=[functools.partial(_norm_backward, torch_npu)],
        rotary=[functools.partial(_rotary, torch_npu)],
        attention=[functools.partial(_attention, torch_npu)],
    )


def _takes(first: Tensor, *others: Tensor) -> bool:
    same = all(tensor.dtype == first.dtype for tensor in others)
    return same and first.dtype.itemsize <= 4 and len(first) > 0


def _norm(torch_npu: Any, rows: Tensor, weight: Tensor, eps: float) -> Any:
    return torch_npu.npu_rms_norm(rows, weight, epsilon=eps) if _takes(rows, weight) else None


def _norm_backward(
    torch_npu: Any,
    upstream: Tensor,
    rows: Tensor,
    inverse: Tensor,
    weight: Tensor,
    is_trained: bool,
) -> tuple[Tensor, Tensor | None] | None:
    if not _takes(upstream, rows, weight):
        return None
    to_rows, to_weight = torch_npu.npu_rms_norm_backward(upstream, rows, weight, inverse)
    return to_rows, to_weight if is_trained else None


def _rotary(torch_npu: Any, states: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Any:
    if not _takes(states) or states.shape[1] > _MOST_HEADS or states.shape[2] > _LARGEST_HEAD:
        return None
    sin = -sin.roll(sin.shape[-1] // 2, -1) if transposed else sin
    return torch_npu.npu_rotary_mul(*(x.to(states.dtype)[None] for x in (states, cos, sin)))[0]


@functools.cache
def _hidden_keys(device: torch.device) -> Tensor:
    return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool, device=device).triu(1)


def _attention(
    torch_npu: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: api.PackedSequences,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Any:
    _, heads, size = query.shape
    is_plain = not softcap and sinks is None and key.shape == value.shape and _takes(query, key)
    sizes = len(sequences.keys), sum(sequences.keys), heads, size
    limits = _MOST_SEQUENCES, _MOST_TOKENS, _MOST_HEADS, _LARGEST_HEAD
    if not is_plain or any(found > most for found, most in zip(sizes, limits, strict=True)):
        return None
    band = {"pre_tockens": window - 1, "next_tockens": 0} if window else {}
    return torch_npu.npu_fusion_attention(
        query,
        sequences.gathered(key),
        sequences.gathered(value),
        heads,
        "TND",
        atten_mask=_hidden_keys(query.device),
        scale=size**-0.5 if scale is None else scale,
        actual_seq_qlen=list(itertools.accumulate(sequences.queries)),
        actual_seq_kvlen=list(itertools.accumulate(sequences.keys)),
        sparse_mode=_BAND if window else _CAUSAL,
        **band,
    )[0]
