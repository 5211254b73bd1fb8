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
from meshloom.core.model.meta_model import draw
from meshloom.core.recipe.loading import NO_DATA, parse_recipe
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import model_loading as building
from meshloom.core.setup.auto import resolve
from meshloom.core.setup.run_setup import Design, design
from meshloom.core.setup.trained_model import Trained
from meshloom.core.workflows import launch as ranks

_EXACT = {"train.precision": "fp32", "train.accelerator": "cpu"}


def recipe_for(source: str) -> Recipe:
    """A recipe that only names a model."""
    return parse_recipe({"model": {"source": source}, "data": {"train": NO_DATA}})


@dataclass(frozen=True)
class Standalone:
    model: LocalModel

    @classmethod
    def of_source(cls, source: str, *, exact: bool = False) -> Self:
        """Load a `model.source`: with `exact`, in fp32 on the CPU."""
        plan = design(recipe_for(source).with_values(_EXACT if exact else {}), 1)
        run = plan.stored
        if isinstance(run, Trained) and run.design.blueprint.codecs and not exact:
            # Merged, a quantised model would take several times the memory that it trained in.
            recipe = run.design.recipe.with_values({"train.precision": "auto"})
            return cls._load(dataclasses.replace(run.design, recipe=recipe), run.parameters)
        return cls._load(plan, building.choose_weights(plan, None)[0])

    @classmethod
    def of_trained(cls, trained: Trained, rounded_to: torch.dtype | None) -> Self:
        """Load a checkpoint in fp32 on the CPU, as it was trained or as exporting rounds it."""
        plan, weights = trained.design, trained.parameters
        adapter, rounds = plan.blueprint.adapter, rounded_to not in (None, torch.float32)
        if rounds or not (adapter or plan.blueprint.added):  # float8, say, is for training alone
            plain = draw(plan.blueprint.family, trained.config, None, [])
            plan = dataclasses.replace(plan, blueprint=plain)
            weights = adapter.merge(weights) if adapter else weights
        if rounds:
            exact = {weight.name for weight in plan.weights if weight.rule.buffer}
            weights = {n: t if n in exact else _rounded(t, rounded_to) for n, t in weights.items()}
        return cls._load(dataclasses.replace(plan, recipe=plan.recipe.with_values(_EXACT)), weights)

    @classmethod
    def at_start(cls, trained: Trained) -> Self:
        """Load a run's model before any transform and any training."""
        recipe = trained.design.recipe
        plain: dict[str, Any] = {"transforms": [], "lora": None, "train.precision": "auto"}
        plan = design(recipe.with_values(plain), 1, trained.checkpoint.state.config)
        return cls._load(plan, building.choose_weights(plan, None)[0])

    @classmethod
    def _load(cls, plan: Design, weights: api.Weights) -> Self:
        hardware = ranks.find_hardware(plan.recipe, 1)
        recipe = plan.recipe.with_values({"train.recompute": "none"})
        plan = resolve(dataclasses.replace(plan, recipe=recipe), hardware, steps=1, longest=1)
        model = building.empty_model(plan.frozen(), 0, hardware.accelerator.build(0, 1))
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
        if prompt and extras and stage.sight:
            with torch.no_grad(), self.model.autocast():
                cached, features = None, stage.sight.look(stage.model, self._batch(prompt))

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
