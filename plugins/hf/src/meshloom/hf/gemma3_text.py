"""Gemma 3 without a vision tower, as its 270M and 1B models are published."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import Gemma3ForCausalLM, PreTrainedModel

from meshloom.core.api import Config, Init, Tokenizer, UserError
from meshloom.hf import configs
from meshloom.hf.llama import Llama


class Gemma3Text(Llama):
    model_class: ClassVar[type[PreTrainedModel]] = Gemma3ForCausalLM
    tiny: ClassVar[Config] = {
        **Llama.tiny,
        "query_pre_attn_scalar": 12,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "final_logit_softcapping": 3.0,
    }

    def configure(self, stored: Config, overrides: Config, tokenizer: Tokenizer | None) -> Config:
        config = super().configure(stored, overrides, tokenizer)
        if configs.text_of(config).get("attn_logit_softcapping"):
            raise UserError(
                "The model sets attn_logit_softcapping, which transformers does not apply to "
                "Gemma 3. To train without it, set model.config.attn_logit_softcapping=null."
            )
        return config

    def init(self, config: Config, name: str, shape: tuple[int, ...]) -> Init:
        if name.endswith("norm.weight") and "vision_tower" not in name:
            return Init("constant", 0.0)  # these norms multiply by 1 + weight
        return super().init(config, name, shape)

    def buffers(self, model: nn.Module) -> Mapping[str, Tensor]:
        scale = torch.tensor(self.body(model).config.hidden_size ** 0.5)
        scales = {name: scale for name, _ in model.named_buffers() if name.endswith("embed_scale")}
        return {**super().buffers(model), **scales}

    def head(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        layer, cap = super().head(model), self.body(model).config.final_logit_softcapping
        return (lambda hidden: torch.tanh(layer(hidden) / cap) * cap) if cap else layer
