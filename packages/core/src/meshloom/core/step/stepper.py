"""One training or evaluation step over a global batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.distributed.tensor import DTensor

from meshloom.core import api
from meshloom.core.model.local import LocalModel
from meshloom.core.model.parts import routed_layers
from meshloom.core.parallel import sharding
from meshloom.core.step import gradients
from meshloom.core.step.batch import PackedBatch, count_labels
from meshloom.core.step.engines import Accumulation, Engine
from meshloom.core.step.loss_scale import LossScale
from meshloom.core.step.packing import deal, documents_of
from meshloom.core.step.passes import Pass, Totals


@dataclass(frozen=True)
class StepResult:
    totals: Totals
    label_tokens: int
    grad_norm: float
    outcome: Literal["updated", "overflow", "non-finite"]
    """The weights changed only if it is `updated`. `overflow` lowered the loss scale."""


class Forward:
    """Runs global batches through a model. All ranks call it with the same examples."""

    def __init__(
        self,
        model: LocalModel,
        objective: api.Loss,
        micro_batch_tokens: int,
        accelerator: api.Accelerator,
        share_prefixes: bool,
    ) -> None:
        self.model = model
        self._objective, self._budget = objective, micro_batch_tokens
        self._accelerator, self._logits_per_slice = accelerator, accelerator.logits_per_slice
        self._share = share_prefixes and model.blueprint.shortcuts.shared_prefixes
        self._size = model.stages[0].size
        self._routed_layers = routed_layers(model.blueprint)
        self._engine = _engine(model)

    def evaluate(self, examples: Sequence[api.Example]) -> Totals:
        self.model.set_training(False)
        with torch.no_grad():
            run = self._run(examples, 1.0)
        sharding.release(self.model.stages)
        return run.totals()

    def backward(self, examples: Sequence[api.Example], factor: float) -> Pass:
        """Leave on the parameters the gradient of `factor` times the loss sum."""
        self.model.set_training(True)
        run = self._run(examples, factor)
        gradients.synchronise(self.model)
        if (layout := self.model.meshes.layout).shares_samples and layout.dp > 1:
            run.check_replicas(layout)
        return run

    def _run(self, examples: Sequence[api.Example], factor: float) -> Pass:
        meshes, device = self.model.meshes, self.model.device
        budget = self._budget
        if self.model.blueprint.family.anatomy.opaque:
            # A micro-batch for each: every rank must call a sharded model equally often.
            examples, budget = documents_of(examples), 1
        share = self._may_share(examples)
        mine = deal(examples, meshes.layout, budget, self._size, share)[meshes.at.dp]
        run = Pass(
            self._objective, self._size, self._routed_layers, self._logits_per_slice, device, factor
        )
        batches = [PackedBatch(own, meshes, device, self._accelerator, share=share) for own in mine]
        run.count(batches)
        self._engine.run(batches, run)
        return run

    def _may_share(self, examples: Sequence[api.Example]) -> bool:
        """Equal tokens must mean equal states: not so under dropout, or where images differ."""
        drops = self.model.own_dropout or self.model.blueprint.with_dropout
        if not self._share or (drops and torch.is_grad_enabled()):
            return False
        return not any(example.extras.get("images") for example in examples)


def _engine(model: LocalModel) -> Engine:
    if not model.meshes.pp:
        return Accumulation(model)
    from meshloom.core.step.pipeline import Pipeline  # slow to import

    return Pipeline(model)


class Stepper:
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

    def _judge(self, totals: Totals, norm: float) -> Literal["updated", "overflow", "non-finite"]:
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
        new = {"params": [], "lr": 0.0, "lr_factor": factor, "weight_decay": decay}
        groups.setdefault((mesh, decay, factor), new)["params"].append(parameter)
    return list(groups.values())
