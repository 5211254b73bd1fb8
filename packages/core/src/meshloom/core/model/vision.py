"""Put the features of a micro-batch's images into the language model.

A rank runs the tower on the images that touch its own tokens, so tensor and context ranks share
that work, and each has a partial gradient as for any other parameter that is not split.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.distributed.pipeline_stages import StagePlan
from meshloom.core.utils.torch_private import is_fake


@dataclass(frozen=True)
class _View:
    """The images among one rank's tokens."""

    images: list[api.Image]
    rows: slice
    """Which of their features are this rank's: the first and last may lie partly elsewhere."""
    slots: NDArray[np.int64]
    """The tokens that take them."""


class VisionInputs:
    """Runs the vision encoder and inserts its features at the image tokens, for one stage.

    The first stage runs the encoder. Each stage sends on the features that later blocks add.
    """

    def __init__(self, family: api.VisionFamily, config: api.Config, plan: StagePlan) -> None:
        self._family, self._config, self._plan = family, config, plan
        self._tokens, self._levels = family.image_tokens(config), family.levels(config)
        self._features: dict[int, Tensor] = {}
        self._slots: Tensor | None = None
        self._tp_start = 0

    def pending(self, blocks_done: int) -> range:
        """The levels that are still to be added after so many blocks."""
        return range(blocks_done + 1, self._levels)

    def connect(self, model: nn.Module, blocks: dict[int, nn.Module]) -> None:
        if self._family.tower.in_embedding:
            embedding = model.get_submodule(self._family.anatomy.embedding)
            embedding.register_forward_hook(self._embed_early)
        for index, block in blocks.items():
            if index + 1 < self._levels:
                block.register_forward_hook(partial(self._add_level, index + 1))

    def encode(self, model: nn.Module, batch: PackedBatch) -> Tensor:
        """Run the tower. Returns [levels, this rank's image tokens, hidden]."""
        if is_fake(batch.input_ids):  # a tower may read its input's values; a dry run has none
            hidden = self._family.dimensions(self._config).hidden
            return torch.empty(self._levels, 0, hidden, device=batch.input_ids.device)
        view = self._view(batch)
        features = self._family.see(model, self._config, view.images, batch.input_ids)
        expected = sum(self._tokens.count(image.size) for image in view.images)
        if features.shape[:2] != (self._levels, expected):
            raise api.RunError(
                f"The vision tower made {features.shape[1]} features for {expected} image tokens. "
                "Check model.vision.processor against the model's config."
            )
        return features[:, view.rows]

    @contextmanager
    def inserting(self, features: Tensor, batch: PackedBatch) -> Iterator[None]:
        """Within this, the model sees `features`: the last levels, from `encode` or received."""
        slots = self._view(batch).slots
        self._slots = torch.from_numpy(slots).to(batch.input_ids.device, non_blocking=True)
        self._tp_start = batch.meshes.coords.tp * batch.tokens_between_blocks
        self._features = dict(enumerate(features[:, : len(slots)], self._levels - len(features)))
        try:
            yield
        finally:
            self._features, self._slots = {}, None

    def embed(self, embedded: Tensor, start: int = 0) -> Tensor:
        """Insert level 0. This rank's own tokens begin at `start`."""
        if self._slots is None:
            return embedded
        features = self._features[0][None].to(embedded.dtype)
        return embedded.index_copy(1, self._slots + start, features)

    def _embed_early(self, embedding: nn.Module, args: Any, embedded: Tensor) -> Tensor:
        """The embedding's output still has the tokens of all tensor-parallel ranks."""
        return self.embed(embedded, self._tp_start)

    def _add_level(self, level: int, block: nn.Module, args: Any, hidden: Tensor) -> Tensor:
        if self._slots is None:
            return hidden
        return hidden.index_add(1, self._slots, self._features[level][None].to(hidden.dtype))

    def append_pending(self, hidden: Tensor, features: Tensor) -> Tensor:
        """The message to the next stage: the hidden state, then the levels that are left."""
        if not (left := len(self.pending(self._plan.stop))):
            return hidden
        rows = features[len(features) - left :, : hidden.shape[1]].to(hidden.dtype)
        return torch.cat([hidden, pad(rows, (0, 0, 0, hidden.shape[1] - rows.shape[1]))])

    def _view(self, batch: PackedBatch) -> _View:
        start = batch.held.start + batch.meshes.coords.tp * batch.tokens_between_blocks
        stop = start + batch.tokens_between_blocks
        seen = [(p, at) for p, at in self._places(batch.examples) if at[0] < stop > start <= at[-1]]
        places = np.concatenate([np.zeros(0, np.int64), *(at for _, at in seen)])
        rows = slice(*np.searchsorted(places, [start, stop]).tolist())
        return _View([image for image, _ in seen], rows, places[rows] - start)

    def _places(
        self, examples: Sequence[api.Example]
    ) -> Iterator[tuple[api.Image, NDArray[np.int64]]]:
        offset = 0
        for example in examples:
            for image, places in api.images_of(example, self._tokens):
                yield image, offset + places
            offset += len(example.input_ids)
