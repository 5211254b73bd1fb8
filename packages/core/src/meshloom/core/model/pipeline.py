"""Run a step's micro-batches through torch's pipeline schedules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining

from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.distributed import fsdp
from meshloom.core.model.local import LocalModel
from meshloom.core.model.stage import Stage
from meshloom.core.utils.torch_private import CAN_SPLIT_BACKWARD, IndexedStage

_SINGLE = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}
_MULTIPLE = {
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipev": pipelining.ScheduleDualPipeV,
}


class Pipeline:
    """Runs micro-batches through the stages of all ranks, for `parallel.pp` above 1.

    Every stage has the micro-batches, so only hidden states travel. A schedule fixes their
    size and the number of micro-batches, and is built again when either changes.
    """

    def __init__(self, model: LocalModel) -> None:
        self._model = model
        self._shape: tuple[int, int, bool] | None = None
        self._schedule: Any = None
        self._arguments: list[dict[str, Any]] = []

    def run(self, batches: Sequence[PackedBatch], **arguments: Any) -> None:
        """Forward each micro-batch and, where gradients are enabled, backward. Collective.

        `arguments` go to `Stage.forward`.
        """
        # Building a schedule drops gathered weights, and only some data-parallel ranks may build
        # one now. All must start alike, or they would gather different things.
        fsdp.release(self._model.stages)
        training = torch.is_grad_enabled()
        longest = max(batch.tokens_between_blocks for batch in batches)
        # Round up, by at most an eighth, so that most steps can reuse the schedule.
        grain = 1 << max(longest.bit_length() - 4, 0)
        capacity = -(-longest // grain) * grain
        if self._shape != (shape := (len(batches), capacity, training)):
            self._schedule = None  # its buffers go first
            self._schedule, self._shape = self._build(*shape), shape
        self._arguments = [{"batch": batch, "pad_to": capacity, **arguments} for batch in batches]
        step = self._schedule.step if training else self._schedule.eval
        # The schedule wants targets to split; the last stage returns the loss itself.
        step(target=torch.empty(len(batches)), return_outputs=False)

    def _build(self, count: int, capacity: int, training: bool) -> Any:
        name = self._model.meshes.layout.schedule
        stages = [self._wrap(stage, capacity, training) for stage in self._model.stages]
        options: dict[str, Any] = {"loss_fn": lambda loss, target: loss, "scale_grads": False}
        if name in _SINGLE:
            return _SINGLE[name](stages[0], count, **options)
        return _MULTIPLE[name](list(stages), count, **options)

    def _wrap(self, stage: Stage, capacity: int, training: bool) -> IndexedStage:
        def example(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device="meta", requires_grad=training)

        def message(blocks_done: int) -> tuple[Tensor, Tensor]:
            shape = stage.message_rows(blocks_done), capacity, stage.dims.hidden
            return example(*shape, dtype=stage.hidden_dtype), example(1)

        meshes, splits = self._model.meshes, stage.plan.splits_backward and CAN_SPLIT_BACKWARD
        assert meshes.pp
        return IndexedStage(
            stage,
            stage.plan.index,
            meshes.layout.stage_count,
            self._model.device,
            input_args=() if stage.plan.first else message(stage.plan.start),
            output_args=(example(),) if stage.plan.last else message(stage.plan.stop),
            group=meshes.pp.get_group(),
            # With a `dw_builder`, torch does all the work in the first half of a backward pass.
            dw_builder=None if splits else lambda: lambda: None,
            arguments=lambda index: self._arguments[index],
            context=self._model.autocast,
        )
