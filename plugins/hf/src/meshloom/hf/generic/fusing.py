"""Find the classes of norms and MLPs that compute what core's fused operations do."""

import collections
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from meshloom.core import api

_Names = TypeVar("_Names")
_GATED = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_SCALES = torch.tensor([1e-3, 1.0, 1e3]).view(1, 3, 1)
"""Small inputs show an epsilon, and large ones a clamp."""


def shortcuts(blocks: list[Any], whole: list[Any]) -> api.Shortcuts:
    """A class is declared only if each of its modules in the shrunken `blocks` passes, and has
    the same factors as in the `whole` ones."""
    pairs = [*zip(nn.ModuleList(blocks).modules(), nn.ModuleList(whole).modules(), strict=True)]
    return api.Shortcuts(
        norms=_admitted(pairs, partial(_norm, 0)),
        offset_norms=_admitted(pairs, partial(_norm, 1)),
        gated_mlps=_admitted(pairs, _gated_mlp),
    )


def _factors(module: nn.Module) -> dict[str, float]:
    return {name: value for name, value in vars(module).items() if isinstance(value, float)}


@torch.no_grad()
def _admitted(pairs: list[Any], check: Callable[[Any], _Names | None]) -> dict[type, _Names]:
    verdicts = collections.defaultdict[type, set[_Names | None]](set)
    for module, whole in pairs:
        verdicts[type(module)].add(check(module) if _factors(module) == _factors(whole) else None)
    return {kind: one for kind, (one, *others) in verdicts.items() if one and not others}


def _takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _agrees(module: nn.Module, width: int, formula: Callable[[Tensor], Tensor]) -> bool:
    inputs = torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0)) * _SCALES
    found, expected = module.train()(inputs), formula(inputs)  # in training, dropout shows
    module.eval()
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())


def _norm(offset: int, module: Any) -> str | None:
    eps = next((name for name in ("variance_epsilon", "eps") if name in vars(module)), None)
    if not (eps and [*module.state_dict()] == ["weight"] and _takes_one_tensor(module)):
        return None
    weight = module.weight

    def formula(inputs: Tensor) -> Tensor:
        return rms_norm(inputs, weight.shape, offset + weight, getattr(module, eps))

    return eps if weight.dim() == 1 and _agrees(module, len(weight), formula) else None


def _gated_mlp(module: Any) -> tuple[str, str, str] | None:
    layers = {name for name, layer in module.named_children() if type(layer) is nn.Linear}
    names = next((names for names in _GATED if layers == {*names}), None)
    if not (names and _takes_one_tensor(module)):
        return None
    gate, up, down = map(module.get_submodule, names)
    return (
        names if _agrees(module, gate.in_features, lambda x: down(silu(gate(x)) * up(x))) else None
    )
