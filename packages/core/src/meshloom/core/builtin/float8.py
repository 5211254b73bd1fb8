"""Train the blocks' linear layers with float8 products, through torchao."""

from __future__ import annotations

from typing import TYPE_CHECKING

from meshloom.core import api

if TYPE_CHECKING:
    from torch import nn

_MULTIPLE = 128
"""The kernels take multiples of 16, which a side must still be on each of 8 tensor ranks."""


class Float8(api.Transform):
    """Weights and optimizer state stay fp32. The scales, and so the rounding, follow the layout."""

    emulate: bool = False
    """Round to float8 and multiply in fp32: slow, but it runs on any device."""

    def build(self, spec: api.ModelSpec) -> None:
        try:
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        except ImportError:
            raise api.UserError("float8 needs torchao: pip install 'meshloom[float8]'") from None
        blocks = spec.module.get_submodule(spec.family.anatomy.blocks)
        if not any(_suits(layer, "") for layer in blocks.modules()):
            raise api.UserError(
                f"float8 needs trained linear layers whose sides are multiples of {_MULTIPLE}, and "
                "the model's blocks have none. Remove the transform."
            )
        # Padded, because a micro-batch has any number of tokens.
        config = Float8LinearConfig(emulate=self.emulate, pad_inner_dim=True)
        convert_to_float8_training(blocks, module_filter_fn=_suits, config=config)


def _suits(layer: nn.Module, name: str) -> bool:
    from torch import nn

    if type(layer) is not nn.Linear or not layer.weight.requires_grad:
        return False
    return all(side % _MULTIPLE == 0 for side in layer.weight.shape)
