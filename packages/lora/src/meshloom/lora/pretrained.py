"""Start a new run from the adapter at `lora.pretrained_lora_path`."""

import dataclasses
import logging
import math
import re
from collections.abc import Container, Iterator
from pathlib import Path

from torch import Tensor

from meshloom.core import api
from meshloom.lora import tokens
from meshloom.lora.adapter import LoraAdapter, LoraTarget
from meshloom.lora.names import translated
from meshloom.lora.reading import StoredAdapter, read_adapter
from meshloom.lora.update import LoraUpdate, lazy


def read_for(location: str, spec: api.ModelSpec) -> tuple[StoredAdapter, list[str]]:
    """Read an adapter under the model's names. Also return the layers of towers that it lacks."""
    stored = translated(read_adapter(location), spec)
    unused = spec.family.keys.unused
    absent = [
        name
        for name in (*stored.updates, *stored.whole)
        if any(re.search(pattern, name) for pattern in unused)
    ]
    updates = {name: update for name, update in stored.updates.items() if name not in absent}
    whole = {name: tensor for name, tensor in stored.whole.items() if name not in absent}
    return dataclasses.replace(stored, updates=updates, whole=whole), absent


def from_pretrained(
    location: str, spec: api.ModelSpec, adapter: LoraAdapter, context: api.InitContext
) -> api.Weights:
    """Return initial values with which the model computes what the adapter at `location` does."""
    stored, absent = read_for(location, spec)
    _check_fit(location, stored, adapter, spec, context.weights)
    _check_base(location, spec, context.weights, stored.whole)
    if absent:
        logging.getLogger("meshloom").warning(
            "Only the language model is built, so the new adapter leaves out %s. To keep them, "
            "give %s as model.source.",
            *(api.listing(absent, 2), location),
        )
    kept = {adapter.ties.get(name, name) for name in adapter.saved} | spec.rewritten
    whole = {adapter.ties.get(name, name): tensor for name, tensor in stored.whole.items()}
    values = {name: tensor for name, tensor in whole.items() if name in kept}
    ids = adapter.settings.token_ids
    for layer, weight in adapter.token_layers.items():
        name = f"{layer}.{tokens.ROWS}"
        if weight == f"{layer}.weight":
            values[name] = (
                values[weight][ids] if weight in values else context.weights[name].whole()
            ).float()
        if layer in stored.tokens:
            theirs, rows = stored.tokens[layer]
            values[name][[ids.index(id_) for id_ in theirs]] = rows
    _warn_of_quantization(location, stored, adapter)
    ratios = {
        target.name: stored.updates[target.name].scale / target.scale if stored.settings else 1.0
        for target in adapter.targets
    }
    if not all(math.isclose(ratio, 1) for ratio in ratios.values()):
        logging.getLogger("meshloom").warning(
            "%s has another scale than the recipe. Its B is rescaled, and computes the same.",
            location,
        )
    for target in adapter.targets:
        values |= _factors(target, stored.updates[target.name], ratios[target.name])
    return {name: lazy(tensor) for name, tensor in values.items()}


def _check_fit(
    location: str,
    stored: StoredAdapter,
    adapter: LoraAdapter,
    spec: api.ModelSpec,
    model: api.Weights,
) -> None:
    faults = [
        *_layer_faults(stored, adapter, model),
        *_whole_faults(stored, adapter, model, spec.rewritten),
        *_token_faults(stored, adapter, model),
    ]
    remedy = "Give the lora section the adapter's own settings"
    embedding = f"{spec.family.anatomy.embedding}.weight"
    size = len(stored.whole[embedding]) if embedding in stored.whole else None
    if size not in (None, model[embedding].shape[0]):
        remedy = (
            f"Its vocabulary was resized: set model.config.vocab_size={size} model.strict=false"
        )
    if stored.biases:
        faults, remedy = ["it uses lora_bias"], "Give its folder as model.source instead"
    if faults:
        raise api.UserError(
            f"lora.pretrained_lora_path: {location} does not fit the recipe: "
            f"{api.listing(faults, 4)}. {remedy}."
        )


def _check_base(
    location: str, spec: api.ModelSpec, weights: api.Weights, replaced: Container[str]
) -> None:
    """An export that includes its base is right only on those weights, but for the `replaced`."""
    shipped = Path(location).expanduser() / "base"
    if not shipped.is_dir() or shipped.resolve() == Path(spec.source or "").resolve():
        return
    for name, theirs in api.by_parameter(api.open_model(str(shipped))).tensors.items():
        if name in replaced:
            continue
        ours = weights.get(name, theirs)
        if name in spec.codecs:
            ours = spec.codecs[name].rounded(ours)
        same = (ours.read(box).float().equal(theirs.read(box).float()) for box in ours.row_boxes())
        if ours.shape != theirs.shape or not all(same):
            raise api.UserError(
                f"lora.pretrained_lora_path: {location} was trained on a base with another "
                f"{name}, which it includes. Set model.source={shipped}."
            )


def _warn_of_quantization(location: str, stored: StoredAdapter, adapter: LoraAdapter) -> None:
    if stored.quantization and stored.quantization.quantize != adapter.settings.quantize:
        logging.getLogger("meshloom").warning(
            "%s was trained with lora.quantize=%s, and may compute something else without it.",
            *(location, stored.quantization.quantize),
        )


def _factors(target: LoraTarget, update: LoraUpdate, ratio: float) -> dict[str, Tensor]:
    a, b = update.a[..., : target.rank, :], update.b[..., : target.rank] * ratio
    found = {"A": a, "B": b, "magnitude": update.magnitude}
    return {target.prefix + k: value for k, value in found.items() if value is not None}


def _layer_faults(stored: StoredAdapter, adapter: LoraAdapter, model: api.Weights) -> Iterator[str]:
    for name in sorted(stored.updates.keys() - {target.name for target in adapter.targets}):
        yield f"{name} is not in target_modules"
    for target in adapter.targets:
        shape = model[target.weight].shape[:: -1 if target.transposed else 1]
        if (update := stored.updates.get(target.name)) is None:
            yield f"{target.name} is missing"
        elif update.shape != shape:
            yield f"{target.name} is {list(update.shape)} and not {list(shape)}"
        elif update.rank < target.rank or update.b[..., target.rank :].any():  # zeros are padding
            yield f"{target.name} has rank {update.rank} and not {target.rank}"
        elif (update.magnitude is not None) != bool(adapter.settings.use_dora):
            yield f"{target.name} differs in use_dora"


def _token_faults(stored: StoredAdapter, adapter: LoraAdapter, model: api.Weights) -> Iterator[str]:
    """An untied head may have no rows: by default PEFT trains only the embedding's."""
    asked = adapter.settings.trainable_token_indices
    if asked and not stored.tokens:
        yield "it has no trainable_token_indices"
    for layer, (ids, rows) in stored.tokens.items():
        ours = model.get(f"{layer}.{tokens.ROWS}")
        if not set(asked or ()) <= set(ids) <= set(adapter.settings.token_ids):
            yield f"{layer} has the trainable_token_indices {api.listing(map(str, ids))}"
        elif ours is None or ours.shape[1:] != rows.shape[1:]:
            yield f"the trained rows of {layer} {list(rows.shape)} fit no parameter"


def _whole_faults(
    stored: StoredAdapter, adapter: LoraAdapter, model: api.Weights, replaced: set[str]
) -> Iterator[str]:
    yield from (f"{name} is missing" for name in adapter.saved if name not in stored.whole)
    for name, tensor in stored.whole.items():
        first = adapter.ties.get(name, name)
        if (ours := model.get(first)) is None or ours.shape != tensor.shape:
            yield f"{name} {list(tensor.shape)} fits no parameter"
        elif name not in adapter.saved and first not in replaced:
            # PEFT stores a copy of an adapted embedding.
            if not tensor.equal(ours.whole().float()):
                yield f"{name} differs from the model's and is not in modules_to_save"
        elif not tensor.equal(stored.whole.get(first, tensor)):
            yield f"{name} differs from {first}, to which the model ties it"
