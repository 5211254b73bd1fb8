"""Gemma 4, for images. An audio tower is not built, and is exported unchanged."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, cast

from torch import Tensor, nn
from transformers import Gemma4ForConditionalGeneration, PreTrainedModel

from meshloom.core import api
from meshloom.hf.derived_vision import DerivedVision
from meshloom.hf.image_attention import BidirectionalImages
from meshloom.hf.pooled_images import PooledImages
from meshloom.hf.vision import SETTINGS

_TINY_TOWER = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2, "head_dim": 8}
_TINY_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 160}
_TINY_TOWER |= {"patch_size": 2, "pooling_kernel_size": 2}


class Gemma4Vision(DerivedVision, PooledImages):
    model_class: ClassVar[type[PreTrainedModel]] = Gemma4ForConditionalGeneration
    tower: ClassVar[api.Tower] = api.Tower(
        modules=("model.vision_tower", "model.embed_vision"),
        blocks="model.vision_tower.encoder.layers",
        projectors=("model.embed_vision",),
    )
    other_senses: ClassVar[Mapping[str, str]] = {"audio_config": r"\b(audio_tower|embed_audio)\."}
    tiny: ClassVar[api.Config] = {
        "hidden_size": 32,
        "intermediate_size": 45,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 9,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "per_layer_config": {},  # by default, heads without a window are 512 wide
        "hidden_size_per_layer_input": 0,
        "vision_config": _TINY_TOWER,
        "image_token_id": 257,
        "pad_token_id": 0,
        SETTINGS: {"max_soft_tokens": 70},
    }

    def lacks(self, config: api.Config) -> Mapping[api.Capability, str]:
        text, lacks = config["text_config"], dict[api.Capability, str]()
        if text.get("hidden_size_per_layer_input"):
            lacks["pp"] = "the per-layer inputs of every block are made from the images' features"
        if text.get("use_bidirectional_attention"):
            lacks["cp"] = "its attention is bidirectional within an image"
        return lacks

    def specialised(self, config: api.Config) -> api.ModelFamily:
        is_read = bool(config["text_config"].get("hidden_size_per_layer_input"))
        family = cast(Gemma4Vision, super().specialised(config))
        return family.declaring(tower=dataclasses.replace(self.tower, in_embedding=is_read))

    def build(self, config: api.Config) -> nn.Module:
        model: Any = super().build(config)
        marks = [getattr(model.config, f"{kind}_token_id") for kind in ("image", "video", "audio")]
        hook = partial(_as_padding, marks, model.config.text_config.pad_token_id or 0)
        self.body(model).register_forward_pre_hook(hook, with_kwargs=True)
        return cast(nn.Module, model)

    def forward(self, model: Any, batch: api.MicroBatch) -> Tensor:
        has_images = any(example.extras.get("images") for example in batch.examples)
        if has_images and model.config.text_config.use_bidirectional_attention:
            batch = cast(api.MicroBatch, BidirectionalImages(batch, self.tokens_of(model)))
        return super().forward(model, batch)


def _as_padding(
    marks: list[int | None], padding: int, body: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    """The tokens of other senses have the padding's embeddings, in each layer too."""
    ids = kwargs["input_ids"]
    for mark in filter(None, marks):
        ids = ids.masked_fill(ids == mark, padding)
    return args, {**kwargs, "input_ids": ids}
