"""Qwen3.5, dense or with experts, for images."""

from typing import Any, ClassVar

from torch import Tensor
from transformers import (
    PreTrainedModel,
    Qwen3_5ForConditionalGeneration,
    Qwen3_5MoeForConditionalGeneration,
)

from meshloom.core.api import Config, MicroBatch, Tokenizer, Tower, UserError
from meshloom.hf.derived_vision import DerivedVision
from meshloom.hf.gridded_images import GriddedImages

_TINY_TOWER = {"hidden_size": 16, "intermediate_size": 21, "depth": 2, "num_heads": 2}
_TINY_TOWER |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 25}
_TINY_ROPE = {"rope_theta": 100, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_TINY: Config = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    "rope_parameters": {"rope_type": "default", **_TINY_ROPE},
    "vision_config": _TINY_TOWER,
    "image_token_id": 257,
}


class Qwen35Vision(DerivedVision, GriddedImages):
    model_class: ClassVar[type[PreTrainedModel]] = Qwen3_5ForConditionalGeneration
    tower: ClassVar[Tower] = Tower(
        modules=("model.visual",),
        blocks="model.visual.blocks",
        projectors=("model.visual.merger",),
    )
    tiny: ClassVar[Config] = {**_TINY, "intermediate_size": 45}

    def configure_model(
        self, stored: Config, overrides: Config, tokenizer: Tokenizer | None
    ) -> Config:
        config = super().configure_model(stored, overrides, tokenizer)
        kind = config["text_config"]["rope_parameters"]["rope_type"]
        if kind in ("dynamic", "longrope"):
            raise UserError(
                f"A model whose rope_type is {kind!r} cannot take images, because its rotary "
                "frequencies follow a document's length. Choose another, such as 'yarn'."
            )
        return config

    def levels(self, config: Config) -> int:
        return 1

    def forward(self, model: Any, batch: MicroBatch) -> Tensor:
        positions = self.positions(model, batch)
        rotary = self.body(model).rotary_emb
        with rotary.register_forward_pre_hook(lambda _, given: (given[0], positions)):
            return super().forward(model, batch)


class Qwen35MoeVision(Qwen35Vision):
    model_class: ClassVar[type[PreTrainedModel]] = Qwen3_5MoeForConditionalGeneration
    tiny: ClassVar[Config] = {
        **_TINY,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 10,
        "router_aux_loss_coef": 0.0,
    }
