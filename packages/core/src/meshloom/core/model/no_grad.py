"""A forward pass without gradients and without a loss, on any layout."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.kernels.cross_entropy import Head
from meshloom.core.loss.predictions import HeadPredictions
from meshloom.core.model.local import LocalModel
from meshloom.core.model.pipeline import Pipeline

T = TypeVar("T")


class NoGradForward:
    """Runs a model in evaluation mode, for a reference model, a teacher or generation."""

    def __init__(self, model: LocalModel, logits_per_slice: int) -> None:
        self.model, self._logits_per_slice = model, logits_per_slice
        # Not the training pipeline, or its schedule would be built twice in every step.
        self._pipeline = Pipeline(model) if model.meshes.pp else None

    def __call__(
        self, batches: Sequence[PackedBatch], keep: Callable[[HeadPredictions], T]
    ) -> dict[PackedBatch, T]:
        """On the last stage, return `keep` of each micro-batch's predictions. Collective."""
        kept: dict[PackedBatch, T] = {}

        def on_output(hidden: Tensor, head: Head, batch: PackedBatch) -> None:
            kept[batch] = keep(HeadPredictions(hidden, head, batch, self._logits_per_slice))

        self.model.set_training(False)
        with torch.no_grad():
            if self._pipeline:
                self._pipeline.run(batches, on_output=on_output)
            else:
                with self.model.autocast():
                    for batch in batches:
                        self.model.stages[0](batch=batch, on_output=on_output)
        return kept
