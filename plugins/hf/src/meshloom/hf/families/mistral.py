"""Mistral, and Mixtral, which is Mistral with experts."""

import dataclasses
from typing import ClassVar

from transformers import MistralForCausalLM, MixtralForCausalLM, PreTrainedModel

from meshloom.core.api import Anatomy, Config, KeyMap
from meshloom.hf.families.llama import Llama
from meshloom.hf.families.qwen3 import Qwen3Moe


class Mistral(Llama):
    model_class: ClassVar[type[PreTrainedModel]] = MistralForCausalLM
    tiny: ClassVar[Config] = {**Llama.tiny, "sliding_window": 5}


class Mixtral(Llama):
    model_class: ClassVar[type[PreTrainedModel]] = MixtralForCausalLM
    anatomy: ClassVar[Anatomy] = Qwen3Moe.anatomy
    keys: ClassVar[KeyMap] = dataclasses.replace(
        Llama.keys,
        stacked={
            "experts.gate_up_proj": ("experts.{}.w1.weight", "experts.{}.w3.weight"),
            "experts.down_proj": ("experts.{}.w2.weight",),
        },
        renamed={"mlp": "block_sparse_moe"},
    )
    tiny: ClassVar[Config] = {
        **Mistral.tiny,
        "intermediate_size": 13,
        "num_local_experts": 4,
        "router_aux_loss_coef": 0.1,
    }
