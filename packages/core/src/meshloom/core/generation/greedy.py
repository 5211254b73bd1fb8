"""The likeliest token at each label, on any layout."""

import dataclasses
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from meshloom.core import api
from meshloom.core.batching.micro_batch import MicroBatcher, count_labels
from meshloom.core.distributed import fsdp
from meshloom.core.kernels.cross_entropy import Head
from meshloom.core.loss.predictions import HeadPredictions
from meshloom.core.model.no_grad import NoGradForward


class Greedy:
    """Finds the likeliest token at each label, among the first `vocabulary` tokens."""

    def __init__(self, forward: NoGradForward, batcher: MicroBatcher, vocabulary: int) -> None:
        self._forward, self._batcher, self._vocabulary = forward, batcher, vocabulary

    def __call__(self, examples: Sequence[api.Example]) -> list[list[int]]:
        """Return each example's tokens. Collective: all ranks pass and get the same."""
        # Splitting reorders the examples, so each carries the places of its labels in the result.
        units, total = [], 0
        for unit in self._batcher.units(examples):
            places = range(total, total := total + count_labels(unit))
            units.append(dataclasses.replace(unit, extras={**unit.extras, "label_places": places}))
        batches = self._batcher.split(units, training=False)
        tokens = torch.zeros(total, dtype=torch.int64)
        for batch, found in self._forward(batches, self._likeliest).items():
            every = [place for unit in batch.examples for place in unit.extras["label_places"]]
            tokens[[every[index] for index in batch.label_indices]] = found.cpu()
        fsdp.release(self._forward.model.stages)
        if dist.is_initialized():
            dist.all_reduce(tokens, dist.ReduceOp.MAX)
        return [own.tolist() for own in tokens.split(list(map(count_labels, examples)))]

    def _likeliest(self, predictions: HeadPredictions) -> Tensor:
        head = predictions.head
        logits = predictions.label_count * head.dims.vocabulary
        parts = predictions.rows.tensor_split(math.ceil(logits / predictions.logits_per_slice) or 1)
        return torch.cat([self._argmax(head, rows) for rows in parts])

    def _argmax(self, head: Head, rows: Tensor) -> Tensor:
        logits, start = head.layer(rows).float(), head.held.start
        logits[:, max(self._vocabulary - start, 0) :] = -math.inf  # rows that pad the embedding
        own, column = logits.max(1)
        best = head.over_ranks(own.clone(), dist.ReduceOp.MAX)
        # Of equal logits the lowest token wins, as it does without tensor parallelism.
        tokens = torch.where(own < best, head.dims.vocabulary, column + start)
        return head.over_ranks(tokens, dist.ReduceOp.MIN)
