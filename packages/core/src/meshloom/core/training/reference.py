"""Second opinions on a step's micro-batches: a reference model's, or a teacher's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np
import torch
import xxhash
from torch.distributed.fsdp import FSDPModule

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.batching.packing import documents_of
from meshloom.core.loss.accumulator import LossAccumulator
from meshloom.core.loss.predictions import Guidance, Predictions, TeacherOutput
from meshloom.core.model.local import LocalModel
from meshloom.core.model.no_grad import engine_of
from meshloom.core.model.parameters import routed_layers

Opinions = Mapping[PackedBatch, Guidance]


class Guide(Protocol):
    def __call__(self, batches: Sequence[PackedBatch]) -> Opinions:
        """All ranks call this together. Only the last stage needs the answers."""


class Onlooker:
    """Runs a model without gradients, and keeps something of each micro-batch's predictions."""

    def __init__(self, model: LocalModel, logits_per_slice: int) -> None:
        self.model, self._logits_per_slice = model, logits_per_slice
        # Its own engine, or a pipeline would build its schedule twice in every step.
        self._engine, self._routed_layers = engine_of(model), routed_layers(model.spec)

    def look(
        self, batches: Sequence[PackedBatch], keep: Callable[[Predictions], Guidance]
    ) -> Opinions:
        kept: dict[PackedBatch, Guidance] = {}

        def objective(predictions: Any, batch: Any) -> tuple[torch.Tensor, float]:
            kept[batch] = keep(predictions)
            return predictions.hidden.new_zeros((), dtype=torch.float32), 0

        size, device = self.model.stages[0].size, self.model.device
        self.model.set_training(False)
        with torch.no_grad():
            self._engine.run(
                batches,
                LossAccumulator(
                    objective, size, self._routed_layers, self._logits_per_slice, device
                ),
            )
        return kept


class AdapterOff(Onlooker):
    """The reference is the model itself, with its adapter switched off."""

    def __call__(self, batches: Sequence[PackedBatch]) -> Opinions:
        disable_adapter = self.model.spec.disable_adapter
        assert disable_adapter
        with ExitStack() as stack:
            for stage in self.model.stages:
                stack.enter_context(disable_adapter(stage.model))
            return self.look(batches, Predictions.log_probabilities)


class Teacher(Onlooker):
    def __call__(self, batches: Sequence[PackedBatch]) -> Opinions:
        lessons = self.look(batches, lambda seen: TeacherOutput(seen.rows, seen.head.layer))
        for stage in self.model.stages:
            if stage.plan.last and isinstance(stage, FSDPModule):
                stage.unshard()  # its head runs again, within the student's loss
        return lessons


def document_key(document: api.Example) -> int:
    content = np.concatenate([document.input_ids, document.labels]).astype(np.int64)
    return xxhash.xxh3_64_intdigest(content.tobytes())


class Recorded:
    """The reference's log-probabilities were computed beforehand, by `document_key`."""

    def __init__(self, scores: Mapping[int, float]) -> None:
        self._scores = scores

    def __call__(self, batches: Sequence[PackedBatch]) -> Opinions:
        return {batch: self._of(batch) for batch in batches}

    def _of(self, batch: PackedBatch) -> torch.Tensor:
        scores = [self._scores[document_key(one)] for one in documents_of(batch.examples)]
        return torch.tensor(scores, dtype=torch.float32).to(
            batch.input_ids.device, non_blocking=True
        )
