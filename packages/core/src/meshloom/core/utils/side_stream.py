"""Copies between a device and the host that run beside the device's kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_STAGING_BYTES = 64 << 20


class SideStream:
    """A stream for copies. Where a device has no streams, as on a CPU, each copy is done at once.

    An allocator reuses memory in the order of the stream that computes. So the tensors of a
    transfer are held here until that stream has been made to wait for the transfer.
    """

    def __init__(self, device: torch.device) -> None:
        own = torch.get_device_module(device)
        self.device, self.overlaps = device, own is not torch.cpu and hasattr(own, "Stream")
        self._module: Any = own if self.overlaps else torch.cpu
        self._stream = self._module.Stream()
        self._in_flight: Sequence[tuple[Tensor, Tensor]] = ()

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """Return host memory. It is pinned, or the host would have to wait for each copy."""
        return torch.empty(size, dtype=dtype, pin_memory=self.overlaps)

    def follow(self) -> None:
        """Order later copies after the kernels that this thread has queued so far."""
        self._stream.wait_stream(self._module.current_stream())

    def start(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Finish the transfer before, and start copying into each pair's first from its second."""
        self.finish()
        self.follow()
        self._in_flight = pairs
        with self._module.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=self.overlaps)

    def finish(self) -> None:
        """Order later kernels after the transfer in flight. The host does not wait."""
        if self._in_flight:
            self._module.current_stream().wait_stream(self._stream)
            self._in_flight = ()

    def to_host(self, values: Tensor) -> Tensor:
        """Return a contiguous copy in ordinary host memory. It blocks, and any thread may call it.

        The rows pass through a small pinned buffer: pinned memory is never given back.
        """
        copy = torch.empty(values.shape, dtype=values.dtype)
        if not self.overlaps or values.device != self.device or not values.dim():
            return copy.copy_(values)
        self._module.set_device(self.device)  # a new thread starts on device 0
        rows = max(_STAGING_BYTES // values[0].nbytes, 1)
        with self._module.stream(self._stream):
            staging = self.host_buffer(values[:rows].numel(), values.dtype)
            for target, source in zip(copy.split(rows), values.split(rows), strict=True):
                target.copy_(staging[: source.numel()].view(source.shape).copy_(source))
        return copy
