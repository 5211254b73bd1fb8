"""Run a step's micro-batches through the model, one after the other."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch

from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.distributed import fsdp
from meshloom.core.loss.accumulator import LossAccumulator
from meshloom.core.model.local import LocalModel
from meshloom.core.model.parameters import param_infos


class Engine(Protocol):
    def run(self, batches: Sequence[PackedBatch], run: LossAccumulator) -> None:
        """Forward each micro-batch and, where gradients are enabled, backward."""


class Accumulation:
    """The engine without a pipeline."""

    def __init__(self, model: LocalModel) -> None:
        self._model = model
        self._hold = _has_room_for_whole_gradients(model)

    def run(self, batches: Sequence[PackedBatch], run: LossAccumulator) -> None:
        (stage,) = self._model.stages
        for batch in batches:
            with self._model.autocast():
                loss = stage(batch=batch, run=run)
            if torch.is_grad_enabled():
                last = batch is batches[-1]
                fsdp.before_backward(stage, self._model.meshes, last=last, hold=self._hold)
                loss.backward()


def engine_of(model: LocalModel) -> Engine:
    if not model.meshes.pp:
        return Accumulation(model)
    from meshloom.core.model.pipeline import Pipeline  # slow to import

    return Pipeline(model)


def _has_room_for_whole_gradients(model: LocalModel) -> bool:
    """Below ZeRO stage 2, or when they are no larger than a shard of the model, as with LoRA."""
    layout = model.meshes.layout
    sizes = [(math.prod(w.rule.shape), w.trainable) for w in param_infos(model.spec)]
    trained = sum(size for size, trainable in sizes if trainable)
    small = trained * layout.shards <= sum(size for size, _ in sizes)
    return not layout.cpu_offload and (layout.zero_stage < 2 or small)
