"""Phi-3, and the models that share its class, such as Phi-3.5-mini and Phi-4."""

import copy
import dataclasses
from typing import ClassVar

from torch import nn
from transformers import Phi3ForCausalLM, PreTrainedModel

from meshloom.core.api import Anatomy, Config, ModelFamily, columns, rows
from meshloom.hf.families.llama import Llama


class Phi3(Llama):
    model_class: ClassVar[type[PreTrainedModel]] = Phi3ForCausalLM
    anatomy: ClassVar[Anatomy] = dataclasses.replace(
        Llama.anatomy,
        splits=columns("self_attn.qkv_proj", fused=3)
        | columns("mlp.gate_up_proj", fused=2)
        | rows("self_attn.o_proj", "mlp.down_proj"),
        widths=("self_attn.config.num_attention_heads", "self_attn.num_key_value_heads"),
        lora_targets=("qkv_proj",),
    )
    tiny: ClassVar[Config] = {
        **Llama.tiny,
        "pad_token_id": None,
        "sliding_window": 5,
        "max_position_embeddings": 256,
        "original_max_position_embeddings": 16,
        "rope_parameters": {
            "rope_type": "longrope",
            "factor": 16.0,
            "short_factor": [1.0, 1.1, 1.2, 1.3],
            "long_factor": [2.0, 4.0, 8.0, 16.0],
        },
    }

    def specialised(self, config: Config) -> ModelFamily:
        size = self.dimensions(config)
        qkv = columns("self_attn.qkv_proj", fused=(size.heads, size.kv_heads, size.kv_heads))
        splits = {**self.anatomy.splits, **qkv}
        return self.declaring(anatomy=dataclasses.replace(self.anatomy, splits=splits))

    def build(self, config: Config) -> nn.Module:
        model = super().build(config)
        for block in self.body(model).layers:
            # Tensor parallelism divides each block's head count, which is read from the config.
            block.self_attn.config = copy.copy(block.self_attn.config)
        return model
