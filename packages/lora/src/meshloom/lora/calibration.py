"""The initialisations that are computed from what the layers take in: EVA and CorDA."""

import collections
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.lora.adapter import LoraAdapter, Target
from meshloom.lora.initializers import Factors, as_parameters, balanced, signs
from meshloom.lora.section import Lora
from meshloom.lora.update import lazy

_TOKENS = 16_384
_RHO = 2.0
_DAMPING = 0.01
_TINY = 1e-20


def room(settings: Lora, rank: int, inputs: int) -> int:
    """The rank that a layer's factors are given: the most that EVA may hand to it."""
    return min(round(rank * (settings.eva_rho or _RHO)), inputs)


def eva(adapter: LoraAdapter, context: api.InitContext) -> api.Weights:
    """A holds principal components of the inputs: over all layers, those that explain most.

    A layer's other rows are zero. So is B, and neither ever gets a gradient from the other.
    """
    targets = [target for target in adapter.targets if not target.is_embedding]
    functions = {target.name: partial(_components, target) for target in targets}
    found = context.observe(functions, adapter.settings.calibration_tokens or _TOKENS)
    offers = [(share, t.name) for t in targets for share in found[t.name][1].tolist()]
    offers.sort(key=lambda offer: -offer[0])  # stable, so a tie goes to the earlier layer
    budget = sum(target.asked_rank for target in targets)
    ranks = collections.Counter(name for _, name in offers[:budget])
    for name, (components, _) in found.items():
        components[ranks[name] :] = 0
    return {f"{name}.lora_A": lazy(components) for name, (components, _) in found.items()}


def corda(adapter: LoraAdapter, context: api.InitContext) -> api.Weights:
    """PiSSA, on the weight times the covariance of its inputs."""
    settings = adapter.settings
    targets = [target for target in adapter.targets if not target.is_embedding]
    functions = {t.name: partial(_oriented, settings, t, context.weights) for t in targets}
    found = context.observe(functions, settings.calibration_tokens or _TOKENS)
    values: dict[str, api.LazyTensor] = {}
    for target in targets:
        values |= as_parameters(target, partial(found.__getitem__, target.name), context.weights)
    return values


def _covariance(target: Target, rows: Tensor) -> Tensor:
    covariance = rows.T @ rows
    if not covariance.isfinite().all():
        raise api.UserError(
            f"lora.init_lora_weights: the inputs of {target.name} are not finite. "
            "Check the weights of model.source."
        )
    return covariance


def _components(target: Target, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The first principal components, and the share of the variance that each explains."""
    rows = torch.cat(list(inputs))
    variances, vectors = torch.linalg.eigh(_covariance(target, rows - rows.mean(0)))
    components = vectors[:, -target.rank :].flip(1).T
    shares = variances[-target.rank :].flip(0) / variances.sum().clamp_min(_TINY)
    return (components * signs(components)).cpu(), shares.cpu()


def _oriented(
    settings: Lora, target: Target, weights: api.Weights, inputs: Sequence[Tensor]
) -> Factors:
    rows = torch.cat([each / each.max().abs().clamp_min(_TINY) for each in inputs])
    covariance = _covariance(target, rows) / len(inputs)
    covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean())
    weight = target.matrix(weights).to(rows.device)
    u, s, _ = torch.linalg.svd(weight @ covariance, full_matrices=False)
    kept = slice(-target.rank, None) if settings.corda_method == "kpm" else slice(target.rank)
    u, s = u[:, kept], s[kept].clamp_min(_TINY)
    # From W C = U S Vh follows Vh / C = U' W / S, which needs no inverse.
    a, b = balanced(u, s, u.T @ weight / s.unsqueeze(1), target.scale)
    return a.cpu(), b.cpu()
