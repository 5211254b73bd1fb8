"""The initialisations that are computed from a layer's weight, a layer at a time."""

import functools
import math
from collections.abc import Callable

import torch
import xxhash
from torch import Tensor

from meshloom.core import api
from meshloom.lora.adapter import LoraAdapter, LoraTarget
from meshloom.lora.section import LoraSettings

FactorPair = tuple[Tensor, Tensor]

WITH_OFFSET = ("olora", "pissa", "corda")
"""The methods whose first update is not zero, and is subtracted."""

_OVERSAMPLING = 8


def random_inits(settings: LoraSettings, target: LoraTarget, inputs: int) -> tuple[api.Init, ...]:
    """Return the distributions of A and B. Uniform within 1 / sqrt(inputs) is torch's default."""
    zero, init = api.Init("constant", 0.0), settings.init_lora_weights
    if target.is_embedding:
        normal = api.Init("normal", 1.0)
        return normal if init is False else zero, normal
    uniform = api.Init("uniform", 1 / math.sqrt(inputs))
    a = api.Init("normal", 1 / target.rank) if init == "gaussian" else uniform
    return a, api.Init("uniform", 1 / math.sqrt(target.rank)) if init is False else zero


def check_rank(settings: LoraSettings, target: LoraTarget, shape: tuple[int, ...]) -> None:
    method, rank = settings.method, target.rank
    if method == "orthogonal" and rank % 2:
        raise api.UserError(
            f"lora.init_lora_weights=orthogonal needs an even rank, and {target.name} has {rank}."
        )
    if method in (*WITH_OFFSET, "loftq") and rank > min(shape):
        raise api.UserError(
            f"lora.init_lora_weights={method} needs a rank of at most {min(shape)} for "
            f"{target.name}, which has {rank}. Lower lora.rank, or use lora.rank_pattern."
        )


def from_weights(adapter: LoraAdapter, context: api.InitContext) -> api.Weights:
    """Return PiSSA's, OLoRA's or orthogonal factors, lazily: a rank computes only its layers."""
    values: dict[str, api.LazyTensor] = {}
    for target in adapter.targets:
        if not target.is_embedding:
            compute = functools.partial(_factors, adapter.settings, target, context)
            values |= as_parameters(target, functools.cache(compute), context.weights)
    return values


def as_parameters(
    target: LoraTarget, factors: Callable[[], FactorPair], weights: api.Weights
) -> dict[str, api.LazyTensor]:
    """Return A and B by parameter name, with their frozen copies if the layer has an offset."""

    def read(index: int, box: api.Box) -> Tensor:
        return factors()[index][box]

    return {
        name: api.Computed(weights[name].shape, functools.partial(read, index))
        for ending, index in {"A": 0, "B": 1, "A0": 0, "B0": 1}.items()
        if (name := f"{target.name}.lora_{ending}") in weights
    }


def magnitudes(adapter: LoraAdapter, context: api.InitContext) -> api.Weights:
    """Return DoRA's initial magnitudes: the rows' own lengths, so that nothing changes."""
    rounded = {name: codec.rounded(context.weights[name]) for name, codec in adapter.codecs.items()}
    weights = {**context.weights, **rounded}

    def read(target: LoraTarget, box: api.Box) -> Tensor:
        update = target.update(weights)
        rows = target.matrix(weights)[box].addmm(update.b[box], update.a, alpha=update.scale)
        return rows.square_().sum(1).sqrt()

    names = {f"{target.name}.lora_magnitude": target for target in adapter.targets}
    return {n: api.Computed(weights[n].shape, functools.partial(read, t)) for n, t in names.items()}


def _factors(settings: LoraSettings, target: LoraTarget, context: api.InitContext) -> FactorPair:
    seed = xxhash.xxh3_64_intdigest(f"{context.seed}/{target.name}".encode()) >> 1
    generator, rank = torch.Generator().manual_seed(seed), target.rank
    if settings.method == "orthogonal":
        shape = context.weights[target.weight].shape[:: -1 if target.transposed else 1]
        return _orthogonal(shape, rank, generator)
    weight = target.matrix(context.weights)
    if settings.method == "olora":
        q = torch.linalg.qr(weight[:, :rank]).Q  # later columns do not change the first of Q
        return q.T @ weight, q
    if iterations := str(settings.init_lora_weights).partition("_niter_")[2]:
        u, s, vh = _randomised_svd(weight, rank, int(iterations), generator)
    else:
        u, s, vh = torch.linalg.svd(weight, full_matrices=False)
    return balanced_factors(u[:, :rank], s[:rank], vh[:rank], target.scale)


def signs(vectors: Tensor) -> Tensor:
    """Make each row's largest entry positive: libraries differ in a singular vector's sign."""
    return vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()


def balanced_factors(u: Tensor, s: Tensor, vh: Tensor, scale: float) -> FactorPair:
    """Return A [rank, inputs] and B [outputs, rank] with `scale * B A = U S Vh`."""
    root = (s / scale).sqrt().unsqueeze(1) * signs(vh)
    return root * vh, u * root.T


def _orthogonal(shape: tuple[int, ...], rank: int, generator: torch.Generator) -> FactorPair:
    """A and B use two halves of a random basis, so their product is zero."""
    basis = torch.linalg.qr(torch.randn(rank, rank, generator=generator)).Q
    b, a = (
        torch.randn(size, rank // 2, generator=generator) @ half / 10
        for size, half in zip(shape, basis.chunk(2), strict=True)
    )
    return a.T, b


def _randomised_svd(
    weight: Tensor, rank: int, iterations: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Subspace iteration. `torch.svd_lowrank` does the same, but takes no generator."""
    width = min(rank + _OVERSAMPLING, *weight.shape)
    basis = torch.linalg.qr(weight @ torch.randn(weight.shape[1], width, generator=generator)).Q
    for _ in range(iterations):
        basis = torch.linalg.qr(weight @ torch.linalg.qr(weight.T @ basis).Q).Q
    u, s, vh = torch.linalg.svd(basis.T @ weight, full_matrices=False)
    return basis @ u, s, vh
