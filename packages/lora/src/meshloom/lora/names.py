"""Translate a stored adapter's keys into the names of the model that it is loaded into.

An adapter is keyed by the class that it was trained on: that of an older transformers, a wrapper
with towers, a compiled model, or one whose experts were still separate layers.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch

from meshloom.core import api
from meshloom.lora import experts
from meshloom.lora.reading import StoredAdapter
from meshloom.lora.update import LoraUpdate

_WRAPPERS = {"model", "language_model", "vision_model", "transformer", "module", "_orig_mod"}
_WRAPPERS |= {"_checkpoint_wrapped_module", "_fsdp_wrapped_module"}

_Value = TypeVar("_Value")


def translated(
    adapter: StoredAdapter, spec: api.ModelSpec | None, others: Iterable[str] = ()
) -> StoredAdapter:
    """Return the adapter under the names of `spec`'s parameters, or of the tensors in `others`.

    A key that fits neither stays as it is.
    """
    keys = spec.family.keys if spec else api.KeyMap()
    own = list(spec.module.state_dict()) if spec else []
    find = _finder(dict.fromkeys([*own, *others]), keys)

    def layer(name: str) -> str:
        fused = name.endswith(experts.FUSED) and find(name)
        return fused or (find(f"{name}.weight") or name).removesuffix(".weight")

    updates = _renamed(adapter.updates, layer)
    whole = _renamed(adapter.whole, lambda name: find(name) or name)
    tokens = _renamed(adapter.tokens, layer)
    if spec:
        updates = _for_parameters(updates, spec)
    if spec and is_tied(spec):
        embedding, head = spec.family.anatomy.embedding, spec.family.anatomy.head
        if adapter.settings.get("ensure_weight_tying") and f"{embedding}.weight" in whole:
            whole[f"{head}.weight"] = whole[f"{embedding}.weight"]
        if {embedding, head} <= tokens.keys() and tokens[head][1].equal(tokens[embedding][1]):
            del tokens[head]  # after resizing, PEFT stores tied rows twice
    return dataclasses.replace(
        adapter,
        updates=updates,
        embeddings=set(map(layer, adapter.embeddings)),
        whole=whole,
        tokens=tokens,
        biases=_renamed(adapter.biases, layer),
    )


def is_tied(spec: api.ModelSpec) -> bool:
    """Whether the embedding and the head share their weight."""
    anatomy, find = spec.family.anatomy, spec.module.get_parameter
    return find(f"{anatomy.embedding}.weight") is find(f"{anatomy.head}.weight")


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _finder(names: Mapping[str, None], keys: api.KeyMap) -> Callable[[str], str | None]:
    """Return the function from a key to the one name that it can mean."""
    meanings = defaultdict(set)
    for name in names:
        for spelling in (name, keys.on_disk(name)):
            meanings[_bare(spelling)].add(name)

    def find(key: str) -> str | None:
        found = {key} if key in names else meanings.get(_bare(key), set())
        return next(iter(found)) if len(found) == 1 else None

    return find


def _renamed(values: Mapping[str, _Value], rename: Callable[[str], str]) -> dict[str, _Value]:
    renamed = {rename(name): value for name, value in values.items()}
    if len(renamed) < len(values):
        raise api.UserError("The adapter holds one layer under two names. Save it again with PEFT.")
    return renamed


def _for_parameters(
    updates: Mapping[str, LoraUpdate], spec: api.ModelSpec
) -> dict[str, LoraUpdate]:
    """Give routers and experts their parameters' names, and our layout of the factors."""
    result, by_bare = dict(updates), {_bare(name): name for name in updates}
    for name, parameter in spec.module.named_parameters():
        owner = name.rpartition(".")[0]
        module = spec.module.get_submodule(owner)
        if owner in result and name == f"{owner}.weight" and experts.is_router(module):
            result[name] = result.pop(owner)
        elif name in result and experts.stores_transposed(module):
            result[name] = result[name].swapped()
        elif name not in result and experts.is_fused(name, parameter):
            layers = [
                [by_bare.get(_bare(key.removesuffix(".weight"))) for key in keys]
                for keys in (spec.family.keys.of_expert(name, at) for at in range(len(parameter)))
            ]
            if stacked := _stacked(layers, updates, parameter.shape):
                used = {layer for parts in layers for layer in parts}
                result = {k: v for k, v in result.items() if k not in used} | {name: stacked}
    return result


def _stacked(
    layers: list[list[str | None]], updates: Mapping[str, LoraUpdate], shape: torch.Size
) -> LoraUpdate | None:
    """One update from those of each expert's layers: their As stacked, their Bs on a diagonal."""
    found = {
        (expert, part): updates[layer]
        for expert, parts in enumerate(layers)
        for part, layer in enumerate(parts)
        if layer
    }
    if not found:
        return None
    parts = len(layers[0])
    rows, rank = shape[1] // parts, max(update.rank for update in found.values())
    if any(u.shape != (rows, shape[2]) or u.magnitude is not None for u in found.values()):
        return None
    scale = next(iter(found.values())).scale
    # In an export of ours, an expert's layers have one A between them.
    shares_a = all((e, 0) in found and u.a.equal(found[e, 0].a) for (e, _), u in found.items())
    step = 0 if shares_a and len(found) == parts * shape[0] else rank
    a = torch.zeros(shape[0], rank + (parts - 1) * step, shape[2])
    b = torch.zeros(shape[0], shape[1], a.shape[1])
    for (expert, part), update in found.items():
        ranks = slice(part * step, part * step + update.rank)
        a[expert, ranks] = update.a
        b[expert, part * rows : (part + 1) * rows, ranks] = update.b * (update.scale / scale)
    return LoraUpdate(a, b, scale)
