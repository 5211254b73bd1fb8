"""Measure the inputs of a model's layers for a transform, before the model is sharded.

The whole model runs once in fp32, holding one block's weights at a time. So the result does not
depend on the layout, and a model that only fits sharded can be measured.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.distributed.parallel_dims import ParallelDims
from meshloom.core.distributed.pipeline_stages import StagePlan
from meshloom.core.distributed.tensor_parallel import on_hidden
from meshloom.core.model.parameters import assign, blocks_of, param_infos
from meshloom.core.model.vision import VisionInputs
from meshloom.core.utils.console import log

_Result = TypeVar("_Result")

_EXAMPLES_PER_READ = 16


@dataclass(frozen=True)
class Calibration:
    """Implements `api.ActivationObserver`."""

    spec: api.ModelSpec
    weights: api.Weights
    data: api.Examples
    device: torch.device
    heartbeat: Callable[[], None]

    def __call__(
        self, functions: Mapping[str, Callable[[Sequence[Tensor]], _Result]], tokens: int
    ) -> dict[str, _Result]:
        family, results = self.spec.family, dict[str, _Result]()
        alone = Meshes(ParallelDims(), 0, self.device.type)
        batch = PackedBatch(self._first_examples(tokens), alone, self.device)
        log.info("Calibrating on %d tokens of the training data.", sum(batch.lengths))

        def show(name: str, module: nn.Module | None, inputs: tuple[Tensor, ...]) -> None:
            rows = inputs[0].flatten(0, -2)
            of_images = isinstance(family, api.VisionFamily) and family.tower.holds(name)
            results[name] = functions[name]([rows] if of_images else rows.split(batch.lengths))
            self.heartbeat()

        model = self._model()
        for name in functions:
            model.get_submodule(name).register_forward_pre_hook(partial(show, name))
        with torch.no_grad(), self._with_images(model, batch):
            hidden = family.forward(model, batch)
            if family.anatomy.head in functions.keys() - results:
                show(family.anatomy.head, None, (hidden,))
        shared = [results]
        if dist.is_initialized():  # replicas must start from the same bits
            dist.broadcast_object_list(shared, src=0, device=torch.device("cpu"))
        return shared[0]

    def _with_images(self, model: nn.Module, batch: PackedBatch) -> AbstractContextManager[None]:
        if not isinstance(family := self.spec.family, api.VisionFamily):
            return nullcontext()
        blocks = dict(enumerate(model.get_submodule(family.anatomy.blocks).children()))
        vision_inputs = VisionInputs(family, self.spec.config, StagePlan(0, True, True, {}))
        vision_inputs.connect(model, blocks)
        blocks[0].register_forward_pre_hook(on_hidden(vision_inputs.embed), with_kwargs=True)
        return vision_inputs.inserting(vision_inputs.encode(model, batch), batch)

    def _first_examples(self, tokens: int) -> list[api.Example]:
        examples = []
        for start in range(0, len(self.data), _EXAMPLES_PER_READ):
            stop = min(start + _EXAMPLES_PER_READ, len(self.data))
            for example in self.data.read(0, start, stop):
                examples.append(example)
                if (tokens := tokens - len(example.input_ids)) <= 0:
                    return examples
        return examples

    def _model(self) -> nn.Module:
        """A copy whose parts load their weights when they are called, and drop them after."""
        model, family = copy.deepcopy(self.spec.module).eval(), self.spec.family
        for name, values in family.buffers(model).items():
            assign(model, [name], values.to(self.device))
        blocks = [f"{family.anatomy.blocks}.{i}." for i in range(len(blocks_of(self.spec)))]
        parts: dict[str, dict[str, api.LazyTensor]] = {}
        for weight in param_infos(self.spec):
            for name in weight.names:
                owner = next(filter(name.startswith, blocks), name).rpartition(".")[0]
                within = name.removeprefix(f"{owner}.")
                parts.setdefault(owner, {})[within] = self.weights[weight.name]
        for owner, values_of in parts.items():
            part = model.get_submodule(owner)
            part.register_forward_pre_hook(partial(self._load, values_of))
            part.register_forward_hook(_drop)
        return model

    def _load(self, weights: api.Weights, part: nn.Module, inputs: Any) -> None:
        for name, tensor in weights.items():
            values = tensor.whole().to(self.device, torch.float32)
            assign(part, [name], nn.Parameter(values, requires_grad=False))
        self.heartbeat()


def _drop(part: nn.Module, inputs: Any, output: Any) -> None:
    for name, parameter in list(part.named_parameters()):
        assign(part, [name], nn.Parameter(parameter.to("meta"), requires_grad=False))
