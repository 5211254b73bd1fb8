"""FlashAttention on sequences of varying length, through torch. Only hardware can run this."""

import functools

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from meshloom.core import api
from meshloom.core.utils.console import log
from meshloom.core.utils.tensors import causal_mask
from meshloom.core.utils.torch_private import grouped_heads_option

_GROUPED = grouped_heads_option(varlen_attn)
_TOLERANCE = 3e-2


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: api.SequenceLengths,
    scale: float | None,
    window: int | None,
) -> Tensor | None:
    """Implements `api.PackedAttention`."""
    size = query.shape[-1]
    if query.dtype == torch.float32 or size % 8 or size > 256 or size != value.shape[-1]:
        return None
    q, k, v = query.contiguous(), key.contiguous(), value.contiguous()
    sizes = lengths.cu_seqlens[0], lengths.cu_seqlens[1], max(lengths.queries), max(lengths.keys)
    window_size = (window - 1 if window else -1, 0)
    output = varlen_attn(q, k, v, *sizes, scale=scale, window_size=window_size, **_GROUPED)
    assert isinstance(output, Tensor)
    return output


@functools.cache
def works(device: torch.device) -> bool:
    """Try the kernel against plain attention. Which one torch picks depends on the card."""
    try:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            error = max(_error(device, window) for window in (None, 9))
    except (RuntimeError, TypeError, ValueError) as failure:
        log.warning("Attention runs one example at a time. FlashAttention failed: %s", failure)
        return False
    if not error <= _TOLERANCE:
        log.warning("Attention runs one example at a time. FlashAttention was %.0e off.", error)
    return error <= _TOLERANCE


def _error(device: torch.device, window: int | None) -> float:
    """Two sequences with grouped heads. The second has fewer queries than keys."""
    generator, queries, keys = torch.Generator().manual_seed(0), (40, 7), (40, 33)
    shapes = (sum(queries), 4, 64), (sum(keys), 2, 64), (sum(keys), 2, 64)
    states = [torch.randn(shape, generator=generator).half() for shape in shapes]
    q, k, v = fast = [part.to(device).requires_grad_() for part in states]
    plain = [part.float().requires_grad_() for part in states]
    cu_seqlens = torch.tensor([[0, n[0], sum(n)] for n in (queries, keys)], dtype=torch.int32)
    found = flash(q, k, v, api.SequenceLengths(queries, keys, cu_seqlens.to(device)), None, window)
    assert found is not None
    parts = zip(plain[0].split(queries), plain[1].split(keys), plain[2].split(keys), strict=True)
    expected = torch.cat([_plain(*part, window) for part in parts])
    ours = found, *torch.autograd.grad(found.float().square().sum(), fast)
    theirs = expected, *torch.autograd.grad(expected.square().sum(), plain)
    errors = [(a.float().cpu() - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).detach().nan_to_num(1.0).max())


def _plain(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    mask = causal_mask(len(query), len(key), window, query)
    q, k, v = (states.transpose(0, 1) for states in (query, key, value))
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1)
