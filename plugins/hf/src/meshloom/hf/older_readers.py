"""Spell a config so that transformers 4, and the tools built on it, read the same model.

They do not know `rope_parameters`, and would use their default frequencies without a word.
"""

import json
from typing import Any

import transformers

from meshloom.core import api
from meshloom.hf import configs

_FULL, _SLIDING = "full_attention", "sliding_attention"
_SCALARS = ("rope_theta", "partial_rotary_factor")
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_EXPERT_COUNTS = {"num_experts", "num_local_experts", "n_routed_experts"}
_TIE = "tie_word_embeddings"


def with_older_keys(config: api.Config) -> dict[str, Any]:
    """Add each older key that leaves the installed transformers' reading as it is."""
    spelled = dict(config)
    if isinstance(text := config.get("text_config"), dict):
        tie = {_TIE: config[_TIE]} if _TIE in config else {}  # transformers 4 looks for it there
        spelled["text_config"] = with_older_keys(text | tie)
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return spelled
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    aliases = {k: config[v] for k, v in kind.attribute_map.items() if v in config}
    spelled |= {key: aliases[key] for key in aliases.keys() & _EXPERT_COUNTS}
    spelled = _without_implied_factor(spelled)
    older = _rotary_keys(spelled)
    return spelled | older if _rotary(kind, spelled | older) == _rotary(kind, spelled) else spelled


def _without_implied_factor(config: dict[str, Any]) -> dict[str, Any]:
    """Phi-3's `factor` defaults to the ratio of its lengths, and transformers 4 refuses the key."""
    rope = config.get("rope_parameters") or {}
    if config["model_type"] != "phi3" or not rope.get("factor"):
        return config
    ratio = config["max_position_embeddings"] / config["original_max_position_embeddings"]
    others = {key: value for key, value in rope.items() if key != "factor"}
    return config | {"rope_parameters": others} if rope["factor"] == ratio else config


def _rotary_keys(config: api.Config) -> dict[str, Any]:
    rope, kind = config.get("rope_parameters") or {}, str(config["model_type"])
    older: dict[str, Any] = {}
    if _FULL in rope or _SLIDING in rope:
        if kind.startswith("gemma3") and rope.get(_SLIDING):
            older["rope_local_base_freq"] = rope[_SLIDING]["rope_theta"]
        rope = rope.get(_FULL) or {}
    if "rope_theta" not in rope:
        return older
    older |= {key: rope[key] for key in _SCALARS if key in rope}
    if kind.startswith("gpt_neox"):
        older |= {_NEOX[key]: rope[key] for key in _SCALARS if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in _SCALARS}
    if scaling.keys() <= {"rope_type", "type"} and scaling.get("rope_type") == "default":
        return older | {"rope_scaling": None}
    if kind == "phi3" and scaling.keys().isdisjoint(("factor", "attention_factor")):
        factors = {key: scaling.get(key) for key in ("short_factor", "long_factor")}
        scaling = {"type": scaling.get("rope_type"), **factors}
    return older | {"rope_scaling": scaling}


def _rotary(kind: type, config: api.Config) -> Any:
    """The rotary settings as transformers reads them, or None if it refuses the config."""
    try:
        rope = getattr(configs.parse(kind, config), "rope_parameters", None)
    except Exception:  # transformers checks a config with many kinds of exception
        return None
    return json.loads(json.dumps(rope), object_hook=_without_older_type)


def _without_older_type(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "type"}
