"""Cut a large model down to its first layers, which keep their real weights."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

from meshloom.core import api
from meshloom.core.model.meta_model import build_meta_model
from meshloom.core.model.parameters import blocks_of
from meshloom.core.setup.run_setup import RunSetup

LARGE = 500_000_000
"""The most parameters of a model that is checked whole."""
_COUNTS_LAYERS = re.compile("layer|block|depth")
_TEXT = "text_config"
_LAST_LAYERS = "num_kv_shared_layers"
"""It counts from the end: the layers that use the keys and values of earlier ones."""


def shortened(setup: RunSetup, layers: int | None) -> RunSetup:
    """The setup with `layers` blocks, or with the next larger number that the model can have.

    By default a large model keeps as few as hold each kind of block, and any other keeps all.
    """
    spec, total = setup.spec, len(blocks_of(setup.spec))
    if layers is None:
        is_large = sum(math.prod(weight.rule.shape) for weight in setup.params) > LARGE
        layers = max(_each_kind(spec), 2) if is_large else total
    levels = spec.family.levels(spec.config) if isinstance(spec.family, api.VisionFamily) else 1
    for count in range(max(layers, setup.layout.stage_count, levels - 1), total):
        for config in _configs(spec.config, total, count):
            if short := _built(setup, config, count):
                return short
    return setup


def leading(weights: api.Weights, setup: RunSetup) -> api.Weights:
    """The whole model's values for a shortened one. A table with a part for each layer is cut."""

    def cut(tensor: api.LazyTensor, shape: tuple[int, ...]) -> api.LazyTensor:
        return tensor if tensor.shape == shape else api.Computed(shape, tensor.read)

    return {weight.name: cut(weights[weight.name], weight.rule.shape) for weight in setup.params}


def _each_kind(spec: api.ModelSpec) -> int:
    """How many of the first blocks include every kind, by their parameters and `layer_types`."""
    types = (spec.config.get(_TEXT) or spec.config).get("layer_types") or ()
    kinds = [
        (*types[index : index + 1], *((name, p.shape) for name, p in block.named_parameters()))
        for index, block in enumerate(blocks_of(spec))
    ]
    return max(map(kinds.index, kinds)) + 1


def _configs(config: api.Config, total: int, count: int) -> Iterator[dict[str, Any]]:
    """Configs that may have `count` blocks: no contract says which key holds their number."""
    if text := config.get(_TEXT):
        yield from ({**config, _TEXT: part} for part in _configs(text, total, count))
        return
    of_layers = {key: value for key, value in config.items() if _COUNTS_LAYERS.search(key)}
    cut: dict[str, Any] = {
        k: v[:count] for k, v in of_layers.items() if isinstance(v, list) and len(v) == total
    }
    if sharing := config.get(_LAST_LAYERS):
        cut[_LAST_LAYERS] = max(sharing - (total - count), 0)
    yield from ({**config, **cut, key: count} for key in of_layers if config[key] == total)
    yield {**config, **cut}


def _built(setup: RunSetup, config: api.Config, count: int) -> RunSetup | None:
    spec, recipe = setup.spec, setup.recipe
    transforms, frozen = recipe.active_transforms, recipe.model.freezes_encoder
    try:
        built = build_meta_model(
            spec.family, config, spec.source, transforms, freeze_encoder=frozen
        )
    except Exception:  # the config is a guess, and a LoRA target may be in a later block
        return None
    sizes = {"stages": None, "plan": None, "interleave": setup.layout.stages_per_rank}
    evenly = recipe.with_values({"parallel": recipe.sizes.model_copy(update=sizes)})
    short = dataclasses.replace(setup, recipe=evenly, spec=built)
    whole = {weight.name: weight.rule.shape for weight in setup.params}
    is_part = all(_within(weight.rule.shape, whole.get(weight.name)) for weight in short.params)
    return short if is_part and len(blocks_of(built)) == count else None


def _within(shape: tuple[int, ...], whole: tuple[int, ...] | None) -> bool:
    if whole is None or len(whole) != len(shape):
        return False
    return all(side <= most for side, most in zip(shape, whole, strict=True))
