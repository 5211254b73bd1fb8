"""Rotary position settings, as llama.cpp's keys and tensors of frequency factors."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from gguf import Keys

from meshloom.checkpoint.gguf.tensors import GgufTensor, Metadata
from meshloom.core import api

_ORIGINAL = "original_max_position_embeddings"
_NEVER_TURNS = 1e30


def rotary(
    rope: Mapping[str, Any], head: int, context: int, types: Collection[str]
) -> tuple[Metadata, list[GgufTensor]]:
    """Translate `rope_parameters` for heads of size `head`, if their type is among `types`."""
    kind, factor = rope.get("rope_type", "default"), float(rope.get("factor") or 0)
    if kind not in types:
        raise api.UserError(
            f"llama.cpp has no rotary scaling of the type {kind!r} for this architecture, so the "
            "model cannot be exported as GGUF."
        )
    turned = int(head * rope.get("partial_rotary_factor", 1.0))
    metadata: Metadata = {
        Keys.Rope.FREQ_BASE: float(rope["rope_theta"]),
        Keys.Rope.DIMENSION_COUNT: turned,
    }
    factors = {}
    if kind in ("linear", "yarn", "longrope"):
        factor = factor or context / rope[_ORIGINAL]
        metadata[Keys.Rope.SCALING_TYPE] = kind
        metadata[Keys.Rope.SCALING_FACTOR] = None if kind == "longrope" else factor
        metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope.get(_ORIGINAL)
    match kind:
        case "llama3":
            factors["rope_freqs"] = _llama3_factors(rope, turned)
        case "proportional":  # the frequencies are those of a whole head, and the last are zero
            metadata[Keys.Rope.DIMENSION_COUNT] = head
            is_turned = torch.arange(head // 2) < turned // 2
            factors["rope_freqs"] = torch.where(is_turned, factor or 1.0, _NEVER_TURNS)
        case "yarn":
            metadata |= _yarn(rope, factor)
        case "longrope":
            implied = math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope[_ORIGINAL]))
            metadata[Keys.Rope.SCALING_ATTN_FACTOR] = float(rope.get("attention_factor") or implied)
            for length in ("long", "short"):
                factors[f"rope_factors_{length}"] = torch.tensor(rope[f"{length}_factor"])
    return metadata, [GgufTensor.of(f"{name}.weight", values) for name, values in factors.items()]


def _llama3_factors(rope: Mapping[str, Any], size: int) -> torch.Tensor:
    """What each frequency is divided by: 1 for short waves, `factor` for long, a blend between."""
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (torch.arange(0, size, 2) / size)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept: torch.Tensor = ((rope[_ORIGINAL] / wavelengths - low) / (high - low)).clamp(0, 1)
    return (kept + (1 - kept) / float(rope["factor"])).reciprocal()


def _yarn(rope: Mapping[str, Any], factor: float) -> Metadata:
    betas = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
    if betas != (32, 1) or (rope.get("mscale") and rope.get("mscale_all_dim")):
        raise api.UserError(
            "llama.cpp reads neither YaRN's beta_fast and beta_slow nor its mscale from a file of "
            "this architecture, so the model cannot be exported as GGUF."
        )
    if not rope.get("truncate", True):
        logging.getLogger("meshloom").info(
            "llama.cpp rounds the ends of YaRN's ramp and this model does not, so their "
            "log-probabilities differ slightly, as for every GGUF file of it."
        )
    implied = 1 + 0.1 * math.log(max(factor, 1))  # llama.cpp applies this itself
    return {Keys.Rope.SCALING_ATTN_FACTOR: (rope.get("attention_factor") or implied) / implied}
