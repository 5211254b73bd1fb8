"""Give the modules that a family has declared a fused `forward`."""

from functools import partial

from torch import nn

from meshloom.core import api
from meshloom.core.kernels import experts, pointwise, projections
from meshloom.core.kernels.table import DeviceKernels
from meshloom.core.utils.torch_private import replace_forward


class _FusedOperations:
    """Implements `api.Kernels`."""

    def __init__(self, kernels: DeviceKernels) -> None:
        self.project = partial(projections.project, kernels)
        self.rotate = partial(pointwise.rotate, kernels)
        self.experts = partial(experts.mix, kernels)


def fuse(
    block: nn.Module, spec: api.ModelSpec, kernels: DeviceKernels, *, recompute_norms: bool
) -> None:
    """Replace the `forward` of the block's norms and MLPs, and let the family fuse the rest.

    `recompute_norms` must be false if a checkpointed region starts between a norm and its
    projections: the second pass would keep other tensors than the first.
    """
    for module in block.modules():
        if eps := spec.shortcuts.norms.get(type(module)):
            norm = partial(pointwise.norm_forward, kernels, module, eps, recompute_norms)
            replace_forward(module, norm)
        if eps := spec.shortcuts.offset_norms.get(type(module)):
            norm = partial(pointwise.offset_norm_forward, kernels, module, eps, recompute_norms)
            replace_forward(module, norm)
        if names := spec.shortcuts.gated_mlps.get(type(module)):
            replace_forward(module, partial(pointwise.mlp_forward, kernels, module, names))
    spec.family.fuse(block, _FusedOperations(kernels))
