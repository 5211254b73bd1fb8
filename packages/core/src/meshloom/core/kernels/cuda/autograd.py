"""The Triton attention's entry in the autograd database."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch

from meshloom.core import api
from meshloom.core.kernels.attention import Sequences
from meshloom.core.kernels.cuda import attention

_KEYS = ([4, 5, 0, 1, 2], [4, 5, 0, 3], list(range(4, 71)))
"""Each sequence's tokens. The first two branch off the last, and the second off the first."""
_SHARED = (2, 3, 0)


class AttentionOnGpu(api.AutogradFunction):
    """Grouped heads of an odd size over a tree of prefixes, with a window, a cap and sinks."""

    dtypes: ClassVar[tuple[str, ...]] = ("float32", "float16", "bfloat16")
    device_types: ClassVar[tuple[str, ...]] = ("cuda",)
    supports: ClassVar[frozenset[api.AutogradFeature]] = api.AutogradFunction.supports - {"empty"}

    def build(self) -> type[torch.autograd.Function]:
        return attention.TreeAttention

    def samples(self, draw: api.Draw) -> Iterator[tuple[Any, ...]]:
        for settings in ((None, None, None), (3, 0.8, draw.floats(2))):
            yield *(draw.floats(71, heads, 5) for heads in (2, 1, 1)), *settings

    def call(self, *arguments: Any) -> Any:
        query, key, value, *settings = arguments
        sequences = Sequences(
            [np.array(keys) for keys in _KEYS],
            _SHARED,
            lambda values: torch.tensor(values.tolist(), device=key.device),
        )
        return attention.attend(query.to(key.dtype), key, value, sequences, 0.7, *settings)

    def reference(self, *arguments: Any) -> Any:
        query, key, value, window, softcap, sinks = arguments
        visible = torch.zeros(len(query), len(key), dtype=torch.bool)
        for keys in _KEYS:
            for count, token in enumerate(keys, 1):
                visible[token, keys[:count][-(window or count) :]] = True
        scores = torch.einsum("qhd,kd->hqk", query, key[:, 0]) * 0.7
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        weights = scores.exp() * visible
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        return torch.einsum("hqk,kd->qhd", weights / total, value[:, 0])
