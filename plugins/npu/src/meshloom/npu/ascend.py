"""Ascend NPUs. Only hardware can run this module; `nox -s accelerator` measures it."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING, Any, ClassVar

from meshloom.core import api

if TYPE_CHECKING:
    import torch

# Ranks are forked from a process in which a library may ask whether an NPU is available. This
# makes torch_npu ask the driver, and leave the runtime for the ranks to start.
os.environ.setdefault("PYTORCH_HAL_BASED_NPU_CHECK", "1")


def _npu() -> Any:
    """`torch.npu`. Importing torch_npu also registers the device type and HCCL."""
    return importlib.import_module("torch_npu").npu


class Ascend(api.Accelerator):
    """Ascend devices, one for each rank."""

    device_type: ClassVar[str] = "npu"
    backend: ClassVar[str] = "cpu:gloo,npu:hccl"
    micro_batch_tokens: ClassVar[int] = 8192
    logits_per_slice: ClassVar[int] = (
        1 << 26
    )  # without a kernel for the loss, each is held in fp32 too
    interface_variables: ClassVar[tuple[str, ...]] = ("HCCL_SOCKET_IFNAME",)
    needs: ClassVar[str] = "CANN, with its set_env.sh sourced, and the torch-npu that suits torch"

    def count(self) -> int:
        is_installed = importlib.util.find_spec("torch_npu") is not None
        return int(_npu().device_count()) if is_installed and _npu().is_available() else 0

    def build(self, local_rank: int, local_world_size: int) -> torch.device:
        import torch

        # HCCL waits two minutes for a peer to connect; reading a large model can take longer.
        # This is its maximum, and leaves the verdict to the watchdog.
        os.environ.setdefault("HCCL_CONNECT_TIMEOUT", "7200")
        # A collective has a limit of its own, of 1,836 s, which parallel.timeout does not raise.
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", "17340")
        _npu().set_device(local_rank)
        return torch.device("npu", local_rank)

    def kernels(self, device: torch.device) -> api.KernelTable:
        from meshloom.npu.kernels import kernel_table

        # A dry run is on the CPU, and perhaps without torch_npu.
        is_real = device.type == self.device_type
        return kernel_table(importlib.import_module("torch_npu")) if is_real else api.KernelTable()

    def describe(self) -> str:
        return str(_npu().get_device_name())

    def has_fast_bf16(self) -> bool:
        return bool(_npu().is_bf16_supported())

    def memory(self) -> int:
        return int(_npu().get_device_properties().total_memory)

    def peak_memory(self) -> int:
        return int(_npu().max_memory_allocated())
