"""Gemma 3 without a vision tower, as its 270M and 1B models are published."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import Gemma3ForCausalLM, PreTrainedModel

from meshloom.core.api import Config, Init, Tokenizer, UserError
from meshloom.hf import configs
from meshloom.hf.families.llama import Llama


class Gemma3Text(Llama):
    model_class: ClassVar[type[PreTrainedModel]] = Gemma3ForCausalLM
    ignored: ClassVar[tuple[str, ...]] = ("attn_logit_softcapping",)
    """Keys that transformers accepts, and passes over."""
    tiny: ClassVar[Config] = {
        **Llama.tiny,
        "query_pre_attn_scalar": 12,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "final_logit_softcapping": 3.0,
    }

    def configure(self, stored: Config, overrides: Config, tokenizer: Tokenizer | None) -> Config:
        config = super().configure(stored, overrides, tokenizer)
        for key in filter(configs.text_of(config).get, self.ignored):
            raise UserError(
                f"The model sets {key}, which transformers does not apply to a "
                f"{config['model_type']} model. To train without it, set model.config.{key}=null."
            )
        return config

    def init(self, config: Config, name: str, shape: tuple[int, ...]) -> Init:
        if name.endswith(("norm.weight", "projection_weight")):
            return Init("constant", 0.0)  # norms multiply by 1 + weight; images start unseen
        return super().init(config, name, shape)

    def buffers(self, model: nn.Module) -> Mapping[str, Tensor]:
        scale = torch.tensor(self.body(model).config.hidden_size ** 0.5)
        scales = {name: scale for name, _ in model.named_buffers() if name.endswith("embed_scale")}
        return {**super().buffers(model), **scales}

    def head(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        layer, cap = super().head(model), self.body(model).config.final_logit_softcapping
        return (lambda hidden: torch.tanh(layer(hidden) / cap) * cap) if cap else layer
