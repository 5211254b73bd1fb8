"""Give the modules that a family has declared a fused `forward`."""

from functools import partial

from torch import nn

from meshloom.core import api
from meshloom.core.kernels import pointwise, projections


class _Kernels:
    project = staticmethod(projections.project)
    rotate = staticmethod(pointwise.rotate)


def fuse(
    block: nn.Module, family: api.ModelFamily, declared: api.Shortcuts, *, recompute_norms: bool
) -> None:
    """Replace the `forward` of the block's norms and MLPs, and let the family fuse the rest.

    `recompute_norms` must be false if a checkpointed region starts between a norm and its
    projections: the second pass would keep other tensors than the first.
    """
    for module in block.modules():
        if eps := declared.norms.get(type(module)):
            module.forward = partial(pointwise.norm_forward, module, eps, recompute_norms)
        if names := declared.gated_mlps.get(type(module)):
            module.forward = partial(pointwise.mlp_forward, module, names)
    family.fuse(block, _Kernels())
