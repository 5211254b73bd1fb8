"""The operations as a device runs them: its own kernels where they are right, else torch's."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from meshloom.core import api
from meshloom.core.kernels import attention, references, trials
from meshloom.core.kernels.verification import verified


class DeviceKernels:
    """Each entry of an `api.KernelTable` as one function, which always returns a result.

    Args:
        table: The accelerator's.
        check: False only for the conformance checks, from which no fault may be hidden.
    """

    def __init__(self, table: api.KernelTable, *, check: bool = True) -> None:
        def entry(name: str, what: str, trial: Callable[..., Any] = trials.by_rows) -> api.Kernel:
            reference = attention.one_by_one if name == "attention" else getattr(references, name)
            return verified(what, getattr(table, name), reference, trial if check else None)

        self.norm = entry("norm", "RMSNorm")
        self.norm_backward = entry("norm_backward", "RMSNorm's gradient", trials.norm_backward)
        self.gate = entry("gate", "SwiGLU")
        self.gate_backward = entry("gate_backward", "SwiGLU's gradient")
        self.rotary = entry("rotary", "rotary positions")
        self.loss = entry("loss", "the loss", trials.loss)
        self.loss_weight_gradient = entry(
            "loss_weight_gradient", "the head's gradient", trials.loss_weight_gradient
        )
        self.experts = entry("experts", "the experts", trials.experts)
        self.experts_weight_gradient = entry(
            "experts_weight_gradient", "the experts' gradient", trials.experts_weight_gradient
        )
        self.attention = entry("attention", "attention", trials.attention)
        self.squared_norms = entry("squared_norms", "the gradient's norm", trials.squared_norms)


REFERENCES = DeviceKernels(api.KernelTable())
"""No kernel at all, as under `train.fuse=false`."""


@functools.cache
def kernels_of(accelerator: type[api.Accelerator], device: torch.device) -> DeviceKernels:
    """The same object for each model of a process, so that a kernel is checked once."""
    return DeviceKernels(accelerator().kernels(device))
