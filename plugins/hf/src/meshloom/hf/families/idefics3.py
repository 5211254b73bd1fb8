"""Idefics3, which is also the class of SmolVLM."""

import dataclasses
from typing import ClassVar

from transformers import Idefics3ForConditionalGeneration, PreTrainedModel

from meshloom.core.api import Anatomy, Config, Tower
from meshloom.hf.families.llama import Llama
from meshloom.hf.tiled_images import TiledImages

_TINY_TOWER = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2}
_TINY_TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}


class Idefics3(TiledImages):
    model_class: ClassVar[type[PreTrainedModel]] = Idefics3ForConditionalGeneration
    anatomy: ClassVar[Anatomy] = dataclasses.replace(
        Llama.anatomy,
        embedding="model.text_model.embed_tokens",
        blocks="model.text_model.layers",
        norm="model.text_model.norm",
    )
    tower: ClassVar[Tower] = Tower(
        modules=("model.vision_model", "model.connector"),
        blocks="model.vision_model.encoder.layers",
        projectors=("model.connector",),
    )
    tiny: ClassVar[Config] = {**Llama.tiny, "vision_config": _TINY_TOWER, "image_token_id": 257}
