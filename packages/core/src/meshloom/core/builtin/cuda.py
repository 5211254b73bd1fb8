"""NVIDIA's GPUs, and AMD's through ROCm, which torch also calls `cuda`.

Only hardware can run this module; `nox -s accelerator` measures it.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from meshloom.core import api

if TYPE_CHECKING:
    import torch

# Ranks are forked from a process that has imported the model families. Without this, a library
# that asks there whether CUDA is available would make it unusable in every rank.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# Micro-batches differ in length, which would fragment the allocator's segments of fixed size.
# On AMD's cards, whose driver this file belongs to, growing segments have hung and crashed.
_HAS_AMD_DRIVER = Path("/dev/kfd").exists() and not Path("/dev/nvidiactl").exists()
if "PYTORCH_ALLOC_CONF" not in os.environ and not _HAS_AMD_DRIVER:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

_DENSE_16_BIT_TFLOPS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "RTX 4090$": 165.2,
    "RTX 5090$": 209.5,
    "MI250X": 191.5,  # each of its two dies is a device
    "MI300X": 1300,
    "MI325X": 1300,
}
"""With fp32 sums. The first name that a card's contains as whole words counts."""
_NO_CODE = "no kernel image", "invalid device function"
_AMD_WITH_BF16 = re.compile(r"gfx(90a|9[45]\d|1[12]\d\d)")
"""Instinct from the MI200 on, and Radeon from RDNA 3 on."""


class Cuda(api.Accelerator):
    """CUDA devices, one for each rank."""

    device_type: ClassVar[str] = "cuda"
    backend: ClassVar[str] = "cpu:gloo,cuda:nccl"
    micro_batch_tokens: ClassVar[int] = 8192
    logits_per_slice: ClassVar[int] = 1 << 28
    interface_variables: ClassVar[tuple[str, ...]] = ("NCCL_SOCKET_IFNAME",)
    needs: ClassVar[str] = "the card's driver, and a build of torch with CUDA or ROCm"

    def count(self) -> int:
        import torch

        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def build(self, local_rank: int, local_world_size: int) -> torch.device:
        import torch

        if local_world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // local_world_size, 1))
        torch.cuda.set_device(device := torch.device("cuda", local_rank))
        try:
            torch.ones(1, device=device).item()
        except RuntimeError as error:
            if not any(words in str(error) for words in _NO_CODE):
                raise
            raise api.UserError(
                f"This build of torch has no code for the {self.describe()}, only for "
                f"{', '.join(torch.cuda.get_arch_list())}. Install a build for this card, or set "
                "train.accelerator=cpu."
            ) from None
        return device

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        # From pageable memory, a copy waits for all the work that is queued.
        pinned = tensor.pin_memory() if device.type == self.device_type else tensor
        return pinned.to(device, non_blocking=True)

    def kernels(self, device: torch.device) -> api.KernelTable:
        from meshloom.core.kernels.cuda import table

        return table.kernel_table(device, table.Card.of(device))

    def compile_gain(self) -> float:
        """Assumed, from torchtitan's published 5,762 and 6,667 tokens/s on H100s."""
        has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        # Triton builds its launcher as an extension module.
        has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
        return 0.13 if has_compiler and has_headers and importlib.util.find_spec("triton") else 0.0

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        rates, card = _DENSE_16_BIT_TFLOPS, self.describe()
        if "MIG" in card:  # a slice of a card
            return None
        known = (rate for name, rate in rates.items() if re.search(rf"\b{name}\b", card))
        return next(known, 0) * 1e12 or None if dtype.itemsize == 2 else None

    def describe(self) -> str:
        import torch

        return torch.cuda.get_device_name()

    def has_fast_bf16(self) -> bool:
        import torch

        if torch.version.hip:  # its capability is the gfx number, which says nothing of this
            return bool(_AMD_WITH_BF16.match(torch.cuda.get_device_properties().gcnArchName))
        return torch.cuda.get_device_capability() >= (8, 0)

    def usual_precision(self) -> str:
        """A T4, a V100 or an older card of AMD's has fast products in fp16 alone."""
        import torch

        has_fast_fp16 = torch.cuda.get_device_capability() >= (7, 0)
        return "bf16-mixed" if self.has_fast_bf16() else "16-mixed" if has_fast_fp16 else "fp32"

    def memory(self) -> int:
        import torch

        return int(torch.cuda.get_device_properties().total_memory)

    def peak_memory(self) -> int:
        import torch

        return torch.cuda.max_memory_allocated()
