"""Calls `gate.c`."""

import ctypes
import functools

import torch
from torch import Tensor
from torch.nn.functional import silu

from meshloom.core.kernels.cpu import compiler

_WIDEST_VECTOR = 16
_LEAST_WIDTH = 256
"""A narrower model has nothing to gain, and need not wait for the compiler."""


def takes(gate: Tensor, *others: Tensor) -> bool:
    width = gate.shape[-1]
    return (
        width >= _LEAST_WIDTH
        and width % _WIDEST_VECTOR == 0
        and compiler.can_read(gate, *others)
        and all(x.shape == gate.shape and x.is_contiguous() for x in (gate, *others))
        and compiler.load() is not None
        and _works()
    )


@functools.cache
def _works() -> bool:
    gate, up, upstream = compiler.probe_values(3, 4 * _WIDEST_VECTOR)
    found = forward(gate, up), *backward(gate, up, upstream)
    to_gate = torch.ops.aten.silu_backward(upstream, gate) * up
    return compiler.agrees("SwiGLU", found, (silu(gate) * up, to_gate, silu(gate) * upstream))


def forward(gate: Tensor, up: Tensor) -> Tensor:
    _call("gate", gate, up, result := torch.empty_like(gate))
    return result


def backward(gate: Tensor, up: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    gradients = torch.empty_like(gate), torch.empty_like(gate)
    _call("gate_backward", gate, up, upstream, *gradients)
    return gradients


def _call(name: str, *tensors: Tensor) -> None:
    sizes = map(ctypes.c_int64, (tensors[0].numel(), torch.get_num_threads()))
    getattr(compiler.load(), name)(*sizes, *(ctypes.c_void_p(x.data_ptr()) for x in tensors))
