"""Complete the gradients that FSDP does not, and measure and scale them."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from meshloom.core.model.local import LocalModel, LocalParam, local_tensor


def _gradients(shards: Sequence[LocalParam]) -> list[Tensor]:
    return [local_tensor(s.parameter.grad) for s in shards if s.parameter.grad is not None]


def synchronise(model: LocalModel) -> None:
    """Sum the gradients of parameters that tensor ranks or the pipeline's ends share."""
    meshes = model.meshes
    if meshes.tp:
        unsplit = [shard for shard in model.trainable if not shard.weight.rule.split]
        _sum_together(_gradients(unsplit), meshes.tp.get_group())
    tied = [shard for shard in model.trainable if shard.on_both_ends]
    for name in dict.fromkeys(shard.weight.name for shard in tied):
        here, *others = _gradients([shard for shard in tied if shard.weight.name == name])
        if others:  # a V-shaped schedule has both ends on one rank
            others[0].copy_(here.add_(others[0]))
        else:
            dist.all_reduce(here, group=meshes.pipeline_ends)


def _sum_together(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    if not tensors:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    for tensor, summed in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(summed.view_as(tensor))


def norm(model: LocalModel) -> float:
    """The L2 norm of the whole model's gradient, the same on every rank."""
    # Row by row: one fp32 sum over millions of values loses digits, differently on each layout.
    squares = [
        torch.linalg.vector_norm(gradient, dim=-1).square().sum() / shard.copies
        for shard in model.trainable
        for gradient in _gradients([shard])
    ]
    total = (torch.stack(squares).cpu() if squares else torch.zeros(1)).double().sum()
    if dist.is_initialized():
        dist.all_reduce(total)
    return math.sqrt(total.item())


def scale(model: LocalModel, factor: float) -> None:
    if factor != 1:
        for gradient in _gradients(model.trainable):
            gradient.mul_(factor)


def clear(model: LocalModel) -> None:
    for shard in model.trainable:
        shard.parameter.grad = None
