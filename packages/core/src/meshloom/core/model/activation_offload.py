"""`train.offload_activations`: what a block keeps for its backward pass waits in host memory.

A block's tensors leave while the next block computes, and return while the next block's backward
runs. A stage's last block is needed first, so its tensors stay.
"""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshloom.core.utils.side_stream import SideStream
from meshloom.core.utils.torch_private import version_of, view_base, wraps_tensors

_LEAST_BYTES = 1024


@dataclass(eq=False)
class _Storage:
    """The memory of one or more saved tensors, flat, on the device or on the host."""

    values: Tensor


class _Saved:
    """What one block saved for one micro-batch. Autograd's graph alone keeps the storages alive."""

    def __init__(self, block: nn.Module, stream: SideStream, previous: "_Saved | None") -> None:
        self._stream, self._previous = stream, previous
        held = (p for p in block.parameters() if not wraps_tensors(p))
        self._weights = {id(parameter.untyped_storage()) for parameter in held}
        self._storages = weakref.WeakValueDictionary[object, _Storage]()
        self._is_away = self._is_in_use = False

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Return what gives the tensor back. Views of one storage share one copy."""
        if self._stays(tensor):
            return tensor.detach().detach
        memory = tensor.untyped_storage()
        key = id(memory), tensor.dtype, version_of(tensor)
        if (storage := self._storages.get(key)) is None:
            flat = tensor.detach().as_strided((memory.nbytes() // tensor.itemsize,), (1,), 0)
            storage = self._storages[key] = _Storage(flat)
        return partial(self._view, storage, tensor.shape, tensor.stride(), tensor.storage_offset())

    def _stays(self, tensor: Tensor) -> bool:
        if wraps_tensors(tensor) or tensor.device != self._stream.device:
            return True
        # FSDP gathers the experts' weights only after their block has begun.
        is_weight = any(isinstance(one, nn.Parameter) for one in (tensor, view_base(tensor)))
        memory = tensor.untyped_storage()
        return is_weight or id(memory) in self._weights or memory.nbytes() < _LEAST_BYTES

    def leave(self) -> None:
        self._move(lambda values: self._stream.host_buffer(len(values), values.dtype))
        self._is_away = True

    def fetch(self) -> None:
        if self._is_away:
            self._move(partial(torch.empty_like, device=self._stream.device))
            self._is_away = False

    def _move(self, empty_like: Callable[[Tensor], Tensor]) -> None:
        storages = list(self._storages.values())
        pairs = [(empty_like(storage.values), storage.values) for storage in storages]
        self._stream.start(pairs)
        for storage, (target, _) in zip(storages, pairs, strict=True):
            storage.values = target

    def _view(self, storage: _Storage, *geometry: Any) -> Tensor:
        if not self._is_in_use:
            self._is_in_use = True
            self.fetch()
            self._stream.finish()
            if self._previous:
                self._previous.fetch()
        return storage.values.as_strided(*geometry)


def offload_activations(blocks: Collection[nn.Module], device: torch.device) -> None:
    """Wrap the `forward` of a stage's blocks. Call it after they are wrapped for recompute."""
    stream = SideStream(device)
    previous: _Saved | None = None

    def run(
        index: int, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal previous
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        previous = saved = _Saved(block, stream, previous if index else None)
        with torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda unpack: unpack()):
            output = forward(*args, **kwargs)
        if index < len(blocks) - 1:
            saved.leave()
        else:
            stream.finish()
        return output

    for index, block in enumerate(blocks):
        block.forward = partial(run, index, block, block.forward)
