"""The norm, the gate, the rotation and the loss on a GPU.

The norm is torch's. Liger's gate and rotation overwrite tensors that core recomputes from, and its
loss waits for the device, so those three are our own.
"""

import functools

import torch
from torch import Tensor

from meshloom.core.kernels.cuda.launch import launch, power_of_two, tiles
from meshloom.core.utils import torch_private

_BLOCK = 1024
_LOGITS_BLOCK = 8192


def takes(*tensors: Tensor) -> bool:
    """The programs compute in fp32."""
    return all(tensor.dtype.itemsize <= 4 for tensor in tensors)


def _in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """Under autocast a norm of the heads has 16-bit rows and a weight in fp32."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return [tensor.to(dtype).contiguous() for tensor in tensors]


def norm(rows: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor] | None:
    if not len(rows):
        return None
    rows, weight = _in_one_dtype(rows, weight)
    normed, inverse = torch_private.fused_rms_norm(rows, weight.shape, weight, eps)
    return normed, inverse.view(-1, 1)


def norm_backward(
    upstream: Tensor, rows: Tensor, inverse: Tensor, weight: Tensor, is_trained: bool
) -> tuple[Tensor, Tensor | None] | None:
    if not len(rows):
        return None
    upstream, rows, weight = _in_one_dtype(upstream, rows, weight)
    to_rows, to_weight = torch_private.fused_rms_norm_backward(
        upstream, rows, weight.shape, inverse, weight, [True, is_trained]
    )
    return to_rows, to_weight if is_trained else None


def _gate_launch(
    program: str, before: list[Tensor], gate: Tensor, up: Tensor, count: int
) -> list[Tensor]:
    """Gate and up may be the two halves of one product, and are read where they lie."""
    gate, up = (x if x.stride(1) == 1 else x.contiguous() for x in (gate, up))
    results, (rows, width) = [gate.new_empty(gate.shape) for _ in range(count)], gate.shape
    sizes = gate.stride(0), up.stride(0), width
    launch(program, (rows, tiles(width, _BLOCK)), *before, gate, up, *results, *sizes, BLOCK=_BLOCK)
    return results


def gate(gate: Tensor, up: Tensor) -> Tensor | None:
    if gate.shape != up.shape or not takes(gate, up):
        return None
    return _gate_launch("pointwise.gate", [], gate, up, 1)[0]


def gate_backward(upstream: Tensor, gate: Tensor, up: Tensor) -> list[Tensor] | None:
    if gate.shape != up.shape or not takes(upstream, gate, up):
        return None
    return _gate_launch("pointwise.gate_backward", [upstream.contiguous()], gate, up, 2)


def rotary(states: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor | None:
    tokens, heads, size = states.shape
    if size % 2 or not takes(states, cos, sin):
        return None
    block = power_of_two(size // 2)
    together = min(power_of_two(heads), max(_BLOCK // block, 1))
    launch(
        "pointwise.rotary",
        (tokens, tiles(heads, together)),
        *(tensor.contiguous() for tensor in (states, cos, sin)),
        result := states.new_empty(states.shape),
        HEADS=heads,
        HALF=size // 2,
        TRANSPOSED=transposed,
        BLOCK_HEADS=together,
        BLOCK=block,
    )
    return result


def loss(logits: Tensor, targets: Tensor, factor: float) -> tuple[Tensor, Tensor] | None:
    if not (takes(logits) and logits.is_contiguous()):
        return None
    rows, vocabulary = logits.shape
    launch(
        "pointwise.cross_entropy",
        (rows,),
        logits,
        targets.clone(),  # a slice's address may be unaligned, which would compile anew
        losses := logits.new_empty(rows, dtype=torch.float32),
        float(factor),
        VOCABULARY=vocabulary,
        BLOCK=min(power_of_two(vocabulary), _LOGITS_BLOCK),
        num_warps=16,
    )
    return losses, logits


def loss_weight_gradient(total: Tensor, gradient: Tensor, rows: Tensor) -> Tensor | None:
    """cuBLAS adds a 16-bit product to the fp32 total as it forms it."""
    if total.dtype == gradient.dtype or not len(rows):
        return None
    return torch.addmm(total, gradient.T, rows, out_dtype=total.dtype, out=total)
