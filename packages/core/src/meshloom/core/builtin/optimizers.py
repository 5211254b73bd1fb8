"""AdamW, Muon and SGD."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from meshloom.core import api

if TYPE_CHECKING:
    import torch


class _Adam(api.Optimizer):
    betas: tuple[api.Fraction, api.Fraction] = (0.9, 0.999)
    eps: api.Positive = 1e-8

    auto_lr: ClassVar[dict[api.Purpose, float]] = {
        "adapter": 2e-4,
        "fine-tuning": 2e-5,
        "pretraining": 6e-4,
    }


class AdamW(_Adam):
    """Adam with decoupled weight decay."""

    state: Literal["fp32", "bf16"] = "fp32"
    """How the two moments are kept. `bf16` halves their memory."""

    @property
    def state_tensors(self) -> int:
        return 2 if self.state == "fp32" else 1

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        import torch

        from meshloom.core.builtin.adamw_bf16 import HalfStateAdamW

        if self.state == "bf16":
            return HalfStateAdamW(groups, self.betas, self.eps)
        return torch.optim.AdamW(groups, betas=self.betas, eps=self.eps, fused=True)


class AdamW8Bit(_Adam):
    """AdamW whose two moments take a byte each, through bitsandbytes."""

    state_block: ClassVar[int] = 256

    @property
    def state_tensors(self) -> float:
        return 2 * (1 / 4 + 1 / self.state_block)

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        try:
            from meshloom.core.builtin.adamw_8bit import EightBitAdamW
        except ImportError as error:
            raise api.UserError(
                f"adamw_8bit needs bitsandbytes ({error}). Run: pip install 'meshloom[adamw-8bit]'"
            ) from None
        return EightBitAdamW(groups, betas=self.betas, eps=self.eps)


class Muon(_Adam):
    """Orthogonalised momentum for the blocks' matrices, and AdamW for the rest."""

    momentum: api.Fraction = 0.95

    @property
    def state_tensors(self) -> int:
        return 2  # as for the rest; a matrix has one

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from meshloom.core.builtin.muon import MuonWithAdamW

        return MuonWithAdamW(groups, self.momentum, betas=self.betas, eps=self.eps)


class SGD(api.Optimizer):
    """Stochastic gradient descent."""

    momentum: api.Fraction = 0.0

    auto_lr: ClassVar[dict[api.Purpose, float]] = {
        "adapter": 1e-1,
        "fine-tuning": 1e-3,
        "pretraining": 1e-1,
    }

    @property
    def state_tensors(self) -> int:
        return int(self.momentum > 0)

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        import torch

        return torch.optim.SGD(groups, momentum=self.momentum)
