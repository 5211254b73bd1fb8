"""Give the modules that a family has declared a fused `forward`."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from meshloom.core import api
from meshloom.core.kernels import pointwise, projections


class _Kernels:
    project = staticmethod(projections.project)
    rotate = staticmethod(pointwise.rotate)


def fuse(block: nn.Module, family: api.ModelFamily, declared: api.Shortcuts, remade: bool) -> None:
    """`remade` must be false if a recomputed region starts between a norm and its projections:
    the second pass would keep other tensors than the first.
    """
    for module in block.modules():
        if eps := declared.norms.get(type(module)):
            module.forward = partial(_norm, module, eps, remade)
        if names := declared.gated_mlps.get(type(module)):
            module.forward = partial(_gated_mlp, module, names)
    family.fuse(block, _Kernels())


def _norm(module: Any, eps: str, remade: bool, hidden: Tensor) -> Tensor:
    return pointwise.rms_norm(hidden, module.weight, getattr(module, eps), remade=remade)


def _gated_mlp(module: nn.Module, names: tuple[str, str, str], hidden: Tensor) -> Tensor:
    gate, up, down = map(module.get_submodule, names)
    return projections.project(pointwise.gated(*projections.project(hidden, gate, up)), down)[0]
