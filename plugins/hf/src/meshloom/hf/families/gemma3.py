"""Gemma 3 4B, 12B and 27B, on text. The vision tower never runs, and is exported unchanged."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModel, Gemma3ForConditionalGeneration, PreTrainedModel

from meshloom.core.api import Anatomy, Config, KeyMap, Weights
from meshloom.hf import configs, native_init
from meshloom.hf.families.gemma3_text import Gemma3Text

_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}


class Gemma3(Gemma3Text):
    model_class: ClassVar[type[PreTrainedModel]] = Gemma3ForConditionalGeneration
    anatomy: ClassVar[Anatomy] = dataclasses.replace(
        Gemma3Text.anatomy,
        embedding="model.language_model.embed_tokens",
        blocks="model.language_model.layers",
        norm="model.language_model.norm",
        idle=("model.vision_tower", "model.multi_modal_projector"),
        lora_targets=tuple(f"language_model.{{*}}.{name}_proj" for name in "qkv"),
    )
    keys: ClassVar[KeyMap] = KeyMap(
        renamed={
            "model.language_model": "language_model.model",
            "model.vision_tower": "vision_tower.vision_model",
            "model.multi_modal_projector": "multi_modal_projector",
            "lm_head": "language_model.lm_head",
        },
        optional_parts=("vision_model",),
    )
    ignored: ClassVar[tuple[str, ...]] = (*Gemma3Text.ignored, "final_logit_softcapping")
    tiny: ClassVar[Config] = {
        "text_config": {**Gemma3Text.tiny, "final_logit_softcapping": None},
        "vision_config": {**_TOWER, "num_attention_heads": 1, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    }

    def build(self, config: Config) -> nn.Module:
        model = super().build(config)
        for name in self.anatomy.idle:
            model.get_submodule(name).requires_grad_(False)
        return model

    def own_start(self, config: Config, seed: int) -> Weights:
        tower = configs.parse(self.model_class, config).vision_config
        return native_init.as_built(
            lambda: AutoModel.from_config(tower), seed, "model.vision_tower."
        )

    def buffers(self, model: nn.Module) -> Mapping[str, Tensor]:
        found = ((name, ids) for name, ids in model.named_buffers() if "position_ids" in name)
        positions = {name: torch.arange(ids.shape[1])[None] for name, ids in found}
        return {**super().buffers(model), **positions}
