"""Qwen3-VL, for images."""

import dataclasses
from typing import ClassVar

from transformers import PreTrainedModel, Qwen3VLForConditionalGeneration

from meshloom.core.api import Anatomy, Config, Tower
from meshloom.hf.families.llama import Llama
from meshloom.hf.gridded_images import GriddedImages

_TINY_TOWER = {"hidden_size": 16, "intermediate_size": 21, "depth": 3, "num_heads": 2}
_TINY_TOWER |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 25}


class Qwen3Vl(GriddedImages):
    model_class: ClassVar[type[PreTrainedModel]] = Qwen3VLForConditionalGeneration
    anatomy: ClassVar[Anatomy] = dataclasses.replace(
        Llama.anatomy,
        embedding="model.language_model.embed_tokens",
        blocks="model.language_model.layers",
        norm="model.language_model.norm",
    )
    tower: ClassVar[Tower] = Tower(
        modules=("model.visual",),
        blocks="model.visual.blocks",
        projectors=("model.visual.merger", "model.visual.deepstack_merger_list"),
    )
    tiny: ClassVar[Config] = {
        **Llama.tiny,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]},
        "vision_config": {**_TINY_TOWER, "deepstack_visual_indexes": [0, 1, 2]},
        "image_token_id": 257,
    }
