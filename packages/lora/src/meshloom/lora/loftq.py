"""LoftQ: the adapter starts as the part of the quantisation error that its rank can hold."""

import functools

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.lora.adapter import LoraAdapter, LoraTarget
from meshloom.lora.initializers import FactorPair, as_parameters, balanced_factors

_TINY = 1e-30


def loftq(adapter: LoraAdapter, context: api.InitContext) -> api.Weights:
    """Return the quantised weights and their factors, solved one layer at a time."""

    @functools.lru_cache(maxsize=1)
    def solve(target: LoraTarget) -> tuple[Tensor, FactorPair]:
        return _alternate(adapter, target, context.weights)

    def start(target: LoraTarget) -> api.Weights:
        codec = adapter.codecs[target.weight]
        data = api.Computed(codec.encoded_shape, lambda box: solve(target)[0][box])
        factors = as_parameters(target, lambda: solve(target)[1], context.weights)
        return {target.weight: codec.decoded(data), **factors}

    starts = (start(target) for target in adapter.targets if target.weight in adapter.codecs)
    return {name: tensor for values in starts for name, tensor in values.items()}


def _alternate(
    adapter: LoraAdapter, target: LoraTarget, weights: api.Weights
) -> tuple[Tensor, FactorPair]:
    """Quantise and decompose in turn, and return the bytes and the factors.

    This runs in fp64: ranks with other thread counts must round each weight to the same code.
    """
    codec, weight = adapter.codecs[target.weight], weights[target.weight].whole().double()
    if not weight.isfinite().all():
        raise api.UserError(f"{target.weight} is not finite. Check the weights of model.source.")
    rest = weight
    for _ in range(adapter.settings.loftq_iter or 1):
        data = codec.encoded(api.Computed(codec.shape, rest.__getitem__)).whole()
        u, s, vh = _truncated_svd(weight - codec.decode(data), target.rank)
        rest = weight - (u * s) @ vh
    u, vh = (vh.T, u.T) if target.transposed else (u, vh)
    a, b = balanced_factors(u, s, vh, target.scale)
    return data, (a.float(), b.float())


def _truncated_svd(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """A truncated SVD, from the smaller Gram matrix, which is several times quicker."""
    if len(matrix) > matrix.shape[1]:
        v, s, uh = _truncated_svd(matrix.T, rank)
        return uh.T, s, v.T
    u = torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -rank:].flip(1)
    scaled = u.T @ matrix
    s = scaled.norm(dim=1)
    return u, s, scaled / s.clamp_min(_TINY).unsqueeze(1)
