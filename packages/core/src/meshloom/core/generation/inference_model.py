"""A whole model in one process, for generating and for checking exports."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.model.local import LocalModel
from meshloom.core.model.meta_model import build_meta_model
from meshloom.core.recipe.loading import NO_DATA, parse_recipe
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import model_loading
from meshloom.core.setup.auto import resolve
from meshloom.core.setup.run_setup import RunSetup, set_up_run
from meshloom.core.setup.trained_model import TrainedModel
from meshloom.core.workflows import launch

_EXACT = {"train.precision": "fp32", "train.accelerator": "cpu"}


def recipe_for(source: str) -> Recipe:
    """A recipe that only names a model."""
    return parse_recipe({"model": {"source": source}, "data": {"train": NO_DATA}})


@dataclass(frozen=True)
class InferenceModel:
    model: LocalModel

    @classmethod
    def of_source(cls, source: str, *, exact: bool = False) -> Self:
        """Load a `model.source`: with `exact`, in fp32 on the CPU."""
        setup = set_up_run(recipe_for(source).with_values(_EXACT if exact else {}), 1)
        run = setup.stored
        if isinstance(run, TrainedModel) and run.setup.spec.codecs and not exact:
            # Merged, a quantised model would take several times the memory that it trained in.
            recipe = run.setup.recipe.with_values({"train.precision": "auto"})
            return cls._load(dataclasses.replace(run.setup, recipe=recipe), run.parameters)
        return cls._load(setup, model_loading.choose_weights(setup, None)[0])

    @classmethod
    def of_trained(cls, trained: TrainedModel, rounded_to: torch.dtype | None) -> Self:
        """Load a checkpoint in fp32 on the CPU, as it was trained or as exporting rounds it."""
        setup, weights = trained.setup, trained.parameters
        adapter, rounds = setup.spec.adapter, rounded_to not in (None, torch.float32)
        if rounds or not (adapter or setup.spec.added):  # float8, say, is for training alone
            plain = build_meta_model(setup.spec.family, trained.config, None, [])
            setup = dataclasses.replace(setup, spec=plain)
            weights = adapter.merge(weights) if adapter else weights
        if rounds:
            exact = {weight.name for weight in setup.weights if weight.rule.buffer}
            weights = {n: t if n in exact else _rounded(t, rounded_to) for n, t in weights.items()}
        return cls._load(
            dataclasses.replace(setup, recipe=setup.recipe.with_values(_EXACT)), weights
        )

    @classmethod
    def at_start(cls, trained: TrainedModel) -> Self:
        """Load a run's model before any transform and any training."""
        recipe = trained.setup.recipe
        plain: dict[str, Any] = {"transforms": [], "lora": None, "train.precision": "auto"}
        setup = set_up_run(recipe.with_values(plain), 1, trained.checkpoint.state.config)
        return cls._load(setup, model_loading.choose_weights(setup, None)[0])

    @classmethod
    def _load(cls, setup: RunSetup, weights: api.Weights) -> Self:
        hardware = launch.find_hardware(setup.recipe, 1)
        recipe = setup.recipe.with_values({"train.recompute": "none"})
        setup = resolve(dataclasses.replace(setup, recipe=recipe), hardware, steps=1, longest=1)
        model = model_loading.empty_model(setup.frozen(), 0, hardware.accelerator.build(0, 1))
        model.load(weights)
        model.set_training(False)
        return cls(model)

    @property
    def size(self) -> api.Dimensions:
        return self.model.stages[0].size

    def logits(self, ids: Tensor) -> Tensor:
        """[1, tokens] to [1, tokens, vocabulary]."""
        with torch.no_grad(), self.model.autocast():
            return self._head(self._hidden(ids))

    def next_logits(self, prompt: api.Example | None = None) -> Callable[[Tensor], Tensor]:
        """Return a function from the tokens that follow those it has seen, to the next logits.

        Images come from `prompt`. The tower sees them once, and then nothing else is cached.
        """
        stage, extras = self.model.stages[0], prompt.extras if prompt else {}
        cached, seen, features = stage.family.decoder(stage.model), [], None
        if prompt and extras and stage.vision_inputs:
            with torch.no_grad(), self.model.autocast():
                cached, features = None, stage.vision_inputs.look(stage.model, self._batch(prompt))

        def advance(ids: Tensor) -> Tensor:
            seen.append(ids)
            with torch.no_grad(), self.model.autocast():
                if cached:
                    hidden = cached(ids.to(self.model.device))
                else:
                    hidden = self._hidden(torch.cat(seen, dim=1), extras, features)
                return self._head(hidden[:, -1:])[0, 0]

        return advance

    def _batch(self, example: api.Example) -> PackedBatch:
        return PackedBatch([example], self.model.meshes, self.model.device)

    def _hidden(
        self, ids: Tensor, extras: Mapping[str, Any] | None = None, features: Tensor | None = None
    ) -> Tensor:
        labels = np.full(ids.shape[1], api.IGNORE)
        example = api.Example(ids[0].numpy(), labels, extras={**(extras or {}), "open_ended": True})
        return self.model.stages[0].hidden(self._batch(example), features)

    def _head(self, hidden: Tensor) -> Tensor:
        stage = self.model.stages[0]
        return stage.family.head(stage.model)(hidden).float().cpu()


def _rounded(tensor: api.LazyTensor, dtype: torch.dtype | None) -> api.LazyTensor:
    return api.Computed(tensor.shape, lambda box: tensor.read(box).to(dtype))
