"""From a Hugging Face `config.json`, or a description in the same words, to a `ModelShape`."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field

from meshloom.planner.cost.model_shape import AttentionShape, BlockShape, LinearShape, ModelShape
from meshloom.planner.errors import PlanError
from meshloom.planner.files import read_mapping, validate

_Size = Annotated[int, Field(gt=0, le=1 << 30)]
_Depth = Annotated[int, Field(gt=0, le=4096)]
_Count = Annotated[int, Field(ge=0, le=1 << 30)]

# What each architecture's code fixes and its config therefore leaves out.
_GPT = {"gated_mlp": False, "layer_norm": True, "learned_positions": True}
_GPT |= dict.fromkeys(("attention_bias", "mlp_bias", "tie_word_embeddings"), True)
_TRAITS: dict[str, Mapping[str, Any]] = {
    "gpt2": _GPT | {"fused_qkv": True},
    "qwen2": {"qkv_bias": True},
    **{f"qwen3{x}": {"qk_norm": True} for x in ("", "_moe", "_vl_text")},
    "gemma3_text": {"qk_norm": True, "sandwich": True},
}
_LIKE_LLAMA = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text")
_FUSABLE = {
    **dict.fromkeys(_LIKE_LLAMA, frozenset({"norms", "mlp", "attention"})),
    "deepseek_v3": frozenset({"norms", "mlp"}),
    "phi3": frozenset({"norms"}),
}
_KNOWN = {*_FUSABLE, "gpt2", "gemma3", "gemma3_text", "qwen3_vl", "idefics3"}


def _named(*names: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class _Text(BaseModel):
    model_type: str = ""
    hidden_size: _Size = _named("hidden_size", "n_embd")
    layers: _Depth = _named("num_hidden_layers", "n_layer")
    heads: _Size = _named("num_attention_heads", "n_head")
    vocab_size: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    inner: _Size | None = _named("intermediate_size", "n_inner", default=None)
    positions: _Count = _named("max_position_embeddings", "n_positions", default=0)
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    qkv_bias: bool = False
    fused_qkv: bool = False
    qk_norm: bool = False
    gated_mlp: bool = True
    layer_norm: bool = False
    learned_positions: bool = False
    sandwich: bool = False
    final_logit_softcapping: float = 0.0
    sliding_window: _Count = 0
    use_sliding_window: bool = True
    layer_types: list[str] = []
    experts: _Count = _named("num_experts", "num_local_experts", "n_routed_experts", default=0)
    num_experts_per_tok: _Size = 2
    moe_intermediate_size: _Size | None = None
    n_shared_experts: _Count = 0
    shared_expert_intermediate_size: _Count = 0
    first_k_dense_replace: _Count = 0
    decoder_sparse_step: _Size = 1
    mlp_only_layers: list[int] = []
    q_lora_rank: _Count = 0
    kv_lora_rank: _Count = 0
    qk_nope_head_dim: _Size = 128
    qk_rope_head_dim: _Count = 64
    v_head_dim: _Size = 128


class _Vision(BaseModel):
    hidden_size: _Size
    layers: _Depth = _named("depth", "num_hidden_layers", default=12)
    heads: _Size = _named("num_heads", "num_attention_heads", default=12)
    intermediate_size: _Size = 3072
    channels: _Size = _named("in_channels", "num_channels", default=3)
    patch_size: _Size = 16
    image_size: _Size = 224
    temporal_patch_size: _Size = 1
    num_position_embeddings: _Count = 0
    spatial_merge_size: _Count = 0
    deepstack_visual_indexes: list[int] = []


def read_config(path: str | Path) -> dict[str, Any]:
    """Read a `config.json`, or the one in a folder."""
    return read_mapping(Path(path) / "config.json" if Path(path).is_dir() else path)


def read_model(source: str | Path | Mapping[str, Any], *, any_type: bool = False) -> ModelShape:
    """Describe a model from its `config.json`, the folder that holds it, or its parsed content.

    A `model_type` whose blocks the cost model does not know is refused. With `any_type`, or
    without a `model_type`, the caller vouches that the config's keys describe the blocks.
    """
    if isinstance(source, Mapping):
        config, where = source, "The model's config"
    else:
        config, where = read_config(source), str(source)
    if (kind := config.get("model_type")) and not (any_type or str(kind) in _KNOWN):
        raise PlanError(
            f"{where}: the planner cannot price a {kind!r} model. It knows "
            f"{', '.join(sorted(_KNOWN))}."
        )
    inner = validate(dict[str, Any], config.get("text_config") or config, where)
    traits = _TRAITS.get(str(inner.get("model_type")), {})
    given = {"tie_word_embeddings": config.get("tie_word_embeddings")}
    values = {k: v for part in (traits, inner, given) for k, v in part.items() if v is not None}
    text = validate(_Text, values, where)
    if text.experts and text.num_experts_per_tok > text.experts:
        raise PlanError(f"{where}: num_experts_per_tok exceeds the {text.experts} experts.")
    runs = itertools.groupby(_is_sparse(text, layer) for layer in range(text.layers))
    model = ModelShape(
        name=str(config.get("model_type", "model")),
        hidden=text.hidden_size,
        vocabulary=text.vocab_size,
        blocks=tuple(_block(text, sparse, len(list(run))) for sparse, run in runs),
        tied=text.tie_word_embeddings,
        capped_logits=bool(text.final_logit_softcapping),
        positions=text.positions if text.learned_positions else 0,
    )
    if not config.get("vision_config"):
        return model
    vision = validate(_Vision, config["vision_config"], f"{where}, vision_config")
    merge = validate(_Size, config.get("scale_factor", 1), f"{where}, scale_factor")
    stem = _vision_stem(vision, text.hidden_size, merge)
    return replace(model, vision=_vision_block(vision), vision_stem=stem)


def _is_sparse(text: _Text, layer: int) -> bool:
    dense = layer < text.first_k_dense_replace or layer in text.mlp_only_layers
    return bool(text.experts) and not dense and (layer + 1) % text.decoder_sparse_step == 0


def _block(text: _Text, sparse: bool, count: int) -> BlockShape:
    hidden, inner = text.hidden_size, text.inner or 4 * text.hidden_size
    attention = _latent_attention(text) if text.kv_lora_rank else _attention(text)
    mlp = _mlp(hidden, inner, text.gated_mlp, text.mlp_bias)
    block = BlockShape("dense", count, hidden, attention, mlp, text.gated_mlp, text.layer_norm)
    fusable = _FUSABLE.get(text.model_type, frozenset())
    block = replace(block, sandwich=text.sandwich, fusable=fusable)
    if not sparse:
        return block
    inner = text.moe_intermediate_size or inner
    shared = text.shared_expert_intermediate_size or text.n_shared_experts * inner
    mlp = (
        LinearShape("gate", hidden, text.experts, "none"),
        *(replace(x, routed=True) for x in _mlp(hidden, inner, gated=True, bias=False)),
        *(_mlp(hidden, shared, gated=True, bias=False) if shared else ()),
    )
    return replace(
        block, kind="moe", mlp=mlp, experts=text.experts, chosen=text.num_experts_per_tok
    )


def _mlp(hidden: int, inner: int, gated: bool, bias: bool) -> tuple[LinearShape, ...]:
    ups = ("gate_proj", "up_proj") if gated else ("c_fc",)
    down = LinearShape("down_proj" if gated else "c_proj", inner, hidden, "inputs", bias)
    return (*(LinearShape(name, hidden, inner, "outputs", bias) for name in ups), down)


def _attention(text: _Text) -> AttentionShape:
    hidden, heads, kv_heads = text.hidden_size, text.heads, text.num_key_value_heads or text.heads
    size = text.head_dim or max(1, hidden // heads)
    outputs = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
    if text.fused_qkv:
        outputs = {"c_attn": sum(outputs.values())}
    bias, last = text.attention_bias or text.qkv_bias, "c_proj" if text.fused_qkv else "o_proj"
    linears = (
        *(LinearShape(name, hidden, n * size, "outputs", bias) for name, n in outputs.items()),
        LinearShape(last, heads * size, hidden, "inputs", text.attention_bias),
    )
    norms = 2 * size * text.qk_norm
    found = AttentionShape(
        heads, kv_heads, size, size, linears, norms, rotary=not text.learned_positions
    )
    kinds = text.layer_types or ["sliding_attention"]
    share = kinds.count("sliding_attention") / len(kinds)
    window = text.sliding_window * text.use_sliding_window
    return replace(found, window=window, windowed=share) if window else found


def _latent_attention(text: _Text) -> AttentionShape:
    hidden, heads, q_rank, kv_rank = (
        text.hidden_size,
        text.heads,
        text.q_lora_rank,
        text.kv_lora_rank,
    )
    key, value = text.qk_nope_head_dim + text.qk_rope_head_dim, text.v_head_dim
    linears = (
        *([LinearShape("q_a_proj", hidden, q_rank, "none")] if q_rank else []),
        LinearShape("q_b_proj" if q_rank else "q_proj", q_rank or hidden, heads * key, "outputs"),
        LinearShape("kv_a_proj_with_mqa", hidden, kv_rank + text.qk_rope_head_dim, "none"),
        LinearShape("kv_b_proj", kv_rank, heads * (text.qk_nope_head_dim + value), "outputs"),
        LinearShape("o_proj", heads * value, hidden, "inputs"),
    )
    return AttentionShape(heads, heads, key, value, linears, q_rank + kv_rank, latent=True)


def _vision_block(vision: _Vision) -> BlockShape:
    hidden, size = vision.hidden_size, max(1, vision.hidden_size // vision.heads)
    linears = (
        LinearShape("qkv", hidden, 3 * hidden, "outputs", bias=True),
        LinearShape("proj", hidden, hidden, "inputs", bias=True),
    )
    attention = AttentionShape(vision.heads, vision.heads, size, size, linears, rotary=False)
    mlp = _mlp(hidden, vision.intermediate_size, gated=False, bias=True)
    return BlockShape("vision", vision.layers, hidden, attention, mlp, gated=False, layer_norm=True)


def _vision_stem(vision: _Vision, text_hidden: int, merge: int) -> int:
    hidden = vision.hidden_size
    patch = vision.channels * vision.temporal_patch_size * vision.patch_size**2
    positions = vision.num_position_embeddings or (vision.image_size // vision.patch_size) ** 2
    stem = (patch + 1 + positions) * hidden + 2 * hidden
    if not vision.spatial_merge_size:  # SigLIP towers end in one matrix over shuffled patches.
        return stem + hidden * merge**2 * text_hidden
    merged = hidden * vision.spatial_merge_size**2
    merger = (merged + 1) * (merged + text_hidden)
    return stem + merger + len(vision.deepstack_visual_indexes) * (merger + 2 * merged)
