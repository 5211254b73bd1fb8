"""Build the optimizer over a rank's parameters, and let it see whole tensors if it needs to."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshloom.core import api
from meshloom.core.distributed import placement
from meshloom.core.model.local import LocalModel, LocalParam, local_tensor
from meshloom.core.recipe.schema import Recipe


def build_optimizer(model: LocalModel, recipe: Recipe) -> torch.optim.Optimizer | None:
    """Returns None on a pipeline rank that has nothing to train."""
    groups: dict[object, dict[str, Any]] = {}
    for shard in model.trainable:
        parameter = shard.parameter
        decay = recipe.optimizer.weight_decay if parameter.dim() > 1 else 0.0
        # Fused optimizers take one mesh at a time.
        mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
        factor = _lr_factor(shard.info.name, model.spec, recipe)
        new = {"params": [], "parts": [], "lr": 0.0, "lr_factor": factor, "weight_decay": decay}
        group = groups.setdefault((mesh, decay, factor), new)
        group["params"].append(parameter)
        group["parts"].append(ParamView(shard, model))
    return recipe.optimizer.build(list(groups.values())) if groups else None


def _lr_factor(name: str, spec: api.ModelSpec, recipe: Recipe) -> float:
    """The transforms' factor for a parameter, times that of the image encoder."""
    factor, vision, family = spec.lr_factors.get(name, 1.0), recipe.model.vision, spec.family
    in_encoder = isinstance(family, api.VisionFamily) and family.tower.encodes(name)
    if in_encoder and vision and vision.lr is not None:
        return factor * vision.lr / float(recipe.optimizer.lr)
    return factor


@dataclass(frozen=True)
class ParamView:
    """Implements `api.ParamShard`."""

    shard: LocalParam
    model: LocalModel

    @property
    def in_block(self) -> bool:
        return self.shard.info.name.startswith(f"{self.model.spec.family.anatomy.blocks}.")

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.model.compute_dtype

    def local(self, tensor: Tensor) -> Tensor:
        return local_tensor(tensor)

    def whole(self, tensor: Tensor) -> Tensor:
        rule, meshes = self.shard.info.rule, self.model.meshes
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
