"""Core's entries in the autograd database."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from meshloom.core import api
from meshloom.core.builtin.autograd_kernels import WithKernels
from meshloom.core.distributed.placement import even_part
from meshloom.core.kernels.cross_entropy import Head, LinearCrossEntropy
from meshloom.core.utils.tensors import compute_dtype

_HIDDEN, _VOCABULARY = 4, 7


class FusedLoss(WithKernels):
    """The head and the cross-entropy in one pass."""

    dtypes: ClassVar[tuple[str, ...]] = ("float64", "float32", "bfloat16", "float16")

    def build(self) -> type[torch.autograd.Function]:
        return LinearCrossEntropy

    def samples(self, draw: api.Draw) -> Iterator[tuple[Any, ...]]:
        dims = api.Dimensions(_HIDDEN, 1, 1, _VOCABULARY)
        head = Head(nn.Identity(), dims, draw.mesh, self.kernels(draw))
        held = len(even_part(_VOCABULARY, self.ranks, draw.rank))
        for slices, trains_head, each in ((3, True, False), (1, False, False), (2, False, True)):
            hidden = draw.floats(draw.rows, _HIDDEN, shared=True)
            weight = draw.floats(held, _HIDDEN, grad=trains_head)
            targets = draw.integers(_VOCABULARY, draw.rows, shared=True)
            yield hidden, weight, targets, head, slices, each

    def call(self, *arguments: Any) -> Any:
        return self.build().apply(*arguments, compute_dtype(arguments[0]))

    def reference(self, *arguments: Any) -> Any:
        return _loss(arguments)


class SplitFusedLoss(FusedLoss):
    """The same, with the vocabulary split over tensor ranks."""

    ranks: ClassVar[int] = 2
    replicated: ClassVar[bool] = True

    def reference(self, *arguments: Any) -> Any:
        return [_loss(*arguments)] * self.ranks


def _loss(*by_rank: tuple[Any, ...]) -> Tensor:
    logits = torch.cat([hidden @ weight.T for hidden, weight, *_ in by_rank], dim=1)
    reduction = "none" if by_rank[0][-1] else "sum"
    return torch.nn.functional.cross_entropy(logits, by_rank[0][2], reduction=reduction)
