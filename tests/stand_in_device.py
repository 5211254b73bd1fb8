"""A PrivateUse1 device that computes on the CPU, and is as strict as a real one.

It cannot be removed from a process, and must be there before the first backward pass.
"""

import functools
import inspect
import sys
import types

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from meshloom.core.utils.side_stream import SideStream

NAME = "standin"

aten = torch.ops.aten
_COPIES = (aten.copy_, aten._foreach_copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_PRODUCTS = (aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default)
_MAY_CALL_CUDA = (
    "bitsandbytes.",
    "torch.",
    "transformers.",
    "meshloom.core.builtin.cuda",
    "meshloom.core.kernels.cuda",
)


class StrayTensor(RuntimeError):
    pass


class CudaCall(RuntimeError):
    pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    operations = 0

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=f"{NAME}:0",
        )
        tensor.on_host = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.dtype}, {tuple(self.shape)})"

    def tolist(self):
        return self.on_host.tolist()

    def untyped_storage(self):
        return self.on_host.untyped_storage()  # FSDP frees it and allocates it again

    @classmethod
    def __torch_dispatch__(cls, operation, kinds, args=(), kwargs=None):
        if any(kind is not cls for kind in kinds):
            return NotImplemented  # DTensor and the collectives' wrappers go first
        kwargs = kwargs or {}
        _refuse_strays(operation, args, kwargs)
        result = _compute(operation, *args, **kwargs)
        if operation.namespace != "aten" or not any(
            r.alias_info for r in operation._schema.returns
        ):
            return result
        if type(result) is torch.Tensor:  # moved to another device, as forward mode does to meta
            return result
        if operation.overloadpacket is aten.copy_:
            return args[0]
        return return_and_correct_aliasing(operation, args, kwargs, result)


def _refuse_strays(operation, args, kwargs):
    """As on CUDA, the CPU may supply scalars, the source of a copy and the indices of `x[i]`."""
    packet = operation.overloadpacket
    operands = () if packet in _COPIES else (args[0], args[2:]) if packet in _INDEXING else args
    for tensor in pytree.tree_leaves((operands, kwargs)):
        if isinstance(tensor, torch.Tensor) and tensor.device.type != NAME and tensor.dim():
            raise StrayTensor(f"{operation} got a tensor {list(tensor.shape)} on {tensor.device}")


def _compute(operation, *args, **kwargs):
    OnDevice.operations += 1
    args, kwargs = pytree.tree_map_only(OnDevice, lambda tensor: tensor.on_host, (args, kwargs))
    if (device := kwargs.get("device")) is not None:
        if device.type != NAME:
            return operation(*args, **kwargs)
        kwargs["device"] = torch.device("cpu")
    return pytree.tree_map_only(torch.Tensor, OnDevice, operation(*args, **kwargs))


def _copy_from(source, target, non_blocking=False):
    getattr(target, "on_host", target).copy_(getattr(source, "on_host", source))
    return target


def _zeros(*args, **kwargs):
    return _compute(aten.zeros.default, *args, **kwargs)


def _autocast(product, *args, **kwargs):
    def cast(tensor):
        return tensor.to(torch.get_autocast_dtype(NAME)) if tensor.is_floating_point() else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, cast, (args, kwargs))
    with torch.autocast(NAME, enabled=False):
        return product(*args, **kwargs)


class _Stream(torch.cpu.Stream):
    def record_event(self):
        return torch.cpu.Event()


class _Module(_DummyBackendModule):
    """`torch.standin`. Nothing is asynchronous, so the CPU's idle streams serve."""

    Stream, Event = _Stream, torch.cpu.Event
    stream = staticmethod(torch.cpu.stream)
    current_stream = staticmethod(lambda device=None: _Stream())
    synchronize = set_device = staticmethod(lambda device=None: None)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return torch.cpu.stream(None)


def _forbidden(function):
    """Many of CUDA's functions do nothing where there is no CUDA, which would hide the call."""

    @functools.wraps(function)
    def guarded(*args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        if not f"{caller}.".startswith(_MAY_CALL_CUDA):
            raise CudaCall(f"{caller} called {function.__name__} of CUDA")
        return function(*args, **kwargs)

    return guarded


@functools.cache
def install():
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(m for m in inspect.getmembers(_Module()) if not m[0].startswith("__"))
    _setup_privateuseone_for_python_backend(NAME, module)
    library = torch.library.Library("aten", "IMPL")
    factories = aten.arange.default, aten.arange.start, aten.arange.start_step
    for factory in (aten.empty.memory_format, aten.empty_strided.default, *factories):
        library.impl(factory, functools.partial(_compute, factory), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    library.impl("_efficientzerotensor", _zeros, "PrivateUse1")  # for forward mode
    for product in _PRODUCTS:
        library.impl(product, functools.partial(_autocast, product), "AutocastPrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for owner in (torch.cuda, torch.cuda.memory):
        for name, function in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_"):
                setattr(owner, name, _forbidden(function))
    torch.Tensor.cuda = _forbidden(torch.Tensor.cuda)
    # Only a backend in C++ can pin memory.
    SideStream.host_buffer = lambda stream, size, dtype: torch.empty(size, dtype=dtype)
    return library, others  # their operations last as long as they do
