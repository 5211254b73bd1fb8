"""Qwen2 and Qwen2.5."""

from typing import ClassVar

from transformers import PreTrainedModel, Qwen2ForCausalLM

from meshloom.core.api import Config
from meshloom.hf.families.llama import Llama


class Qwen2(Llama):
    model_class: ClassVar[type[PreTrainedModel]] = Qwen2ForCausalLM
    tiny: ClassVar[Config] = {
        **Llama.tiny,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 2,
    }
