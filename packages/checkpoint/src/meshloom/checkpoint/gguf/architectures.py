"""How each architecture's config and parameters become llama.cpp's keys and tensors."""

import dataclasses
import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import gguf
import torch
from gguf import MODEL_ARCH, Keys
from torch import Tensor

from meshloom.checkpoint.gguf import rope
from meshloom.checkpoint.gguf.tensors import GgufTensor, Metadata
from meshloom.core import api

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Architecture:
    """A decoder as llama.cpp builds most of them. A subclass says how its own differs."""

    arch: ClassVar[MODEL_ARCH]
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    has_windows: ClassVar[bool] = False
    """Whether llama.cpp applies the sliding window of this architecture."""
    renamed: ClassVar[Mapping[str, str]] = {}
    """From a parameter's name in its block to the file's, where the gguf package has none."""
    tolerance = 1e-3
    """For the log-probabilities of an F32 file, as a share of their spread."""

    def __init__(self, config: api.Config, parameters: api.Weights) -> None:
        self.config, self.parameters = config, parameters
        self.layers: int = config["num_hidden_layers"]
        self.heads: int = config["num_attention_heads"]
        self.head_size: int = config.get("head_dim") or config["hidden_size"] // self.heads
        self.name = gguf.MODEL_ARCH_NAMES[self.arch]
        self._names = gguf.get_tensor_name_map(self.arch, self.layers)
        for key, value in self.fixed().items():
            if (found := config.get(key)) is not None and found != value:
                raise api.UserError(
                    f"The model has {key}={found}, and llama.cpp runs {self.name} only with "
                    f"{value}. It cannot be exported as GGUF."
                )

    def fixed(self) -> dict[str, Any]:
        """The settings that llama.cpp takes for granted."""
        return {"hidden_act": "silu"}

    @property
    def context(self) -> int:
        """The longest text on which llama.cpp computes what the model does."""
        longest: int = self.config["max_position_embeddings"]
        is_windowed = _SLIDING in (self.config.get("layer_types") or [_SLIDING])
        window = self.config.get("sliding_window") if is_windowed and not self.has_windows else None
        return min(longest, window or longest)

    @property
    def vocabulary(self) -> int:
        return self.parameters["model.embed_tokens.weight"].shape[0]

    @cached_property
    def _rotary(self) -> tuple[Metadata, list[GgufTensor]]:
        settings, longest = self.config["rope_parameters"], self.config["max_position_embeddings"]
        return rope.rotary(settings.get(_FULL, settings), self.head_size, longest, self.rope_types)

    def metadata(self) -> Metadata:
        config = self.config
        return self._rotary[0] | {
            Keys.LLM.BLOCK_COUNT: self.layers,
            Keys.LLM.VOCAB_SIZE: self.vocabulary,
            Keys.LLM.CONTEXT_LENGTH: self.context,
            Keys.LLM.EMBEDDING_LENGTH: config["hidden_size"],
            Keys.LLM.FEED_FORWARD_LENGTH: config.get("intermediate_size"),
            Keys.LLM.EXPERT_COUNT: config.get("num_local_experts") or config.get("num_experts"),
            Keys.LLM.EXPERT_USED_COUNT: config.get("num_experts_per_tok"),
            Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.get("moe_intermediate_size"),
            Keys.Attention.HEAD_COUNT: self.heads,
            Keys.Attention.HEAD_COUNT_KV: config["num_key_value_heads"],
            Keys.Attention.KEY_LENGTH: self.head_size,
            Keys.Attention.VALUE_LENGTH: self.head_size,
            Keys.Attention.LAYERNORM_RMS_EPS: float(config["rms_norm_eps"]),
        }

    def tensors(self) -> list[GgufTensor]:
        if self.context < self.config["max_position_embeddings"]:
            logging.getLogger("meshloom").warning(
                "llama.cpp ignores this architecture's sliding window, so the file's context "
                "length is the window: %d tokens.",
                self.context,
            )
        return [*self._rotary[1], *(t for name in self.parameters for t in self.converted(name))]

    def converted(self, name: str) -> list[GgufTensor]:
        """The tensors that the file has for one parameter."""
        source = self.parameters[name]
        if name.endswith("experts.gate_up_proj"):
            gate, up = (self._in_block(name, f"ffn_{part}_exps.weight") for part in ("gate", "up"))
            return [
                GgufTensor(gate, source, convert=lambda values: values.chunk(2, 1)[0]),
                GgufTensor(up, source, convert=lambda values: values.chunk(2, 1)[1]),
            ]
        if own := self.renamed.get(name.split(".", 3)[-1]):
            return [GgufTensor(self._in_block(name, own), source)]
        stem, ending = name.rsplit(".", 1)
        stem, ending = (stem, ending) if ending in ("weight", "bias") else (name, "weight")
        if not (mapped := self._names.get_name(stem)):
            raise api.UserError(f"llama.cpp's {self.name} has no place for the parameter {name}.")
        return [GgufTensor(f"{mapped}.{ending}", source)]

    @staticmethod
    def _in_block(parameter: str, name: str) -> str:
        return f"blk.{parameter.split('.')[2]}.{name}"

    def _every(self, period: int, others: str) -> list[str]:
        """The layer types of a model in which each `period`th layer has full attention."""
        return [others if (index + 1) % period else _FULL for index in range(self.layers)]

    @property
    def _period(self) -> int:
        return [*self.config["layer_types"], _FULL].index(_FULL) + 1


def interleaved(rows: int, head: int) -> Tensor:
    """llama.cpp's Llama turns neighbouring rows together, and transformers a head's two halves."""
    return torch.arange(rows).view(-1, 2, head // 2).transpose(1, 2).flatten()


def _with_one_added(tensor: GgufTensor) -> GgufTensor:
    """These norms store their scale less one."""
    return dataclasses.replace(tensor, convert=lambda values: values + 1)


class Llama(Architecture):
    """Llama, Mistral and Mixtral."""

    arch = MODEL_ARCH.LLAMA
    rope_types: ClassVar[tuple[str, ...]] = (*Architecture.rope_types, "llama3", "longrope")

    def converted(self, name: str) -> list[GgufTensor]:
        tensors = super().converted(name)
        if name.split(".")[-2] not in ("q_proj", "k_proj"):
            return tensors
        rows = interleaved(self.parameters[name].shape[0], self.head_size)
        return [dataclasses.replace(tensors[0], rows=rows)]


class SmolLM3(Llama):
    arch = MODEL_ARCH.SMOLLM3
    rope_types = Architecture.rope_types

    def fixed(self) -> dict[str, Any]:
        turned = [int(index % 4 != 3) for index in range(self.layers)]
        biases = {"attention_bias": False, "mlp_bias": False}
        return super().fixed() | biases | {"no_rope_layers": turned}


class Qwen2(Architecture):
    arch = MODEL_ARCH.QWEN2

    def fixed(self) -> dict[str, Any]:
        return super().fixed() | {"head_dim": self.config["hidden_size"] // self.heads}


class Phi3(Qwen2):
    arch = MODEL_ARCH.PHI3
    rope_types = ("default", "longrope")


class Qwen3(Architecture):
    arch = MODEL_ARCH.QWEN3

    def fixed(self) -> dict[str, Any]:
        return super().fixed() | {"attention_bias": False}


class Qwen3Moe(Qwen3):
    arch = MODEL_ARCH.QWEN3MOE

    def fixed(self) -> dict[str, Any]:
        routing = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
        return super().fixed() | routing


class Qwen35(Qwen3):
    """Qwen3.5, in which most layers have linear attention."""

    arch = MODEL_ARCH.QWEN35
    renamed: ClassVar[Mapping[str, str]] = {
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
    }

    def fixed(self) -> dict[str, Any]:
        return super().fixed() | {
            "layer_types": self._every(self._period, _LINEAR),
            "linear_value_head_dim": self.config["linear_key_head_dim"],
        }

    def metadata(self) -> Metadata:
        config, size = self.config, self.config["linear_key_head_dim"]
        sections = config["rope_parameters"].get("mrope_section") or [11, 11, 10]
        shared = config.get("shared_expert_intermediate_size")
        return super().metadata() | {
            Keys.Rope.DIMENSION_SECTIONS: [*sections, 0][:4],
            Keys.LLM.FULL_ATTENTION_INTERVAL: self._period,
            Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: shared,
            Keys.SSM.CONV_KERNEL: config["linear_conv_kernel_dim"],
            Keys.SSM.STATE_SIZE: size,
            Keys.SSM.GROUP_COUNT: config["linear_num_key_heads"],
            Keys.SSM.TIME_STEP_RANK: config["linear_num_value_heads"],
            Keys.SSM.INNER_SIZE: size * config["linear_num_value_heads"],
        }

    def converted(self, name: str) -> list[GgufTensor]:
        tensor, *others = super().converted(name)
        if ".linear_attn." not in name:
            return [_with_one_added(tensor) if name.endswith("norm.weight") else tensor, *others]
        # transformers groups the value heads by their key head, and llama.cpp cycles the key heads.
        keys, size = self.config["linear_num_key_heads"], self.config["linear_key_head_dim"]
        heads = torch.arange(self.config["linear_num_value_heads"]).view(keys, -1).T.flatten()
        values = (heads[:, None] * size + torch.arange(size)).flatten()
        after_keys = torch.cat([torch.arange(2 * keys * size), 2 * keys * size + values])
        changes: dict[str, dict[str, Any]] = {
            "in_proj_qkv": {"rows": after_keys},
            "conv1d": {"rows": after_keys, "convert": lambda kernel: kernel.squeeze(1)},
            "in_proj_z": {"rows": values},
            "out_proj": {"columns": values},
            "A_log": {"rows": heads, "convert": lambda logs: -logs.exp()},
            "norm": {},
        }
        return [dataclasses.replace(tensor, **changes.get(name.split(".")[4], {"rows": heads}))]


class Qwen35Moe(Qwen35):
    arch = MODEL_ARCH.QWEN35MOE


class _Gemma(Architecture):
    has_windows = True
    tolerance = 1e-2  # on a CPU, llama.cpp looks GELU up in a table of half precision

    def fixed(self) -> dict[str, Any]:
        return {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}

    def metadata(self) -> Metadata:
        local = self.config["rope_parameters"].get(_SLIDING) or {"rope_theta": 1e4}
        cap = self.config.get("final_logit_softcapping")
        return super().metadata() | {
            Keys.Attention.SLIDING_WINDOW: self.config["sliding_window"],
            Keys.Rope.FREQ_BASE_SWA: rope.rotary(local, 0, 0, ["default"])[0][Keys.Rope.FREQ_BASE],
            Keys.LLM.FINAL_LOGIT_SOFTCAPPING: float(cap or 0),
        }


class Gemma3(_Gemma):
    arch = MODEL_ARCH.GEMMA3

    def fixed(self) -> dict[str, Any]:
        return super().fixed() | {
            "layer_types": self._every(self._period, _SLIDING),
            "use_bidirectional_attention": False,
        }

    def metadata(self) -> Metadata:
        return super().metadata() | {Keys.Attention.SLIDING_WINDOW_PATTERN: self._period}

    def converted(self, name: str) -> list[GgufTensor]:
        (tensor,) = super().converted(name)
        if name.endswith("q_norm.weight"):
            # llama.cpp knows the scale of the scores by the depth: 62 layers are the 27B model.
            assumed = self.config["hidden_size"] // self.heads if self.layers == 62 else None
            scale = ((assumed or self.head_size) / self.config["query_pre_attn_scalar"]) ** 0.5
            return [dataclasses.replace(tensor, convert=lambda values: (values + 1) * scale)]
        return [_with_one_added(tensor) if name.endswith("norm.weight") else tensor]


class Gemma4(_Gemma):
    """Gemma 4, whose layers differ in their sizes. Those are read off the parameters."""

    arch = MODEL_ARCH.GEMMA4
    rope_types = ("proportional",)
    renamed: ClassVar[Mapping[str, str]] = {
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }

    def __init__(self, config: api.Config, parameters: api.Weights) -> None:
        super().__init__(config, parameters)
        self._local_head_size = self.head_size
        self.head_size = self._rows(self._period - 1, "self_attn.q_norm")

    def fixed(self) -> dict[str, Any]:
        is_causal = self.config.get("use_bidirectional_attention") != "all"
        return super().fixed() | ({} if is_causal else {"use_bidirectional_attention": "vision"})

    def _rows(self, layer: int, module: str) -> int:
        return self.parameters[f"model.layers.{layer}.{module}.weight"].shape[0]

    def metadata(self) -> Metadata:
        config, types, local = self.config, self.config["layer_types"], self._local_head_size
        key_heads = [
            self._rows(first, "self_attn.k_proj") // self._rows(first, "self_attn.q_norm")
            for first in map(types.index, types)
        ]
        widths = [self._rows(layer, "mlp.up_proj") for layer in range(self.layers)]
        return super().metadata() | {
            Keys.LLM.FEED_FORWARD_LENGTH: widths,
            Keys.LLM.EXPERT_USED_COUNT: config.get("top_k_experts"),
            Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: config["hidden_size_per_layer_input"] or 0,
            Keys.Attention.HEAD_COUNT_KV: key_heads,
            Keys.Attention.SHARED_KV_LAYERS: config["num_kv_shared_layers"],
            Keys.Attention.SLIDING_WINDOW_PATTERN: [kind == _SLIDING for kind in types],
            Keys.Attention.KEY_LENGTH_SWA: local,
            Keys.Attention.VALUE_LENGTH_SWA: local,
            Keys.Rope.DIMENSION_COUNT_SWA: local,
        }


class GptOss(Architecture):
    """gpt-oss, whose experts are stored transposed, with the gate in every other column."""

    arch = MODEL_ARCH.GPT_OSS
    has_windows = True

    def __init__(self, config: api.Config, parameters: api.Weights) -> None:
        super().__init__(config, parameters)
        if not config["rope_parameters"].get("truncate", True):
            self.tolerance = 5e-2

    def fixed(self) -> dict[str, Any]:
        return {
            "layer_types": self._every(self._period, _SLIDING),
            "attention_bias": True,
            "swiglu_limit": 7.0,
            "swiglu_alpha": 1.702,
            "tie_word_embeddings": False,
        }

    def metadata(self) -> Metadata:
        return super().metadata() | {
            Keys.Attention.SLIDING_WINDOW: self.config["sliding_window"],
            Keys.Attention.SLIDING_WINDOW_PATTERN: self._period,
            Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: self.config["intermediate_size"],
        }

    def converted(self, name: str) -> list[GgufTensor]:
        if ".experts." not in name:
            return super().converted(name)
        ending = "bias" if name.endswith("_bias") else "weight"

        def part(projection: str, outputs: slice) -> GgufTensor:
            return GgufTensor(
                self._in_block(name, f"ffn_{projection}_exps.{ending}"),
                self.parameters[name],
                convert=lambda values: values[..., outputs].transpose(1, -1),
            )

        if "down_proj" in name:
            return [part("down", slice(None))]
        return [part("gate", slice(0, None, 2)), part("up", slice(1, None, 2))]


ARCHITECTURES: dict[str, type[Architecture]] = {
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gpt_oss": GptOss,
    "llama": Llama,
    "mistral": Llama,
    "mixtral": Llama,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLM3,
}


def without_wrapper(name: str) -> str:
    """A parameter's name in the language model alone."""
    return name.replace("model.language_model.", "model.", 1)


def architecture_of(config: api.Config, parameters: api.Weights) -> Architecture:
    config = config["text_config"] if config.get("model_type") == "gemma3" else config
    if (kind := config.get("model_type")) not in ARCHITECTURES:
        known = ", ".join(name.removesuffix("_text") for name in ARCHITECTURES)
        raise api.UserError(
            f"A {kind!r} model cannot be exported as GGUF; these can: {known}. Export it with "
            "--merge, and try llama.cpp's convert_hf_to_gguf.py on that folder."
        )
    named = {without_wrapper(name): tensor for name, tensor in parameters.items()}
    return ARCHITECTURES[kind](config, named)
