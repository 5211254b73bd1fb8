"""A whole model in one process, for generating and for checking exports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.model.local import LocalModel


@dataclass(frozen=True)
class InferenceModel:
    """A model on one device, in evaluation mode. `setup.inference` loads one."""

    model: LocalModel

    @property
    def dims(self) -> api.Dimensions:
        return self.model.dims

    def logits(self, ids: Tensor) -> Tensor:
        """Return the logits [1, tokens, vocabulary] of token ids [1, tokens]."""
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
                features = stage.vision_inputs.encode(stage.model, self._batch(prompt))
            cached = None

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
