"""Let an optimizer see whole tensors, however they are cut."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshloom.core.distributed import placement
from meshloom.core.model.local import LocalModel, LocalParam, local_tensor


@dataclass(frozen=True)
class ShardView:
    """Implements `api.ParamShard`."""

    shard: LocalParam
    model: LocalModel

    @property
    def in_block(self) -> bool:
        return self.shard.weight.name.startswith(f"{self.model.spec.family.anatomy.blocks}.")

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.model.compute_dtype

    def local(self, tensor: Tensor) -> Tensor:
        return local_tensor(tensor)

    def whole(self, tensor: Tensor) -> Tensor:
        rule, meshes = self.shard.weight.rule, self.model.meshes
        with torch.no_grad():
            if isinstance(tensor, DTensor):
                tensor = tensor.full_tensor()
        if not (rule.split and meshes.tp) and not (rule.of_experts and meshes.ep):
            return tensor
        whole = tensor.new_zeros(rule.shape)
        for there, here in placement.model_parallel(rule, meshes.layout, meshes.coords).boxes():
            whole[there] = tensor[here]
        # Experts of other ranks stay zero: each expert is a matrix of its own.
        if rule.split and meshes.tp:
            dist.all_reduce(whole, group=meshes.tp.get_group())
        return whole

    def add_(self, whole: Tensor, alpha: float) -> None:
        values = local_tensor(self.shard.parameter)
        for there, here in self.shard.placement.boxes():
            values[here].add_(whole[there], alpha=alpha)
