"""Find transformers' classes for a config, and build its model."""

import functools
import json
import re
from typing import Any

import torch
import transformers
from torch import nn

from meshloom.core import api
from meshloom.hf import configs, kernels
from meshloom.hf.generic import structure
from meshloom.hf.generic.forward import Wiring

_OF_THE_WRAPPER = ("quantization_config", "dtype", "tie_word_embeddings")


def _config_class(name: object) -> Any:
    if name is None:
        raise api.UserError("Name one of transformers' models in model.config.model_type.")
    known = transformers.CONFIG_MAPPING
    config_class = known[name] if isinstance(name, str) and name in known else None
    if config_class is None:
        raise api.UserError(
            f"The model is a {name!r} model, which neither a models plugin nor transformers "
            f"{transformers.__version__} knows. Code that comes with a model is never run. "
            "Upgrade transformers, or install a plugin for it."
        )
    return config_class


def model_classes(name: object) -> tuple[Any, Any]:
    """The config class and the causal model class of a `model_type`."""
    config_class = _config_class(name)
    if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise api.UserError(
            f"transformers has no causal language model of the type {name!r}, and no models "
            "plugin has that name. Choose another model, or install a plugin for it."
        )
    return config_class, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]


def language_model(name: object, stored: api.Config) -> tuple[Any, Any, api.Config]:
    """The classes and the stored config of the model, or of the language model that it wraps."""
    config_class = _config_class(name)
    with configs.explained():
        text: Any = getattr(configs.parse(config_class, stored), "text_config", None)
    if type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return *model_classes(name), stored
    outer = {key: stored[key] for key in _OF_THE_WRAPPER if key in stored}
    inner = json.loads(text.to_json_string()) | outer if stored else {}
    return *model_classes(text.model_type), inner


@functools.lru_cache(maxsize=4)
def wrapper_ends(config_json: str) -> tuple[str, str] | None:
    """The names of the embedding and the head in the class that a source is published with."""
    values = configs.without_code(json.loads(config_json))
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    with configs.explained():
        config = configs.parse(transformers.CONFIG_MAPPING[values["model_type"]], values)
    known: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) not in known:
        known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in known:
        return None
    try:
        with torch.device("meta"):
            model = known[type(config)](config)
    except Exception:  # a tower may need a package that is not installed
        return None
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return structure.name_of(model, ends[0]), structure.name_of(model, ends[1])


def auto_class(stored: api.Config) -> Any:
    """What loads a stored model. Some wrappers, such as Mistral 3, have no causal class."""
    if _config_class(stored["model_type"]) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def parse(config: api.Config) -> Any:
    return configs.parse(model_classes(config["model_type"])[0], config)


def own_code(config: api.Config) -> dict[str, Any]:
    """Options for transformers' own attention and experts. Its default leaves out a soft cap."""
    text = configs.text_of(config)
    is_capped = any(value and re.search("attn.*cap", key) for key, value in text.items())
    return {
        "dtype": torch.float32,
        "attn_implementation": "eager" if is_capped else None,
        "experts_implementation": "eager",
        "trust_remote_code": False,
    }


def build(config: api.Config, wiring: Wiring | None = None) -> Any:
    """Build the model with transformers' attention and experts, or with those of the `wiring`."""
    options = own_code(config)
    if wiring and wiring.packs:
        options["experts_implementation"] = kernels.NAME
        options |= {} if wiring.own_attention else {"attn_implementation": kernels.NAME}
    parsed = parse(config)
    if getattr(parsed, "output_router_logits", False):
        parsed.output_router_logits = False  # the balancing loss is core's
    model = transformers.AutoModelForCausalLM.from_config(parsed, **options)
    for layer in model.modules():
        if type(layer).__name__ == "FalconLinear":  # it differs from Linear only in its rounding
            layer.__class__ = nn.Linear
    model.scalars = structure.as_arrays(model)
    return model
