"""Find the tokens whose rows of the head were never trained.

Pretraining moves the rows of all tokens that it never sees in the same way, so they end up nearly
equal. A frozen head then gives them the same logit, and no adapter can make it choose one.
"""

import torch
from torch import Tensor

from meshloom.core import api

_SKETCH = 48
_NEIGHBOURS = 64
_ALIKE, _AT_THE_MEAN = 0.1, 0.005
"""Distances, as shares of the median distance of a row from the mean row."""


def untrained_rows(head: api.LazyTensor) -> set[int]:
    """The rows of [vocabulary, hidden] that nearly equal another, or the mean of all.

    `resize_token_embeddings` starts a new row at that mean, where its logit is never the largest.
    """
    rows = _sketch(head)
    rows -= rows.mean(0)
    lengths = rows.norm(dim=1)
    typical = lengths.median()
    found = lengths <= _AT_THE_MEAN * typical
    order = rows[:, 0].argsort()  # rows that are alike are close in any one direction
    rows = rows[order]
    for gap in range(1, min(_NEIGHBOURS + 1, len(rows))):
        is_alike = (rows[gap:] - rows[:-gap]).norm(dim=1) <= _ALIKE * typical
        found[order[gap:][is_alike]] = found[order[:-gap][is_alike]] = True
    return set(found.nonzero().flatten().tolist())


def _sketch(head: api.LazyTensor) -> Tensor:
    """Project the rows onto a few random directions, which keeps their distances."""
    directions = torch.randn(head.shape[1], _SKETCH, generator=torch.Generator().manual_seed(0))
    return torch.cat([head.read(box).float() @ directions for box in head.row_boxes()])
