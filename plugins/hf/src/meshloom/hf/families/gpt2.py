"""GPT-2."""

import math
from typing import ClassVar

from transformers import GPT2LMHeadModel, PreTrainedModel

from meshloom.core.api import Anatomy, Config, Init, KeyMap, columns, rows
from meshloom.hf.family import TransformersFamily


class Gpt2(TransformersFamily):
    model_class: ClassVar[type[PreTrainedModel]] = GPT2LMHeadModel
    anatomy: ClassVar[Anatomy] = Anatomy(
        embedding="transformer.wte",
        positions=("transformer.wpe",),
        blocks="transformer.h",
        norm="transformer.ln_f",
        head="lm_head",
        attention="attn",
        mlp="mlp",
        splits=columns("attn.c_attn", fused=3, transposed=True)
        | columns("mlp.c_fc", transposed=True)
        | rows("attn.c_proj", "mlp.c_proj", transposed=True),
        widths=("attn.split_size", "attn.c_attn.nf", "mlp.c_fc.nf"),
        lora_targets=("c_attn",),
    )
    keys: ClassVar[KeyMap] = KeyMap(
        optional_prefix="transformer.", obsolete=("attn.bias", "attn.masked_bias")
    )
    tiny: ClassVar[Config] = {"n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 256}

    def init(self, config: Config, name: str, shape: tuple[int, ...]) -> Init:
        if name.endswith("c_proj.weight"):  # the layers that add to the residual stream
            return Init("normal", config["initializer_range"] / math.sqrt(2 * config["n_layer"]))
        return super().init(config, name, shape)
