"""One training step: micro-batches, forward and backward, clipping and the update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist

from meshloom.core import api
from meshloom.core.batching import slices
from meshloom.core.batching.micro_batch import MicroBatcher, PackedBatch
from meshloom.core.batching.packing import count_labels
from meshloom.core.distributed import fsdp
from meshloom.core.loss.accumulator import LossAccumulator, LossSpec, StepStats
from meshloom.core.model.capabilities import lacking
from meshloom.core.model.local import LocalModel
from meshloom.core.model.parameters import param_infos, routed_layers
from meshloom.core.model.pipeline import Pipeline
from meshloom.core.model.stage import OnOutput
from meshloom.core.recipe.schema import Recipe
from meshloom.core.training.loss_scale import LossScale
from meshloom.core.training.optimizer import build_optimizer
from meshloom.core.training.preparation import Preparation
from meshloom.core.training.reference import Reference
from meshloom.core.utils.console import log
from meshloom.core.utils.torch_private import is_out_of_memory

StepOutcome = Literal["updated", "overflow", "non-finite"]
"""The weights changed only if it is `updated`. An `overflow` lowered the loss scale."""


@dataclass(frozen=True)
class StepResult:
    """The outcome of one training step, which is the same on every rank."""

    stats: StepStats
    tokens: int
    label_tokens: int
    grad_norm: float
    """Before clipping."""
    outcome: StepOutcome


class TrainModule:
    """The model with its objective and its optimizer: all that turns a batch into an update.

    `train_batch` is the whole of a step. It, `eval_batch` and `forward_backward` are collective:
    every rank passes the same global batch, or what `read_batch` gave it, and runs its own part.

    Args:
        model: This rank's part of the model.
        recipe: A recipe with no `auto` left.
        accelerator: The kind of device that the model is on.
        reference: The reference model or the teacher, if the objective needs one.
        with_optimizer: False for a module that only evaluates.
        may_shrink: Whether to halve the micro-batches after running out of memory. Only a single
            process can: other ranks would be left waiting in a collective.
    """

    def __init__(
        self,
        model: LocalModel,
        recipe: Recipe,
        accelerator: api.Accelerator,
        reference: Reference | None = None,
        *,
        with_optimizer: bool = True,
        may_shrink: bool = False,
    ) -> None:
        self.model, self.reference = model, reference
        self.batcher = build_batcher(model, recipe, accelerator, reference)
        self.optimizer = build_optimizer(model, recipe) if with_optimizer else None
        is_fp16 = recipe.train.precision == "16-mixed"
        self.loss_scale = LossScale(recipe.train.loss_scale) if is_fp16 else None
        self._max_grad_norm, self.objective = recipe.optimizer.max_grad_norm, recipe.objective
        prepares = self.objective.needs_whole_step
        self._prepare = Preparation(model, recipe, self.batcher, reference) if prepares else None
        self._loss_spec = LossSpec(
            recipe.objective.build(),
            recipe.objective.recorded,
            model.dims,
            routed_layers(model.spec),
            accelerator.logits_per_slice,
        )
        self._pipeline = Pipeline(model) if model.meshes.pp else None
        self._may_shrink = may_shrink and not dist.is_initialized()
        self._holds_gradients = _has_room_for_whole_gradients(model)

    def read_batch(
        self, examples: api.Examples, epoch: int, start: int, stop: int
    ) -> Sequence[api.Example]:
        """Read as much of a global batch as this rank needs. Some objectives look at all of it."""
        if self._prepare or self.objective.rollouts:
            return examples.read(epoch, start, stop)
        return slices.read_slice(self.model.meshes, examples, epoch, start, stop)

    def train_batch(
        self,
        examples: Sequence[api.Example],
        lr: float,
        before_update: Callable[[], None] = lambda: None,
    ) -> StepResult:
        """Train on one global batch. A non-finite loss or gradient changes no weight.

        Args:
            examples: The global batch.
            lr: This step's learning rate.
            before_update: Returns when the weights may change: a checkpoint may be copying them.
        """
        _, tokens, labels = _size_of(examples)
        # The wanted gradient is that of loss sum / weight, but the weight is known only after the
        # pass. So the pass scales by `factor`, which keeps fp16 gradients in range, and then
        # factor * correction = 1 / weight.
        factor = (self.loss_scale.value if self.loss_scale else 1.0) / max(labels, 1)
        losses = self.forward_backward(examples, factor)
        stats = losses.all_reduce(self.model.squared_grad_norm())
        correction = 1 / (factor * stats.weight) if stats.weight else 0.0
        grad_norm = math.sqrt(stats.squared_grad_norm) * correction
        outcome = self._check_finite(stats, grad_norm)
        if outcome == "updated":
            self.normalize_and_clip(grad_norm, correction)
            before_update()
            self.optimizer_step(lr)
        self.model.zero_grad()
        return StepResult(stats, tokens, labels, grad_norm, outcome)

    def eval_batch(
        self, examples: Sequence[api.Example], on_output: OnOutput | None = None
    ) -> StepStats:
        """The loss sums of one global batch, without gradients or dropout."""
        with torch.no_grad():
            losses = self._run_what_fits(examples, 1.0, on_output, training=False)
        fsdp.release(self.model.stages)
        return losses.all_reduce()

    def forward_backward(self, examples: Sequence[api.Example], factor: float) -> LossAccumulator:
        """Leave on the parameters the gradient of `factor` times the batch's loss sum."""
        losses = self._run_what_fits(examples, factor, None, training=True)
        self.model.sync_gradients()
        if (layout := self.model.meshes.layout).shares_samples and layout.dp > 1:
            losses.check_replicas(layout)  # the self-check parallel.vision.share_samples_across_dp
        return losses

    def normalize_and_clip(self, grad_norm: float, correction: float) -> None:
        """Multiply the gradients by `correction`, then clip them to `optimizer.max_grad_norm`."""
        limit = self._max_grad_norm
        clip = min(limit / (grad_norm + 1e-6), 1.0) if limit else 1.0
        self.model.scale_gradients(correction * clip)

    def optimizer_step(self, lr: float) -> None:
        """Apply the gradients that are on the parameters."""
        if self.optimizer:
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group.get("lr_factor", 1.0)
            self.optimizer.step()

    def _run_what_fits(
        self,
        examples: Sequence[api.Example],
        factor: float,
        on_output: OnOutput | None,
        *,
        training: bool,
    ) -> LossAccumulator:
        """Run the batch, and run it again in smaller micro-batches if the device has no room."""
        while True:
            try:
                return self._run_micro_batches(examples, factor, on_output, training=training)
            except RuntimeError as error:
                lengths = [len(example.input_ids) for example in examples]
                tokens = min(self.batcher.max_tokens, sum(lengths))
                if not (is_out_of_memory(error) and self._may_shrink) or tokens <= min(lengths):
                    raise
            # Out here, the error's traceback no longer holds the failed pass's tensors.
            self.model.zero_grad()
            self.batcher.max_tokens = tokens // 2
            log.warning("Out of device memory: micro-batches now have %d tokens.", tokens // 2)

    def _run_micro_batches(
        self,
        examples: Sequence[api.Example],
        factor: float,
        on_output: OnOutput | None,
        *,
        training: bool,
    ) -> LossAccumulator:
        if self.objective.pairs:
            _check_pairs(examples)
        examples, weight_per_label = self._prepare(examples) if self._prepare else examples, 1.0
        if self.objective.pairs or self.objective.target:
            count, _, labels = _size_of(examples)
            weight_per_label = count / max(labels, 1)
        batches = self.batcher.split(examples, training=training)
        references = self.reference(batches) if self.reference else {}
        losses = LossAccumulator(self._loss_spec, batches, references, factor, weight_per_label)
        self.model.set_training(training)
        if self._pipeline:
            self._pipeline.run(batches, losses=losses, on_output=on_output)
        else:
            self._accumulate(batches, losses, on_output)
        return losses

    def _accumulate(
        self, batches: Sequence[PackedBatch], losses: LossAccumulator, on_output: OnOutput | None
    ) -> None:
        (stage,), meshes = self.model.stages, self.model.meshes
        for batch in batches:
            with self.model.autocast():
                loss = stage(batch=batch, losses=losses, on_output=on_output)
            if torch.is_grad_enabled():
                if meshes.fsdp:
                    last = batch is batches[-1]
                    fsdp.before_backward(stage, meshes, last=last, hold=self._holds_gradients)
                loss.backward()

    def _check_finite(self, stats: StepStats, grad_norm: float) -> StepOutcome:
        if not math.isfinite(stats.loss + stats.balance):
            return "non-finite"
        if not math.isfinite(grad_norm):
            return "overflow" if self.loss_scale and self.loss_scale.back_off() else "non-finite"
        if self.loss_scale:
            self.loss_scale.succeeded()
        return "updated"


def _size_of(batch: Sequence[api.Example]) -> Sequence[int]:
    """The examples, tokens and labels of the global batch. For a slice of it this is collective."""
    size = len(batch), sum(len(one.input_ids) for one in batch), sum(map(count_labels, batch))
    return batch.sums(*size) if isinstance(batch, slices.BatchSlice) else size


def _check_pairs(examples: Sequence[api.Example]) -> None:
    for example in examples:
        if len(example.documents) != 2:
            raise api.UserError(
                f"The objective needs pairs of answers, and the example {example.origin} is none. "
                "The data source must follow DataContext.pairs."
            )


def _has_room_for_whole_gradients(model: LocalModel) -> bool:
    """Below ZeRO stage 2, or when they are no larger than a shard of the model, as with LoRA."""
    layout = model.meshes.layout
    sizes = [(math.prod(info.rule.shape), info.trainable) for info in param_infos(model.spec)]
    trained = sum(size for size, trainable in sizes if trainable)
    small = trained * layout.shards <= sum(size for size, _ in sizes)
    return not layout.cpu_offload and (layout.zero_stage < 2 or small)


def build_batcher(
    model: LocalModel,
    recipe: Recipe,
    accelerator: api.Accelerator,
    reference: Reference | None = None,
) -> MicroBatcher:
    """Examples are packed, and prefixes shared, only if the model and its reference allow it."""
    lacks = {**lacking(model.spec), **(reference.lacks if reference else {})}
    return MicroBatcher(
        model.meshes,
        model.dims,
        model.device,
        accelerator,
        max_tokens=int(recipe.train.micro_batch_tokens),
        packs="packing" not in lacks,
        pairs=recipe.objective.pairs,
        shares_prefixes=recipe.train.share_prefixes and "shared_prefixes" not in lacks,
        has_dropout=model.own_dropout or bool(model.spec.with_dropout),
        kernels=model.kernels,
    )
