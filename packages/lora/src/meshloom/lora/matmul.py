"""The product with a quantised matrix. Only its bytes are kept for the backward pass."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from meshloom.lora.codec import BlockCodec
from meshloom.lora.section import Quantization


def compute_dtype(hidden: Tensor) -> torch.dtype:
    kind = hidden.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype


def quantized_linear(rows: Tensor, data: Tensor, codec: BlockCodec) -> Tensor:
    """Multiply `rows` [tokens, inputs] by the weight in `data`, to give [tokens, outputs]."""
    return _apply(rows.to(compute_dtype(rows)), data, codec, back=False)


def _apply(rows: Tensor, data: Tensor, codec: BlockCodec, back: bool) -> Tensor:
    output: Tensor = QuantizedMatmul.apply(rows, data, codec, back)  # type: ignore[no-untyped-call]
    return output


class QuantizedMatmul(torch.autograd.Function):
    """The product with a quantised weight W [outputs, inputs], which is decoded in each pass.

    It computes `rows W'`, or with `back` the adjoint `rows W`. Each is the other's gradient.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, data: Tensor, codec: BlockCodec, back: bool) -> Tensor:
        ctx.save_for_backward(data)
        ctx.codec, ctx.back = codec, back
        # A compiler that saw both passes decode the same bytes would do so once, and keep it.
        multiply = _multiply_op if torch.compiler.is_compiling() else _multiply
        output: Tensor = multiply(rows, data, codec.kind, codec.shape, codec.transposed, back)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (data,) = ctx.saved_tensors
        return _apply(upstream, data, ctx.codec, not ctx.back), None, None, None


def _multiply(
    rows: Tensor, data: Tensor, kind: str, shape: Sequence[int], transposed: bool, back: bool
) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        codec = BlockCodec(cast("Quantization", kind), tuple(shape), transposed)
        weight = codec.decode(data, rows.dtype)
        return rows @ (weight if back != transposed else weight.T)


_multiply_op = torch.library.custom_op("meshloom::quantized_product", _multiply, mutates_args=())
_multiply_op.register_fake(_multiply)
