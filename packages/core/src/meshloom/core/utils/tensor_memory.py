"""Count the bytes of all live tensors, real or fake, and remember the most."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from meshloom.core.utils import torch_private
from meshloom.core.utils.torch_private import DispatchMode, is_fake, leaves


class TensorMemory(DispatchMode):
    """Sees the result of every operation. What a kernel allocates for itself is not counted."""

    def __init__(self) -> None:
        DispatchMode.__init__(self)
        self.current = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._planning: list[None] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as an operation on the local tensors
        result = func(*args, **(kwargs or {}))
        for value in () if self._planning else leaves(result):
            is_held = isinstance(value, torch.Tensor) and value.device.type != "meta"
            if is_held and (type(value) is torch.Tensor or is_fake(value)):
                self._count(value.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.current += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.current)

    def _forget(self, key: int) -> None:
        self.current -= self._sizes.pop(key)

    @contextmanager
    def counting(self) -> Iterator[None]:
        # FSDP frees gathered weights by resizing their storage, which is no operation.
        resizes = torch_private.on_storage_resize(self._count)
        with self, resizes, torch_private.dtensor_planning() as self._planning:
            yield
