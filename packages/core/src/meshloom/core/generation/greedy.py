"""The likeliest token at each label, on any layout."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from meshloom.core import api
from meshloom.core.batching.micro_batch import count_labels, targets_of
from meshloom.core.distributed import fsdp
from meshloom.core.kernels.cross_entropy import Head
from meshloom.core.loss.predictions import Predictions
from meshloom.core.training.forward import Forward
from meshloom.core.training.reference import Onlooker


class Greedy:
    """All ranks call it with the same examples, and get the same answer."""

    def __init__(self, forward: Forward, vocabulary: int) -> None:
        self._forward, self._vocabulary = forward, vocabulary
        self._onlooker = Onlooker(forward.model, forward.logits_per_slice)

    def __call__(self, examples: Sequence[api.Example]) -> list[list[int]]:
        counts = [count_labels(example) for example in examples]
        starts = np.cumsum([0, *counts[:-1]])
        numbered = [_numbered(*pair) for pair in zip(examples, starts, strict=True)]
        batches = self._forward.micro_batches(numbered, training=False)
        tokens = torch.zeros(sum(counts), dtype=torch.int64)
        for batch, found in self._onlooker.look(batches, self._likeliest).items():
            assert isinstance(found, Tensor)
            tokens[batch.targets.cpu()] = found.cpu()
        fsdp.release(self._forward.model.stages)
        if dist.is_initialized():
            dist.all_reduce(tokens, dist.ReduceOp.MAX)
        return [own.tolist() for own in tokens.split(counts)]

    def _likeliest(self, seen: Predictions) -> Tensor:
        slices = math.ceil(seen.label_count * seen.head.size.vocabulary / seen.logits_per_slice)
        parts = seen.rows.tensor_split(max(slices, 1))
        return torch.cat([self._argmax(seen.head, rows) for rows in parts])

    def _argmax(self, head: Head, rows: Tensor) -> Tensor:
        logits, start = head.layer(rows).float(), head.held.start
        logits[:, max(self._vocabulary - start, 0) :] = -math.inf  # rows that pad the embedding
        own, column = logits.max(1)
        best = head.over_ranks(own.clone(), dist.ReduceOp.MAX)
        # Of equal logits the lowest token wins, as it does without tensor parallelism.
        tokens = torch.where(own < best, head.size.vocabulary, column + start)
        return head.over_ranks(tokens, dist.ReduceOp.MIN)


def _numbered(example: api.Example, start: int) -> api.Example:
    """Put each label's place in the answer in its stead: it follows wherever the token is dealt."""
    is_label = np.roll(targets_of(example) != api.IGNORE, 1)
    places = np.where(is_label, start + np.cumsum(is_label) - 1, api.IGNORE)
    return dataclasses.replace(example, labels=places)
