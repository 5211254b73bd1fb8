"""The head and the cross-entropy in one pass, a slice of tokens at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from meshloom.core.api import Dimensions, refuse_double_backward
from meshloom.core.parallel.placement import even_part
from meshloom.core.precision import at_least_fp32, compute_dtype

_FP16_LIFT = 256


@dataclass(frozen=True)
class Head:
    """The output layer. Under tensor parallelism it holds a slice of the vocabulary."""

    layer: Callable[[Tensor], Tensor]
    size: Dimensions
    tp: DeviceMesh | None

    @property
    def held(self) -> range:
        ranks, rank = (self.tp.size(), self.tp.get_local_rank()) if self.tp else (1, 0)
        return even_part(self.size.vocabulary, ranks, rank)

    def cross_entropy(self, hidden: Tensor, targets: Tensor, logits_per_slice: int) -> Tensor:
        """The summed loss of `hidden` [n, h], holding about `logits_per_slice` logits at once."""
        # From the whole vocabulary, so that all tensor ranks make the same number of slices.
        logits = len(targets) * self.size.vocabulary / (self.tp.size() if self.tp else 1)
        slices = max(math.ceil(logits / logits_per_slice), 1)
        layer = self.layer
        if type(layer) is nn.Linear and layer.bias is None:
            dtype = compute_dtype(hidden)
            weight = layer.weight if torch.is_grad_enabled() else layer.weight.detach()
            loss: Tensor = LinearCrossEntropy.apply(hidden, weight, targets, self, slices, dtype)
            return loss
        # Any other head, such as one with an adapter, computes each slice's logits twice.
        pairs = zip(hidden.tensor_split(slices), targets.tensor_split(slices), strict=True)
        losses = [checkpoint(self._through_layer, *pair, use_reentrant=False) for pair in pairs]
        return torch.stack(losses).sum()

    def _through_layer(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.layer(hidden).float()
        gradient = logits.detach().clone()
        loss = self.loss_in_place(gradient, targets)
        # Zero in value, and with the loss's gradient.
        linear: Tensor = ((logits - logits.detach()) * gradient).sum()
        return loss + linear

    def loss_in_place(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss, and turn `logits` into its gradient."""
        if self.tp:
            return self._split_loss_in_place(logits, targets, self.tp.get_group())
        # torch's own kernel, so that the rounding is that of every other trainer. Summing the
        # exponentials apart is closer to exact, but moves a real model's gradients by 4e-4.
        column = targets.unsqueeze(1)
        loss = -torch.log_softmax(logits, 1, out=logits).gather(1, column).sum()
        logits.exp_().scatter_add_(1, column, logits.new_full(column.shape, -1))
        return loss

    def _split_loss_in_place(
        self, logits: Tensor, targets: Tensor, group: dist.ProcessGroup
    ) -> Tensor:
        def over_ranks(values: Tensor, op: dist.ReduceOp.RedOpType) -> Tensor:
            if len(values):
                dist.all_reduce(values, op, group)
            return values

        held = self.held
        is_here = ((targets >= held.start) & (targets < held.stop)).unsqueeze(1)
        column = (targets - held.start).clamp(0, len(held) - 1).unsqueeze(1)
        logits -= over_ranks(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        picked = logits.gather(1, column) * is_here
        sums = torch.cat([logits.exp_().sum(1, keepdim=True), picked], dim=1)
        total, picked = over_ranks(sums, dist.ReduceOp.SUM).split(1, dim=1)
        logits.div_(total).scatter_add_(1, column, -is_here.to(logits.dtype))
        loss: Tensor = (total.log() - picked).sum()
        return loss


class LinearCrossEntropy(torch.autograd.Function):
    """Forms the gradients in the forward pass, while each slice's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        head: Head,
        slices: int,
        dtype: torch.dtype,
    ) -> Tensor:
        exact = at_least_fp32(dtype)
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        to_hidden = torch.empty_like(hidden, dtype=exact) if wants_hidden else None
        to_weight = torch.zeros_like(weight, dtype=exact) if wants_weight else None
        matrix, loss, start = weight.to(dtype), hidden.new_zeros((), dtype=exact), 0
        # The loss scale comes only in the backward pass, too late to keep small probabilities.
        lift = _FP16_LIFT if dtype == torch.float16 else 1
        for rows in hidden.to(dtype).tensor_split(slices):
            part = slice(start, start := start + len(rows))
            gradient = (rows @ matrix.T).to(exact)
            loss += head.loss_in_place(gradient, targets[part])
            gradient = (gradient if lift == 1 else gradient.mul_(lift)).to(dtype)
            if to_hidden is not None:
                to_hidden[part] = gradient @ matrix
            if to_weight is not None:
                _add_product(to_weight, gradient.T, rows)
            del gradient  # or it would still be there beside the next slice
        ctx.lift = lift
        ctx.save_for_backward(to_hidden, to_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        factor = upstream / ctx.lift
        scaled = [None if saved is None else saved * factor for saved in ctx.saved_tensors]
        return *scaled, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        # A mean over the rows, by a power of two: their sum could overflow fp16.
        rows = 1 << len(right).bit_length()
        total.add_(left @ (right / rows), alpha=rows)
