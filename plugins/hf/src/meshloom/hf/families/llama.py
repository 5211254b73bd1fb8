"""Llama 1 to 3, and the models that share its class, such as SmolLM2."""

from typing import ClassVar

from transformers import LlamaForCausalLM, PreTrainedModel

from meshloom.core.api import Anatomy, Config, KeyMap, columns, rows
from meshloom.hf.family import TransformersFamily


class Llama(TransformersFamily):
    model_class: ClassVar[type[PreTrainedModel]] = LlamaForCausalLM
    anatomy: ClassVar[Anatomy] = Anatomy(
        embedding="model.embed_tokens",
        blocks="model.layers",
        norm="model.norm",
        head="lm_head",
        attention="self_attn",
        mlp="mlp",
        splits=columns("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        | columns("mlp.gate_proj", "mlp.up_proj")
        | rows("self_attn.o_proj", "mlp.down_proj"),
    )
    keys: ClassVar[KeyMap] = KeyMap(optional_prefix="model.", obsolete=("rotary_emb.inv_freq",))
    tiny: ClassVar[Config] = {
        "hidden_size": 32,
        "intermediate_size": 45,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
    }
