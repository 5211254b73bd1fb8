"""From a recipe's `lora` section to what the cost model knows of it."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from meshloom.planner.cost.job import End, LoraSpec
from meshloom.planner.cost.model_shape import ModelShape

_Names = list[str] | str | None
_USUAL_TARGETS = {"q_proj", "k_proj", "v_proj", "c_attn"}
_ENDS: dict[str, End] = {"embed_tokens": "embedding", "wte": "embedding", "lm_head": "head"}
SPELLINGS = {"gate_up_proj": ("gate_proj", "up_proj"), "qkv_proj": ("q_proj", "k_proj", "v_proj")}
SPELLINGS |= {"w1": ("gate_proj",), "w2": ("down_proj",), "w3": ("up_proj",)}
"""Other names of the matrices that the cost model knows, alone or joined."""
_OF_EXPERTS = {"gate_proj", "up_proj", "down_proj"}
_BITS = {"nf4": 4, "int8": 8}


class LoraKeys(BaseModel):
    """The keys of a recipe's `lora` section that change a step's cost."""

    enable: bool = True
    rank: Annotated[int, Field(gt=0)] = 8
    dropout: float = 0.0
    target_modules: _Names = None
    target_parameters: _Names = None
    exclude_modules: _Names = None
    modules_to_save: _Names = None
    rank_pattern: dict[str, int] = {}
    trainable_token_indices: list[int] | None = None
    quantize: Literal["nf4", "int8"] | None = None
    use_dora: bool | None = None
    init_lora_weights: bool | str = True
    pretrained_lora_path: str | None = None
    eva_rho: Annotated[float, Field(ge=1, le=1024)] | None = None


def lora_of(keys: LoraKeys, model: ModelShape) -> LoraSpec:
    """Modules are known by their last name, and the trainer says which of them it adapts.

    Without its word, a target that is not known is priced as all linear layers.
    """
    linears = {linear for block in model.blocks for linear in block.linears}
    known, adapted = {x.name for x in linears}, {x.name for x in linears if x.adapted}
    targets, saved = _last_names(keys.target_modules), _last_names(keys.modules_to_save)
    inside = adapted or ((targets - _ENDS.keys()) if targets else known & _USUAL_TARGETS)
    is_all = "all-linear" in targets and inside >= {x.name for x in linears if not x.routed} - {
        "gate"
    }
    is_known = inside <= known and bool(targets or inside) and not is_all
    method = str(keys.init_lora_weights).lower().partition("_")[0]
    kind = keys.quantize or ("nf4" if method == "loftq" else None)
    beyond = saved or keys.trainable_token_indices or keys.use_dora or keys.pretrained_lora_path
    is_named = keys.target_parameters is None
    experts = targets & _OF_EXPERTS if is_named else _last_names(keys.target_parameters)
    uncounted = {
        "rank_pattern": keys.rank_pattern,
        "exclude_modules": keys.exclude_modules,
        "modules_to_save": saved - _ENDS.keys(),
        "target_modules": (targets & _ENDS.keys()) if adapted else targets - known - {"all-linear"},
    }
    return LoraSpec(
        round(keys.rank * (keys.eva_rho or 2)) if method == "eva" else keys.rank,
        targets=tuple(sorted(inside)) if is_known else None,
        base_bits=_BITS[kind] if kind else None,
        quantises_all=bool(keys.quantize) or not kind,
        experts=tuple(sorted(experts)),
        doubles_fused=is_named,
        dora=bool(keys.use_dora),
        dropout=keys.dropout > 0,
        offset=method in ("olora", "pissa", "corda"),
        whole=tuple(sorted({_ENDS[name] for name in saved & _ENDS.keys()})),
        adapted_head=bool(keys.trainable_token_indices) or "lm_head" in targets,
        uncounted=tuple(f"lora.{key}" for key, value in uncounted.items() if value),
        switches_off=method not in ("false", "loftq") and not beyond,
    )


def _last_names(names: _Names) -> set[str]:
    listed = names.split(",") if isinstance(names, str) else names or ()
    last = (name.strip().rpartition(".")[2] for name in listed)
    return {part for name in last for part in SPELLINGS.get(name, (name,))}
