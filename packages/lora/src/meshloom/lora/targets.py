"""Find the modules that the section's names and patterns mean."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from meshloom.core import api
from meshloom.lora.experts import FUSED
from meshloom.lora.layers import can_adapt, is_linear
from meshloom.lora.section import LoraSettings

ALL_LINEAR = "all-linear"

_Value = TypeVar("_Value")


def find_saved(settings: LoraSettings, spec: api.ModelSpec) -> list[str]:
    """The parameters of `modules_to_save`, each under all of its names."""
    model = spec.module
    names = [
        name for name, module in model.named_modules() if any(True for _ in module.parameters())
    ]
    chosen = {
        parameter
        for pattern in settings.modules_to_save or ()
        for name in _unfrozen(
            "modules_to_save",
            pattern,
            _require("modules_to_save", pattern, names, "module with parameters"),
            model,
        )
        for parameter in model.get_submodule(name).parameters()
        if parameter.requires_grad
    }
    return [name for name, p in model.named_parameters(remove_duplicate=False) if p in chosen]


def find_targets(settings: LoraSettings, spec: api.ModelSpec, saved: Sequence[str]) -> list[str]:
    """The names of the layers to adapt, in the model's order. Each pattern must yield one."""
    modules = dict(spec.module.named_modules())
    layers = [name for name, module in modules.items() if can_adapt(module)]
    excluded = _excluded(settings, spec)
    free = {n for n in layers if not f"{n}.".startswith(excluded) and f"{n}.weight" not in saved}
    chosen: set[str] = set()
    for pattern in settings.target_modules or spec.family.anatomy.lora_targets:
        if pattern == ALL_LINEAR:
            found = _all_linear(settings, spec)
        else:
            found = _require("target_modules", pattern, layers, "linear layer or embedding")
        found = _unfrozen("target_modules", pattern, found, spec.module)
        # The user did not write the family's defaults, and may well exclude one of them.
        if settings.target_modules and free.isdisjoint(found):
            raise api.UserError(
                f"lora.target_modules: every layer that {pattern!r} matches is in exclude_modules, "
                "or has a weight that modules_to_save trains whole. Remove it from one of them."
            )
        chosen.update(free.intersection(found))
    if not chosen:
        raise api.UserError("lora.exclude_modules and modules_to_save leave no layer to adapt.")
    targets = [name for name in layers if name in chosen]
    _check_support(settings, {name: type(modules[name]).__name__ for name in targets})
    return targets


def find_experts(settings: LoraSettings, spec: api.ModelSpec, saved: Sequence[str]) -> list[str]:
    """The parameters of `target_parameters`, in the model's order."""
    model, excluded = spec.module, _excluded(settings, spec)
    names = [
        name
        for name, parameter in model.named_parameters()
        if parameter.dim() == 3 and name.rpartition(".")[2] in FUSED and parameter.requires_grad
        if not name.startswith(excluded) and name not in saved
    ]
    kind = "weight of fused experts outside exclude_modules and modules_to_save"
    chosen = {
        name
        for pattern in settings.target_parameters or ()
        for name in _require("target_parameters", pattern, names, kind)
    }
    owners = {
        name: model.get_submodule(name.rpartition(".")[0]) for name in names if name in chosen
    }
    _check_support(settings, {name: type(owner).__name__ for name, owner in owners.items()})
    return list(owners)


def _unfrozen(key: str, pattern: str, names: Sequence[str], model: nn.Module) -> list[str]:
    """Drop the modules that were frozen before LoRA was applied, such as a vision tower."""
    kept = [n for n in names if any(p.requires_grad for p in model.get_submodule(n).parameters())]
    if names and not kept:
        raise api.UserError(
            f"lora.{key}: {pattern!r} matches only frozen modules, such as {names[0]}. Remove it "
            "or, to train a vision tower, set model.vision.freeze=false."
        )
    return kept


def _excluded(settings: LoraSettings, spec: api.ModelSpec) -> tuple[str, ...]:
    modules = dict(spec.module.named_modules())
    return tuple(
        f"{name}."
        for pattern in settings.exclude_modules or ()
        for name in _require("exclude_modules", pattern, modules, "module")
    )


def by_pattern(key: str, values: Mapping[str, _Value], targets: Sequence[str]) -> dict[str, _Value]:
    """Each matching target's value. The order of a mapping's keys does not survive storage."""
    return {
        name: values[pattern]
        for pattern in sorted(values, key=lambda pattern: (len(pattern), pattern))
        for name in _require(key, pattern, targets, "adapted layer")
    }


def _match(pattern: str, names: Iterable[str]) -> list[str]:
    expression = re.compile(r"(.*\.)?" + ".*".join(map(re.escape, pattern.split("{*}"))))
    return [name for name in names if name and expression.fullmatch(name)]


def _require(key: str, pattern: str, names: Iterable[str], kind: str) -> list[str]:
    if found := _match(pattern, names):
        return found
    last = dict.fromkeys(name.rpartition(".")[2] for name in names)
    endings = [ending for ending in last if ending and not ending.isdigit()]
    special = [ALL_LINEAR] if key == "target_modules" else []
    hint = api.did_you_mean(pattern, dict.fromkeys([*endings, *special, *names]), 2)
    known = f"Names end in: {', '.join(endings)}." if endings else "The model has none."
    raise api.UserError(f"lora.{key}: {pattern!r} matches no {kind}.{hint} {known}")


def _all_linear(settings: LoraSettings, spec: api.ModelSpec) -> list[str]:
    anatomy = spec.family.anatomy
    if anatomy.experts and not settings.target_parameters:
        logging.getLogger("meshloom").warning(
            "lora.target_modules=%s leaves out the experts and their routers, which stay frozen. "
            "lora.target_parameters adapts the experts.",
            ALL_LINEAR,
        )
    modules = spec.module.named_modules()
    return [name for name, module in modules if is_linear(module) and name != anatomy.head]


def _check_support(settings: LoraSettings, types: Mapping[str, str]) -> None:
    if not (allowed := settings.lora_target_modules_support):
        return
    kinds = {entry.rpartition(".")[2].lower() for entry in allowed}  # as in torch.nn.Linear
    named = {name for entry in allowed for name in _match(entry, types)}
    refused = [f"{n} ({t})" for n, t in types.items() if n not in named and t.lower() not in kinds]
    if refused:
        raise api.UserError(
            f"lora.lora_target_modules_support does not allow {api.listing(refused, 4)}. "
            "Add their type or name to it, or take them out of target_modules."
        )
