"""The dtypes in which operations compute."""

import torch
from torch import Tensor


def compute_dtype(hidden: Tensor) -> torch.dtype:
    """That of a product with `hidden`, here and now."""
    kind = hidden.device.type
    mixed = torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if mixed else hidden.dtype


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def without_autocast(hidden: Tensor) -> torch.autocast:
    return torch.autocast(hidden.device.type, enabled=False)
