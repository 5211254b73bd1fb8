"""Start a new run from the adapter at `lora.pretrained_lora_path`."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from meshloom.core import api
from meshloom.lora import tokens
from meshloom.lora.adapter import LoraAdapter, LoraTarget
from meshloom.lora.reading import StoredAdapter, read_adapter
from meshloom.lora.update import LoraUpdate, lazy


def from_pretrained(
    location: str, source: str | None, adapter: LoraAdapter, context: api.InitContext
) -> api.Weights:
    """Return initial values with which the model computes what the adapter at `location` does."""
    stored = read_adapter(location)
    checks = _layer_faults, _whole_faults, _token_faults
    if faults := [fault for check in checks for fault in check(stored, adapter, context.weights)]:
        raise api.UserError(
            f"lora.pretrained_lora_path: {location} does not fit the recipe: "
            f"{api.listing(faults, 4)}. Give the lora section the adapter's own settings."
        )
    values = {adapter.ties.get(name, name): stored.whole[name] for name in adapter.saved}
    values |= {f"{layer}.{tokens.ROWS}": rows for layer, (_, rows) in stored.tokens.items()}
    _warn_of_another_base(location, source, stored, adapter)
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


def _warn_of_another_base(
    location: str, source: str | None, stored: StoredAdapter, adapter: LoraAdapter
) -> None:
    shipped, wanted = Path(location).expanduser() / "base", None
    if shipped.is_dir() and shipped.resolve() != Path(source or "").resolve():
        wanted = f"model.source={shipped}"
    elif stored.quantization and stored.quantization.quantize != adapter.settings.quantize:
        wanted = f"lora.quantize={stored.quantization.quantize}"
    if wanted:
        logging.getLogger("meshloom").warning(
            "%s was trained with %s, and may compute something else without it.", location, wanted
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
    wanted = adapter.settings.trainable_token_indices
    if wanted and not stored.tokens:
        yield "it has no trainable_token_indices"
    for layer, (ids, rows) in stored.tokens.items():
        ours = model.get(f"{layer}.{tokens.ROWS}")
        if ids != wanted:
            yield f"{layer} has the trainable_token_indices {api.listing(map(str, ids))}"
        elif ours is None or ours.shape != rows.shape:
            yield f"the trained rows of {layer} {list(rows.shape)} fit no parameter"


def _whole_faults(stored: StoredAdapter, adapter: LoraAdapter, model: api.Weights) -> Iterator[str]:
    yield from (f"{name} is missing" for name in adapter.saved if name not in stored.whole)
    for name, tensor in stored.whole.items():
        first = adapter.ties.get(name, name)
        if (ours := model.get(first)) is None or ours.shape != tensor.shape:
            yield f"{name} {list(tensor.shape)} fits no parameter"
        elif name not in adapter.saved:
            # PEFT stores a copy of an adapted embedding.
            if not tensor.equal(ours.whole().float()):
                yield f"{name} differs from the model's and is not in modules_to_save"
        elif not tensor.equal(stored.whole.get(first, tensor)):
            yield f"{name} differs from {first}, to which the model ties it"
