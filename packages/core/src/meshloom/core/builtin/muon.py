"""Muon (Jordan et al., 2024) on the blocks' matrices, and AdamW on everything else."""

import math
from typing import Any

import torch
from torch import Tensor

from meshloom.core import api

_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_ADAMW_RMS = 0.2
"""Scaled to AdamW's usual update, both can share one learning rate (Liu et al., 2025)."""


def orthogonalised(matrices: Tensor) -> Tensor:
    """Push all singular values towards 1, by Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    # Row by row: one fp32 sum over millions of values loses digits.
    length = torch.linalg.vector_norm(matrices, dim=-1, keepdim=True).norm(dim=-2, keepdim=True)
    result: Tensor = matrices / length.clamp_min(1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = result @ result.mT
        result = a * result + (b * gram + c * gram @ gram) @ result
    return result


class MuonWithAdamW(torch.optim.AdamW):
    """The optimizer. Each rank orthogonalises whole matrices, so the layout changes no update."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float, **adamw: Any) -> None:
        super().__init__(groups, fused=True, **adamw)
        self._momentum = momentum

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with torch.no_grad():
            for group in self.param_groups:
                for parameter, part in zip(group["params"], group["parts"], strict=True):
                    if part.in_block and parameter.dim() > 1 and parameter.grad is not None:
                        self._update(parameter, part, group["lr"], group["weight_decay"])
                        parameter.grad = None  # so that AdamW passes it over
        super().step()

    def _update(self, parameter: Any, part: api.ParamShard, lr: float, decay: float) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(parameter.grad, 1 - self._momentum)
        ahead = part.whole(parameter.grad.lerp(average, self._momentum))
        mixed = part.compute_dtype == torch.bfloat16
        update = orthogonalised(ahead.bfloat16() if mixed else ahead)
        parameter.mul_(1 - lr * decay)
        part.add_(update, -lr * _ADAMW_RMS * math.sqrt(max(update.shape[-2:])))
