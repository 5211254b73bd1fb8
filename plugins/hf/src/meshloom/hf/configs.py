"""From config.json and a recipe's overrides to a transformers config."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from meshloom.core import api
from meshloom.hf import rope_overrides

# transformers reads these, although a config class may have no such field.
_OPTIONAL_KEYS = ("head_dim", "rope_theta", "rope_scaling", "torch_dtype")
# These choose code to run, which a file must not do.
_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_DECIDE_LAYER_TYPES = {
    "max_window_layers",
    "num_hidden_layers",
    "sliding_window_pattern",
    "use_sliding_window",
}
# transformers folds these into `rope_parameters`, unless it finds their values there.
_OLDER_ROPE_KEYS = ("rope_local_base_freq", "rotary_emb_base", "rotary_pct")
_TEXT = "text_config"


@contextmanager
def explained() -> Iterator[None]:
    """transformers checks a config with many kinds of exception; all mean the same here."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())
        raise api.UserError(f"The model's config is not valid: {cause}") from error


def parse(model_or_config_class: type, config: api.Config) -> Any:
    config_class: Any = getattr(model_or_config_class, "config_class", model_or_config_class)
    return config_class(**json.loads(json.dumps(dict(config)), object_hook=_special_float))


def _special_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def combine(
    model_class: type[PreTrainedModel],
    stored: api.Config,
    overrides: api.Config,
    tokenizer: api.Tokenizer | None,
    config_class: type | None = None,
) -> dict[str, Any]:
    """Return the whole config as JSON. `config_class` replaces that of the model."""
    if stored.get("quantization_config") is not None:
        raise api.UserError(  # the Hugging Face format removes the key from what it dequantises
            "The model's weights are quantised, and their checkpoint format does not dequantise "
            "them. Give a Hugging Face folder, or the unquantised original."
        )
    with explained():
        defaults = parse(config_class or model_class, {})
    values = _layered(defaults, _from_tokenizer(tokenizer), stored, overrides, "model.config")
    values |= {"architectures": [model_class.__name__], "model_type": defaults.model_type}
    with explained():
        whole: dict[str, Any] = json.loads(parse(type(defaults), values).to_json_string())
    return whole


def without_code(config: api.Config) -> dict[str, Any]:
    """The config without the keys that choose code to run, in any of its parts."""
    kept = ((key, value) for key, value in config.items() if key.lstrip("_") not in _CODE_KEYS)
    return {key: without_code(value) if isinstance(value, dict) else value for key, value in kept}


def text_of(config: api.Config) -> api.Config:
    """The language model's part of a whole config."""
    return config.get(_TEXT) or config


def _known_keys(defaults: Any, stored: api.Config) -> set[str]:
    known = {*defaults.to_dict(), *defaults.attribute_map, *stored}
    known |= {key.lstrip("_") for key in known}
    if hasattr(defaults, "num_experts_per_tok"):
        known.add("router_aux_loss_coef")
    if defaults.model_type == "siglip_vision_model":
        known.add("vision_use_head")  # transformers 5.17 reads it, but does not declare it
    return known.union(() if _TEXT in known else _OPTIONAL_KEYS).difference(_CODE_KEYS)


def _layered(
    defaults: Any, base: api.Config, stored: api.Config, overrides: api.Config, where: str
) -> dict[str, Any]:
    """Later layers win. A wrapper of a language model hands that model's keys on to it."""
    known, parts = _known_keys(defaults, stored), {}
    inherited: dict[str, Any] = {}
    if isinstance(text := getattr(defaults, _TEXT, None), PreTrainedConfig):
        of_text = _known_keys(text, stored.get(_TEXT) or {}) - {"model_type"}
        inherited = {key: value for key, value in overrides.items() if key in of_text}
        overrides = {k: v for k, v in overrides.items() if k in known or k not in inherited}
    for key in overrides:
        if key not in known:
            hint = api.did_you_mean(key, known)
            raise api.UserError(f"Unknown recipe key '{where}.{key}'.{hint}")
    for key, part in vars(defaults).items():
        own = overrides.get(key, {})
        if isinstance(part, PreTrainedConfig) and isinstance(own, dict):
            first, more = (base, inherited) if key == _TEXT else ({}, {})
            if first or more or own or stored.get(key):
                before = stored.get(key) or {}
                parts[key] = _layered(part, first, before, own | more, f"{where}.{key}")
    values: dict[str, Any] = {}
    for layer in ({} if _TEXT in parts else base, stored, overrides, parts):
        kept = ((k, v) for k, v in layer.items() if k.lstrip("_") not in _CODE_KEYS)
        values |= {defaults.attribute_map.get(k, k): v for k, v in kept}
    if not _DECIDE_LAYER_TYPES.isdisjoint(overrides) and "layer_types" not in overrides:
        values.pop("layer_types", None)
    return _with_rope(defaults, values, stored, overrides)


def _from_tokenizer(tokenizer: api.Tokenizer | None) -> dict[str, Any]:
    if tokenizer is None:
        return {}
    ends = {"eos_token_id": next(iter(tokenizer.stop_ids), None)}
    return {"vocab_size": tokenizer.vocab_size, **dict.fromkeys(_TOKEN_KEYS), **ends}


def _with_rope(
    defaults: Any, values: api.Config, stored: api.Config, overrides: api.Config
) -> dict[str, Any]:
    """`values` with all rotary settings in `rope_parameters`, where the overrides touch any."""
    if overrides.keys().isdisjoint(rope_overrides.KEYS):
        return dict(values)
    with explained():
        own = overrides.get("rope_parameters")
        if stored:
            older = {key: overrides[key] for key in overrides.keys() & _OLDER_ROPE_KEYS}
            own = getattr(parse(type(defaults), {**stored, **older}), "rope_parameters", None)
        if not (own and isinstance(own, dict)):
            return dict(values)
        others = {key: value for key, value in values.items() if key != "rope_scaling"}
        return others | {"rope_parameters": rope_overrides.applied(own, overrides)}
