"""The initialisations that are computed from what the layers take in: EVA and CorDA."""

import collections
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.lora.adapter import LoraAdapter, LoraTarget
from meshloom.lora.initializers import FactorPair, as_parameters, balanced_factors, signs
from meshloom.lora.section import LoraSettings
from meshloom.lora.update import lazy

_TOKENS = 16_384
_RHO = 2.0
_DAMPING = 0.01
_TINY = 1e-20


def max_eva_rank(settings: LoraSettings, rank: int, inputs: int) -> int:
    """Return the most components that EVA may give a layer. Its factors are made that large."""
    return min(round(rank * (settings.eva_rho or _RHO)), inputs)


def eva(adapter: LoraAdapter, context: api.InitContext) -> api.Weights:
    """Set each A to principal components of its layer's inputs. Collective.

    The components that explain most, over all layers, are chosen. A layer's other rows of A are
    zero. So is B, and those rows never get a gradient.
    """
    targets = [target for target in adapter.targets if not target.is_embedding]
    functions = {target.name: partial(_components, target) for target in targets}
    found = context.observe(functions, adapter.settings.calibration_tokens or _TOKENS)
    candidates = [(share, t.name) for t in targets for share in found[t.name][1].tolist()]
    candidates.sort(key=lambda pair: -pair[0])  # stable, so a tie goes to the earlier layer
    budget = sum(target.recipe_rank for target in targets)
    ranks = collections.Counter(name for _, name in candidates[:budget])
    for name, (components, _) in found.items():
        components[ranks[name] :] = 0
    return {f"{name}.lora_A": lazy(components) for name, (components, _) in found.items()}


def corda(adapter: LoraAdapter, context: api.InitContext) -> api.Weights:
    """Return PiSSA's factors of each weight times the covariance of its inputs. Collective."""
    settings = adapter.settings
    targets = [target for target in adapter.targets if not target.is_embedding]
    functions = {t.name: partial(_corda_factors, settings, t, context.weights) for t in targets}
    found = context.observe(functions, settings.calibration_tokens or _TOKENS)
    values: dict[str, api.LazyTensor] = {}
    for target in targets:
        values |= as_parameters(target, partial(found.__getitem__, target.name), context.weights)
    return values


def _covariance(target: LoraTarget, rows: Tensor) -> Tensor:
    covariance = rows.T @ rows
    if not covariance.isfinite().all():
        raise api.UserError(
            f"lora.init_lora_weights: the inputs of {target.name} are not finite. "
            "Check the weights of model.source."
        )
    return covariance


def _to_solver(matrix: Tensor) -> Tensor:
    """Of the devices, only CUDA is known to have `eigh` and `svd`. MPS has neither."""
    return matrix if matrix.is_cuda else matrix.cpu()


def _components(target: LoraTarget, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The first principal components, and the share of the variance that each explains."""
    rows = torch.cat(list(inputs))
    covariance = _to_solver(_covariance(target, rows - rows.mean(0)))
    variances, vectors = torch.linalg.eigh(covariance)
    components = vectors[:, -target.rank :].flip(1).T
    shares = variances[-target.rank :].flip(0) / variances.sum().clamp_min(_TINY)
    return (components * signs(components)).cpu(), shares.cpu()


def _corda_factors(
    settings: LoraSettings, target: LoraTarget, weights: api.Weights, inputs: Sequence[Tensor]
) -> FactorPair:
    rows = torch.cat([each / each.max().abs().clamp_min(_TINY) for each in inputs])
    covariance = _to_solver(_covariance(target, rows) / len(inputs))
    covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean())
    weight = target.matrix(weights).to(covariance.device)
    u, s, _ = torch.linalg.svd(weight @ covariance, full_matrices=False)
    kept = slice(-target.rank, None) if settings.corda_method == "kpm" else slice(target.rank)
    u, s = u[:, kept], s[kept].clamp_min(_TINY)
    # From W C = U S Vh follows Vh / C = U' W / S, which needs no inverse.
    a, b = balanced_factors(u, s, u.T @ weight / s.unsqueeze(1), target.scale)
    return a.cpu(), b.cpu()
