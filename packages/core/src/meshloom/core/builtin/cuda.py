"""NVIDIA GPUs. Only hardware can run this module; `nox -s accelerator` measures it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, ClassVar

from meshloom.core import api

if TYPE_CHECKING:
    import torch

# Ranks are forked from a process that has imported the model families. Without this, a library
# that asks there whether CUDA is available would make it unusable in every rank.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


class Cuda(api.Accelerator):
    """CUDA devices, one for each rank."""

    device_type: ClassVar[str] = "cuda"
    backend: ClassVar[str] = "cpu:gloo,cuda:nccl"
    micro_batch_tokens: ClassVar[int] = 8192
    logits_per_slice: ClassVar[int] = 1 << 28
    interface_variables: ClassVar[tuple[str, ...]] = ("NCCL_SOCKET_IFNAME",)
    needs: ClassVar[str] = "NVIDIA's driver, and a build of torch with CUDA"

    def count(self) -> int:
        import torch

        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def build(self, local_rank: int, local_ranks: int) -> torch.device:
        import torch

        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)

    def describe(self) -> str:
        import torch

        return torch.cuda.get_device_name()

    def has_fast_bf16(self) -> bool:
        import torch

        return torch.cuda.get_device_capability() >= (8, 0)

    def memory(self) -> int:
        import torch

        return int(torch.cuda.get_device_properties().total_memory)

    def peak_memory(self) -> int:
        import torch

        return torch.cuda.max_memory_allocated()
