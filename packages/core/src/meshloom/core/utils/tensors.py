"""Small helpers for tensors: compute dtypes, the causal mask, norms and seeds."""

from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor


def compute_dtype(hidden: Tensor) -> torch.dtype:
    """The dtype of a matrix product with `hidden`, under the current autocast state."""
    kind = hidden.device.type
    mixed = torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if mixed else hidden.dtype


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def without_autocast(hidden: Tensor) -> torch.autocast:
    return torch.autocast(hidden.device.type, enabled=False)


def causal_mask(rows: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """An additive mask [rows, keys] for the last `rows` queries of a sequence of `keys` tokens."""
    visible = like.new_ones(rows, keys, dtype=torch.bool).tril(keys - rows)
    visible = visible.triu(keys - rows - window + 1) if window else visible
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's sum of squares."""
    # Row by row: one fp32 sum over millions of values loses digits, differently on each layout.
    return torch.stack([torch.linalg.vector_norm(x, dim=-1).square().sum() for x in tensors])


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone: not on the process, the layout or earlier draws."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1
