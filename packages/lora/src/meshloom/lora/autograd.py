"""This package's entry in the autograd database."""

from collections.abc import Iterator
from typing import Any, ClassVar, get_args

import torch

from meshloom.core import api
from meshloom.lora import matmul
from meshloom.lora.codec import BlockCodec
from meshloom.lora.matmul import quantized_linear
from meshloom.lora.section import Quantization
from meshloom.lora.update import lazy

_INPUTS, _OUTPUTS = 16, 6


class QuantizedProduct(api.AutogradFunction):
    """A linear layer whose frozen weight is decoded anew in each pass."""

    dtypes: ClassVar[tuple[str, ...]] = ("float64", "float32", "bfloat16", "float16")
    supports: ClassVar[frozenset[api.AutogradFeature]] = api.AutogradFunction.supports | {
        "double_backward"
    }

    def build(self) -> type[torch.autograd.Function]:
        return matmul.QuantizedMatmul

    def samples(self, draw: api.Draw) -> Iterator[tuple[Any, ...]]:
        for kind, transposed in zip(get_args(Quantization), (False, True), strict=True):
            shape = (_INPUTS, _OUTPUTS) if transposed else (_OUTPUTS, _INPUTS)
            codec = BlockCodec(kind, shape, transposed)
            data = codec.encoded(lazy(draw.floats(*shape, grad=False).cpu())).whole()
            yield draw.floats(draw.rows, _INPUTS), data.to(draw.device), codec

    def call(self, *arguments: Any) -> Any:
        return quantized_linear(*arguments)

    def reference(self, *arguments: Any) -> Any:
        rows, data, codec = arguments
        weight = codec.decode(data).double()
        return rows @ (weight if codec.transposed else weight.T)
