"""The part of a model that one pipeline stage runs. Without a pipeline, that is all of it.

The model keeps its own forward. What other stages run is replaced with modules that do
nothing, and the hidden state is swapped in before the first block.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.distributed.pipeline_stages import StagePlan
from meshloom.core.distributed.tensor_parallel import on_hidden
from meshloom.core.kernels.cross_entropy import Head
from meshloom.core.loss.accumulator import LossAccumulator
from meshloom.core.loss.balance import Routing
from meshloom.core.model.parameters import on_stage, submodule
from meshloom.core.model.vision import VisionInputs


class _Skip(nn.Module):
    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


class _Blank(nn.Module):
    """Stands in for an embedding: the right shape and dtype, and no memory."""

    def __init__(self, hidden: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.hidden, self.dtype = hidden, dtype

    def forward(self, ids: Tensor) -> Tensor:
        return torch.zeros((), dtype=self.dtype, device=ids.device).expand(*ids.shape, self.hidden)


class _Exit(nn.Module):
    """Stands in for the final norm, and keeps the hidden state for the next stage."""

    def __init__(self, tp: int) -> None:
        super().__init__()
        self.tp = tp
        self.kept: list[Tensor] = []

    def forward(self, hidden: Tensor) -> Tensor:
        self.kept.append(hidden)
        return hidden.new_zeros(()).expand(1, hidden.shape[1] * self.tp, hidden.shape[2])


class Stage(nn.Module):
    """Takes over `model`, which must be a copy of the blueprint's."""

    def __init__(
        self,
        model: nn.Module,
        spec: api.ModelSpec,
        plan: StagePlan,
        tp: DeviceMesh | None,
        hidden_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.model, self.family, self.plan, self.tp = model, spec.family, plan, tp
        self.size = self.family.dimensions(spec.config)
        self.hidden_dtype = hidden_dtype
        self.routing = Routing()
        self.tower, self.vision_inputs = None, None
        if isinstance(self.family, api.VisionFamily):
            self.tower, self.vision_inputs = (
                self.family.tower,
                VisionInputs(self.family, spec.config, plan),
            )
        self._received: Tensor | None = None
        self._remove_other_stages()

    def _remove_other_stages(self) -> None:
        anatomy = self.family.anatomy
        blank = _Blank(self.size.hidden, self.hidden_dtype)
        stand_ins: dict[str, nn.Module] = {
            **dict.fromkeys((anatomy.embedding, *anatomy.positions), blank),
            **{f"{anatomy.blocks}.{i}": _Skip() for i in range(len(self._all_blocks))},
            anatomy.norm: _Exit(self.tp.size() if self.tp else 1),
            **{name: _Skip() for name in (anatomy.head, *anatomy.idle)},
            **{name: _Skip() for name in (self.tower.modules if self.tower else ())},
        }
        for name, stand_in in stand_ins.items():
            if not on_stage(name, anatomy, self.plan):
                self.model.set_submodule(name, stand_in)

    @property
    def _all_blocks(self) -> list[nn.Module]:
        return list(self.model.get_submodule(self.family.anatomy.blocks).children())

    @property
    def blocks(self) -> dict[int, nn.Module]:
        """This stage's blocks, by position in the model."""
        return {i: block for i, block in enumerate(self._all_blocks) if i in self.plan.blocks}

    @property
    def experts(self) -> list[nn.Module]:
        """The experts module of each of this stage's blocks that has one."""
        if not (declared := self.family.anatomy.experts):
            return []
        found = (submodule(block, declared.module) for block in self.blocks.values())
        return [module for module in found if module is not None]

    @property
    def tower_blocks(self) -> list[nn.Module]:
        if not (self.tower and self.plan.first):
            return []
        return list(self.model.get_submodule(self.tower.blocks).children())

    @property
    def tower_units(self) -> list[nn.Module]:
        """What FSDP gathers at once, inner modules first."""
        names = self.tower.modules if self.tower and self.plan.first else ()
        return [*self.tower_blocks, *map(self.model.get_submodule, names)]

    def message_rows(self, blocks_done: int) -> int:
        """Beside the hidden state travel the images' features that later blocks add."""
        return 1 + (len(self.vision_inputs.pending(blocks_done)) if self.vision_inputs else 0)

    def connect(self) -> None:
        """Hook into the model. Called last, so that FSDP sees the hidden state that is used."""
        if self.vision_inputs:
            self.vision_inputs.connect(self.blocks)
        if self.tp or self.vision_inputs or not self.plan.first:
            hook = on_hidden(self._enter)
            self._all_blocks[0].register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
        if declared := self.family.anatomy.experts:
            for index, block in self.blocks.items():
                if router := submodule(block, declared.router):
                    router.register_forward_hook(partial(self.routing.record, index))

    def _enter(self, embedded: Tensor) -> Tensor:
        if self._received is not None:
            return self._received
        if self.tp:
            embedded = embedded.chunk(self.tp.size(), dim=1)[self.tp.get_local_rank()]
        return self.vision_inputs.embed(embedded) if self.vision_inputs else embedded

    def hidden(self, batch: PackedBatch, features: Tensor | None) -> Tensor:
        """Run the language model, with the features that the tower made of the batch's images."""
        if self.vision_inputs is None or features is None:
            return self.family.forward(self.model, batch)
        with self.vision_inputs.showing(features, batch):
            return self.family.forward(self.model, batch)

    def forward(
        self, *received: Tensor, batch: PackedBatch, run: LossAccumulator
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Run a micro-batch: from the last stage its loss, from the others what they send on.

        `received` and what is sent on are the hidden state and the balancing loss so far.
        """
        features: Tensor | None
        if received:
            message = received[0][:, : batch.tokens_between_blocks]
            self._received, features = message[:1], message[1:]
        else:
            features = self.vision_inputs.look(self.model, batch) if self.vision_inputs else None
        with self.routing.recording() as routes:
            hidden = self.hidden(batch, features)
        self._received = None
        balance = run.balance(routes, batch)
        balance = balance + received[1] if received else balance
        if self.plan.last:
            head = Head(self.family.head(self.model), self.size, self.tp)
            return run.loss(hidden, head, balance, batch)
        stand_in = self.model.get_submodule(self.family.anatomy.norm)
        assert isinstance(stand_in, _Exit)
        hidden = stand_in.kept.pop().to(self.hidden_dtype)
        if self.vision_inputs and features is not None:
            hidden = self.vision_inputs.beside(hidden, features)
        return run.hand_over(hidden, balance)
