"""The model as one rank holds it: its stages, its parameter shards and their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshloom.core import api
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.distributed.placement import Placement
from meshloom.core.kernels.table import DeviceKernels
from meshloom.core.model.parameters import ParamInfo
from meshloom.core.model.stage import Stage
from meshloom.core.utils import torch_private

_BYTES_PER_READ = 1 << 26


def local_tensor(tensor: Tensor) -> Tensor:
    """The values that this rank stores, sharing their memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def fill(target: Tensor, placement: Placement, source: api.LazyTensor) -> None:
    """Copy a rank's part of `source` into `target`, a bounded number of rows at a time."""
    values = local_tensor(target)
    for whole, local in placement.boxes():
        piece = values[local]
        step = max(_BYTES_PER_READ // (piece[0].numel() * piece.element_size()), 1)
        for start in range(0, len(piece), step):
            rows = piece[start : start + step]
            first = whole[0].start + start
            rows.copy_(source.read((slice(first, first + len(rows)), *whole[1:])))


@dataclass(frozen=True)
class LocalParam:
    """A rank's part of one parameter."""

    info: ParamInfo
    parameter: nn.Parameter
    placement: Placement
    copies: int
    """How often each of its values is held, over all ranks."""
    on_both_ends: bool
    """Whether it is tied, and the first and the last stage each have a copy."""


@dataclass(frozen=True)
class LocalModel:
    """One rank's stages and parameters. `parallelize.assemble` builds it, and `load` fills it."""

    spec: api.ModelSpec
    meshes: Meshes
    stages: list[Stage]
    params: list[LocalParam]
    device: torch.device
    compute_dtype: torch.dtype
    own_dropout: bool
    """Whether the dropout in the model's config is on."""

    @property
    def dims(self) -> api.Dimensions:
        return self.stages[0].dims

    @property
    def kernels(self) -> DeviceKernels:
        return self.stages[0].kernels

    @property
    def trainable(self) -> list[LocalParam]:
        return [shard for shard in self.params if shard.info.trainable]

    @property
    def checkpointed(self) -> list[LocalParam]:
        """The parameters that every checkpoint stores: trainable ones, and those of transforms."""
        return [shard for shard in self.params if shard.info.is_own]

    def load(self, weights: api.Weights, heartbeat: Callable[[], None] = lambda: None) -> None:
        """Read this rank's part of each parameter. `heartbeat` is called after each."""
        for shard in self.params:
            values, codec = weights[shard.info.name], shard.info.codec
            values = codec.encoded(values, self.device) if codec else values
            fill(shard.parameter, shard.placement, values)
            heartbeat()

    def set_training(self, training: bool) -> None:
        """Set training mode. Evaluation mode turns off the model's own dropout, whatever its
        name."""
        for stage in self.stages:
            stage.train(training and self.own_dropout)
            for name, module in stage.model.named_modules():
                if name in self.spec.with_dropout:
                    module.train(training)

    def autocast(self) -> torch.autocast:
        mixed = self.compute_dtype != torch.float32
        # Cached casts would be shared by the graphs of a pipeline's micro-batches.
        return torch.autocast(
            self.device.type, self.compute_dtype if mixed else None, mixed, cache_enabled=False
        )

    def sync_gradients(self) -> None:
        """Sum the gradients that FSDP does not: over tensor ranks, and of tied ends. Collective."""
        if self.meshes.tp:
            unsplit = [shard for shard in self.trainable if not shard.info.rule.split]
            _sum_together(_gradients(unsplit), self.meshes.tp.get_group())
        tied = [shard for shard in self.trainable if shard.on_both_ends]
        for name in dict.fromkeys(shard.info.name for shard in tied):
            here, *others = _gradients([shard for shard in tied if shard.info.name == name])
            if others:  # a V-shaped schedule has both ends on one rank
                others[0].copy_(here.add_(others[0]))
            else:
                dist.all_reduce(here, group=self.meshes.pipeline_ends)

    def squared_grad_norm(self) -> Tensor:
        """This rank's terms of the whole gradient's squared norm, without waiting for them."""
        by_copies: dict[int, list[Tensor]] = {}
        for shard in self.trainable:
            by_copies.setdefault(shard.copies, []).extend(_gradients([shard]))
        terms = [self.kernels.squared_norms(own) / n for n, own in by_copies.items() if own]
        return torch.cat(terms) if terms else torch.zeros(0)

    def scale_gradients(self, factor: float) -> None:
        if factor != 1 and (gradients := _gradients(self.trainable)):
            torch_private.multiply_each_(gradients, factor)

    def zero_grad(self) -> None:
        for shard in self.trainable:
            shard.parameter.grad = None


def _gradients(shards: Sequence[LocalParam]) -> list[Tensor]:
    return [local_tensor(s.parameter.grad) for s in shards if s.parameter.grad is not None]


def _sum_together(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    if not tensors:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    for tensor, summed in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(summed.view_as(tensor))
