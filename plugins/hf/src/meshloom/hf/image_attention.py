"""Sliding-window attention in which the tokens of an image also see its later ones."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from meshloom.core import api


class BidirectionalImages:
    """An `api.MicroBatch` over another, which must hold all tokens and share no prefix.

    Attention without a window stays causal.
    """

    def __init__(self, batch: api.MicroBatch, tokens: api.ImageTokens) -> None:
        self._batch = batch
        self._spans: list[tuple[int, int, int]] = []
        """For each image: the start of its document, and its own start and stop."""
        documents, offset = np.cumsum([0, *batch.lengths]), 0
        for example in batch.examples:
            for _, places in api.images_of(example, tokens):
                start = offset + int(places[0])
                first = int(documents[documents <= start][-1])
                self._spans.append((first, start, start + len(places)))
            offset += len(example.input_ids)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    # The spans differ in each micro-batch, so a compiled block would compile again and again.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        dropout: float,
        window: int | None = None,
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend causally, and then compute the rows of each image again."""
        if softcap or sinks is not None:
            raise api.UserError("Attention within an image takes neither a soft cap nor sinks.")
        causal = self._batch.attend(query, key, value, scale, dropout, window)
        if not window:
            return causal
        pieces, done = [], 0
        for document, start, stop in self._spans:
            first = max(document, start - window + 1)
            visible = query.new_ones(stop - start, stop - first, dtype=torch.bool)
            own = scaled_dot_product_attention(
                query[:, :, start:stop],
                key[:, :, first:stop].to(query.dtype),
                value[:, :, first:stop].to(query.dtype),
                visible.triu(start - first - window + 1),
                dropout,
                scale=scale,
                enable_gqa=True,
            )
            pieces += [causal[:, done:start], own.transpose(1, 2).to(causal.dtype)]
            done = stop
        return torch.cat([*pieces, causal[:, done:]], dim=1)
