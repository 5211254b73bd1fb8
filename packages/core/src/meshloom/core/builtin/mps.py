"""The GPU of an Apple silicon Mac. Only hardware can run this module."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, ClassVar

from meshloom.core import api

if TYPE_CHECKING:
    import torch


class Mps(api.Accelerator):
    """One device, through Metal. It has no collectives, and its memory is the host's."""

    device_type: ClassVar[str] = "mps"
    backend: ClassVar[str] = ""
    micro_batch_tokens: ClassVar[int] = 2048
    logits_per_slice: ClassVar[int] = 1 << 26
    needs: ClassVar[str] = "macOS 14 or later on Apple silicon, and torch's build for it"

    def count(self) -> int:
        import torch

        return int(torch.backends.mps.is_available())

    def build(self, local_rank: int, local_world_size: int) -> torch.device:
        import torch

        from meshloom.core.utils.torch_private import recompute_with_random_state_of

        recompute_with_random_state_of(torch.mps)
        return torch.device(self.device_type, 0)

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        # Metal reads the host's tensor in place, and that may be freed before a queued copy runs.
        return tensor.to(device)

    def describe(self) -> str:
        import torch

        return torch.backends.mps.get_name()

    def has_fast_bf16(self) -> bool:
        """Assumed of all but the M1, which emulates bf16."""
        return not re.search(r"\bM1\b", self.describe())

    def memory(self) -> int:
        """What Metal advises a process to stay within."""
        import torch

        return torch.mps.recommended_max_memory()

    def peak_memory(self) -> int:
        """With the allocator's cache, which it keeps until memory runs short."""
        import torch

        return torch.mps.driver_allocated_memory()
