"""NVIDIA GPUs. Only hardware can run this module; `nox -s accelerator` measures it."""

from __future__ import annotations

import importlib.util
import os
import shutil
from typing import TYPE_CHECKING, ClassVar

from meshloom.core import api

if TYPE_CHECKING:
    import torch

# Ranks are forked from a process that has imported the model families. Without this, a library
# that asks there whether CUDA is available would make it unusable in every rank.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

_DENSE_16_BIT_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
"""From NVIDIA's data sheets. The first name that a card's contains counts."""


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

    def build(self, local_rank: int, local_world_size: int) -> torch.device:
        import torch

        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        # From pageable memory, a copy waits for all the work that is queued.
        pinned = tensor.pin_memory() if device.type == self.device_type else tensor
        return pinned.to(device, non_blocking=True)

    def packed_attention(self, device: torch.device) -> api.PackedAttention | None:
        if device.type != self.device_type:  # a dry run
            return None
        from meshloom.core.kernels.cuda import attention as cuda_attention

        return cuda_attention.flash if cuda_attention.works(device) else None

    def compile_gain(self) -> float:
        """Assumed, from torchtitan's published 5,762 and 6,667 tokens/s on H100s."""
        has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        return 0.13 if has_compiler and importlib.util.find_spec("triton") else 0.0

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        known = (rate for name, rate in _DENSE_16_BIT_TFLOPS.items() if name in self.describe())
        return next(known, 0) * 1e12 or None if dtype.itemsize == 2 else None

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
