"""One training step over a global batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.distributed.tensor import DTensor

from meshloom.core import api
from meshloom.core.batching.micro_batch import count_labels
from meshloom.core.loss.accumulator import StepStats
from meshloom.core.model import gradients
from meshloom.core.model.local import LocalModel
from meshloom.core.training.forward import Forward
from meshloom.core.training.loss_scale import LossScale
from meshloom.core.training.param_view import ShardView


@dataclass(frozen=True)
class StepResult:
    totals: StepStats
    label_tokens: int
    grad_norm: float
    outcome: Literal["updated", "overflow", "non-finite"]
    """The weights changed only if it is `updated`. `overflow` lowered the loss scale."""


class TrainModule:
    """Forward, backward, clip and update."""

    def __init__(
        self,
        forward: Forward,
        settings: api.Optimizer,
        scale: LossScale | None,
        lr_factors: Mapping[str, float],
    ) -> None:
        self.forward, self.settings, self.loss_scale = forward, settings, scale
        groups = _groups(forward.model, settings.weight_decay, lr_factors)
        self.optimizer = settings.build(groups) if groups else None
        """None on a pipeline rank that has nothing to train."""

    def step(
        self,
        examples: Sequence[api.Example],
        lr: float,
        before_update: Callable[[], None] = lambda: None,
    ) -> StepResult:
        """Train on one global batch. A non-finite loss or gradient changes no weight."""
        model = self.forward.model
        labels = sum(map(count_labels, examples))
        # Dividing by the labels now keeps fp16 gradients in range. The objective's own weight
        # is known only afterwards, and corrects this below.
        factor = (self.loss_scale.value if self.loss_scale else 1.0) / max(labels, 1)
        totals = self.forward.backward(examples, factor).totals()
        correction = 1 / (factor * totals.weight) if totals.weight else 0.0
        norm = gradients.norm(model) * correction
        outcome = self._judge(totals, norm)
        if outcome == "updated":
            limit = self.settings.max_grad_norm
            clip = min(limit / (norm + 1e-6), 1.0) if limit else 1.0
            gradients.scale(model, correction * clip)
            before_update()
            self.update(lr)
        gradients.clear(model)
        return StepResult(totals, labels, norm, outcome)

    def _judge(
        self, totals: StepStats, norm: float
    ) -> Literal["updated", "overflow", "non-finite"]:
        if not math.isfinite(totals.loss + totals.balance):
            return "non-finite"
        if not math.isfinite(norm):
            return "overflow" if self.loss_scale and self.loss_scale.back_off() else "non-finite"
        if self.loss_scale:
            self.loss_scale.succeeded()
        return "updated"

    def update(self, lr: float) -> None:
        """Apply the gradients that are on the parameters."""
        if self.optimizer:
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group.get("lr_factor", 1.0)
            self.optimizer.step()


def _groups(
    model: LocalModel, weight_decay: float, lr_factors: Mapping[str, float]
) -> list[dict[str, Any]]:
    """Fused optimizers take one mesh at a time, and vectors are not decayed."""
    groups: dict[object, dict[str, Any]] = {}
    for shard in model.trainable:
        parameter = shard.parameter
        decay = weight_decay if parameter.dim() > 1 else 0.0
        mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
        factor = lr_factors.get(shard.weight.name, 1.0)
        new = {"params": [], "parts": [], "lr": 0.0, "lr_factor": factor, "weight_decay": decay}
        group = groups.setdefault((mesh, decay, factor), new)
        group["params"].append(parameter)
        group["parts"].append(ShardView(shard, model))
    return list(groups.values())
