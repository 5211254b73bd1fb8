"""The model as one rank holds it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshloom.core import api
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.distributed.placement import Placement
from meshloom.core.model.parameters import ParamInfo
from meshloom.core.model.stage import Stage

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

    weight: ParamInfo
    parameter: nn.Parameter
    placement: Placement
    copies: int
    """How often each of its values is held, over all ranks."""
    on_both_ends: bool
    """Whether it is tied, and the first and the last stage each have a copy."""


@dataclass(frozen=True)
class LocalModel:
    spec: api.ModelSpec
    meshes: Meshes
    stages: list[Stage]
    shards: list[LocalParam]
    device: torch.device
    compute_dtype: torch.dtype
    own_dropout: bool

    @property
    def trainable(self) -> list[LocalParam]:
        return [shard for shard in self.shards if shard.weight.trainable]

    @property
    def own(self) -> list[LocalParam]:
        """What every checkpoint holds: also the frozen parameters that transforms added."""
        return [shard for shard in self.shards if shard.weight.is_own]

    def load(self, weights: api.Weights, heartbeat: Callable[[], None] = lambda: None) -> None:
        """Read this rank's part of each parameter. `heartbeat` is called after each."""
        for shard in self.shards:
            values, codec = weights[shard.weight.name], shard.weight.codec
            fill(shard.parameter, shard.placement, codec.encoded(values) if codec else values)
            heartbeat()

    def set_training(self, training: bool) -> None:
        """Evaluation mode is what turns a model's own dropout off, whatever it is called."""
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
