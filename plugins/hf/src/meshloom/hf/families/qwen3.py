"""Qwen3, dense and with experts."""

import dataclasses
from typing import ClassVar

from transformers import PreTrainedModel, Qwen3ForCausalLM, Qwen3MoeForCausalLM

from meshloom.core.api import Anatomy, Config, Experts, KeyMap, Split
from meshloom.hf.families.llama import Llama


class Qwen3(Llama):
    model_class: ClassVar[type[PreTrainedModel]] = Qwen3ForCausalLM


class Qwen3Moe(Llama):
    model_class: ClassVar[type[PreTrainedModel]] = Qwen3MoeForCausalLM
    anatomy: ClassVar[Anatomy] = dataclasses.replace(
        Llama.anatomy,
        splits={
            **Llama.anatomy.splits,
            "mlp.experts.gate_up_proj": Split(1, fused=2),
            "mlp.experts.down_proj": Split(2),
        },
        experts=Experts(module="mlp.experts", router="mlp.gate"),
    )
    keys: ClassVar[KeyMap] = KeyMap(
        optional_prefix="model.",
        stacked={
            "experts.gate_up_proj": ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"),
            "experts.down_proj": ("experts.{}.down_proj.weight",),
        },
    )
    tiny: ClassVar[Config] = {
        **Llama.tiny,
        "moe_intermediate_size": 13,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "router_aux_loss_coef": 0.1,
    }
