"""Run a global batch through the model, with or without gradients."""

from collections.abc import Sequence

import torch

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch, count_labels
from meshloom.core.batching.packing import assign_micro_batches, documents_of
from meshloom.core.distributed import fsdp
from meshloom.core.loss.accumulator import LossAccumulator, StepStats
from meshloom.core.model import gradients
from meshloom.core.model.local import LocalModel
from meshloom.core.model.no_grad import engine_of
from meshloom.core.model.parameters import routed_layers
from meshloom.core.training.reference import Guide


class Forward:
    """All ranks call it with the same examples."""

    def __init__(
        self,
        model: LocalModel,
        objective: api.Objective,
        micro_batch_tokens: int,
        accelerator: api.Accelerator,
        share_prefixes: bool,
        fuse: bool,
    ) -> None:
        self.model, self.logits_per_slice = model, accelerator.logits_per_slice
        self.shares_prefixes = share_prefixes and model.spec.shortcuts.shared_prefixes
        self._fuse = fuse
        self.guide: Guide | None = None
        self._objective, self._loss = objective, objective.build()
        self._budget, self._accelerator = micro_batch_tokens, accelerator
        self._size, self._routed_layers = model.stages[0].size, routed_layers(model.spec)
        self._engine = engine_of(model)

    def evaluate(self, examples: Sequence[api.Example]) -> StepStats:
        with torch.no_grad():
            run = self._run(examples, 1.0, training=False)
        fsdp.release(self.model.stages)
        return run.totals()

    def backward(self, examples: Sequence[api.Example], factor: float) -> LossAccumulator:
        """Leave on the parameters the gradient of `factor` times the loss sum."""
        run = self._run(examples, factor, training=True)
        gradients.synchronise(self.model)
        if (layout := self.model.meshes.layout).shares_samples and layout.dp > 1:
            run.check_replicas(layout)
        return run

    def micro_batches(
        self, examples: Sequence[api.Example], *, training: bool
    ) -> list[PackedBatch]:
        """This rank's."""
        model, budget = self.model, self._budget
        if model.spec.family.anatomy.generic:
            # A micro-batch for each: every rank must call a sharded model equally often.
            examples, budget = documents_of(examples), 1
        # Equal tokens must mean equal states: not so under dropout, or where images differ.
        drops = training and (model.own_dropout or model.spec.with_dropout)
        sees = any(example.extras.get("images") for example in examples)
        share, meshes = self.shares_prefixes and not (drops or sees), model.meshes
        mine = assign_micro_batches(examples, meshes.layout, budget, self._size, share)[
            meshes.coords.dp
        ]
        return [
            PackedBatch(own, meshes, model.device, self._accelerator, share=share, fuse=self._fuse)
            for own in mine
        ]

    def _run(
        self, examples: Sequence[api.Example], factor: float, *, training: bool
    ) -> LossAccumulator:
        shape = self._size, self._routed_layers, self.logits_per_slice, self.model.device
        run = LossAccumulator(self._loss, *shape, factor, self._objective.recorded)
        if self._objective.pairs:
            _require_pairs(examples)
            run.balance_scale = len(examples) / max(sum(map(count_labels, examples)), 1)
        batches = self.micro_batches(examples, training=training)
        run.count(batches)
        run.guidance = self.guide(batches) if self.guide else {}
        self.model.set_training(training)
        self._engine.run(batches, run)
        return run


def _require_pairs(examples: Sequence[api.Example]) -> None:
    for example in examples:
        if len(example.documents) != 2:
            raise api.UserError(
                f"The objective needs pairs of answers, and the example {example.origin} is none. "
                "The data source must follow DataContext.pairs."
            )
