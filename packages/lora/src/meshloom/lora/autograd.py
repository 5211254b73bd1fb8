"""This package's entry in the autograd database."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from meshloom.core import api
from meshloom.lora.section import Quantization

if TYPE_CHECKING:
    import torch

_INPUTS, _OUTPUTS = 16, 6


class QuantizedProduct(api.AutogradFunction):
    """A linear layer whose frozen weight is decoded anew in each pass."""

    dtypes: ClassVar[tuple[str, ...]] = ("float64", "float32", "bfloat16", "float16")
    supports: ClassVar[frozenset[api.AutogradFeature]] = api.AutogradFunction.supports | {
        "double_backward"
    }

    def build(self) -> type[torch.autograd.Function]:
        from meshloom.lora import matmul

        return matmul.QuantizedMatmul

    def samples(self, draw: api.Draw) -> Iterator[tuple[Any, ...]]:
        from meshloom.lora.codec import BlockCodec
        from meshloom.lora.update import lazy

        for kind, transposed in zip(get_args(Quantization), (False, True), strict=True):
            shape = (_INPUTS, _OUTPUTS) if transposed else (_OUTPUTS, _INPUTS)
            codec = BlockCodec(kind, shape, transposed)
            data = codec.encoded(lazy(draw.floats(*shape, grad=False).cpu())).whole()
            yield draw.floats(draw.rows, _INPUTS), data.to(draw.device), codec

    def call(self, *arguments: Any) -> Any:
        from meshloom.lora.matmul import quantized_linear

        return quantized_linear(*arguments)

    def reference(self, *arguments: Any) -> Any:
        rows, data, codec = arguments
        weight = codec.decode(data).double()
        return rows @ (weight if codec.transposed else weight.T)
