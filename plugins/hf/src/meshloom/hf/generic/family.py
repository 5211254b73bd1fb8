"""The generic model: transformers' own forward, on one document at a time."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from meshloom.core import api
from meshloom.hf import configs, native_init, rotary
from meshloom.hf.family import TransformersFamily
from meshloom.hf.generic import probe, structure

_LAYER_DROPS = ("layerdrop", "decoder_layerdrop")
_OF_THE_WRAPPER = ("quantization_config", "dtype", "tie_word_embeddings")
_INPUT_PROJECTIONS = re.compile(
    r"(.*\.)?([qkv]_proj|query|key|value|query_key_value|qkv_proj|c_attn|Wqkv|in_proj)"
)


class AnyCausalModel(TransformersFamily):
    """The family of any causal model that has none. `specialised` finds its anatomy and keys."""

    anatomy: ClassVar[api.Anatomy] = api.Anatomy("", "", "", "", "", "", generic=True)
    tiny: ClassVar[api.Config] = {
        "model_type": "gpt_neox",
        "hidden_size": 32,
        "intermediate_size": 45,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    called: ClassVar[frozenset[str]] = frozenset()
    """The layers that a block calls, by their names in it."""

    def configure(
        self, stored: api.Config, overrides: api.Config, tokenizer: api.Tokenizer | None
    ) -> api.Config:
        name = overrides.get("model_type") or stored.get("model_type")
        config_class, model_class, stored = _language_model(name, stored)
        config = configs.combine(model_class, stored, overrides, tokenizer, config_class)
        self.specialised(config)  # refuses a model that cannot be trained
        return config

    def specialised(self, config: api.Config) -> api.ModelFamily:
        try:
            return self.declaring(**_declarations(json.dumps(config)))
        except Exception as error:  # any model's code may fail in any way
            cause = " ".join(str(error).split())
            if not isinstance(error, api.UserError):
                cause = f"it fails on a short text ({type(error).__name__}: {cause})"
            raise api.UserError(
                f"This {config['model_type']!r} model cannot be trained without a model family "
                f"of its own: {cause.rstrip('.')}. See docs/models.md."
            ) from error

    def dimensions(self, config: api.Config) -> api.Dimensions:
        text = _parse(config).get_text_config()
        limit = getattr(text, "max_position_embeddings", getattr(text, "max_seq_len", None))
        is_limited = limit and not getattr(text, "rope_parameters", None)
        return api.Dimensions(
            text.hidden_size, 1, 1, text.vocab_size, limit if is_limited else None
        )

    def build(self, config: api.Config) -> nn.Module:
        model = _build(config)
        for block in model.get_submodule(self.anatomy.blocks).children():
            block.register_forward_hook(_without_views)
            for name, layer in block.named_modules():
                if type(layer) is nn.Linear and name not in self.called:
                    layer.__class__ = UncalledLinear
        return model

    def own_start(self, config: api.Config, seed: int) -> api.Weights:
        return native_init.as_built(lambda: _build(config), seed)

    def buffers(self, model: Any) -> Mapping[str, Tensor]:
        rebuilt = probe.without_weights(lambda: _build(model.config.to_dict()))
        return dict(rebuilt.named_buffers(remove_duplicate=False))

    def forward(self, model: Any, batch: api.MicroBatch) -> Tensor:
        """Return the logits: only the model knows what it does to them after its head."""
        if model.training and any(getattr(model.config, key, 0) for key in _LAYER_DROPS):
            raise api.UserError(
                "With model.dropout the model would skip blocks at random, and its ranks would "
                "fall out of step. Set its layerdrop to 0 in model.config."
            )
        outputs = []
        for ids in batch.input_ids.split(list(batch.lengths), dim=1):
            rotary.forget_lengths(model)
            outputs.append(probe.logits_of(model, ids))
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def head(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return nn.Identity()

    def decoder(self, model: nn.Module) -> None:  # type: ignore[override]
        """Decode with the model's own cache, whatever its kind."""

    def wrapper_prefixes(self, source: api.Config) -> Mapping[str, str]:
        if not source.get("text_config"):
            return {}
        outer = _wrapper_ends(json.dumps({**source, "quantization_config": None}))
        return structure.prefixes(self.anatomy, *outer) if outer else {}

    def reference_logits(self, folder: Path, input_ids: Tensor) -> Tensor:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **_options(config))
        with torch.no_grad():
            return probe.logits_of(model, input_ids)


class UncalledLinear(nn.Linear):
    """A linear layer that the model never calls, though it may read the weight.

    An adapter on such a layer would have no effect, and transforms skip subclasses of `Linear`.
    """


def _without_views(block: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP loses its backward hook when a model changes in place a view that a block returned."""
    if type(output) is tuple:
        return _without_views(block, inputs, output[0]), *output[1:]
    return output.clone() if isinstance(output, Tensor) else output


def _classes(name: object) -> tuple[Any, Any]:
    if name is None:
        raise api.UserError("Name one of transformers' models in model.config.model_type.")
    known = transformers.CONFIG_MAPPING
    config_class = known[name] if isinstance(name, str) and name in known else None
    if config_class is None:
        raise api.UserError(
            f"The model is a {name!r} model, which neither a models plugin nor transformers "
            f"{transformers.__version__} knows. Code that comes with a model is never run. "
            "Upgrade transformers, or install a plugin for it."
        )
    if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise api.UserError(
            f"transformers has no causal language model of the type {name!r}, and no models "
            "plugin has that name. Choose another model, or install a plugin for it."
        )
    return config_class, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]


def _language_model(name: object, stored: api.Config) -> tuple[Any, Any, api.Config]:
    """The classes and the stored config of the model, or of the language model that it wraps."""
    config_class, model_class = _classes(name)
    with configs.explained():
        text: Any = getattr(configs.parse(config_class, stored), "text_config", None)
    if type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return config_class, model_class, stored
    outer = {key: stored[key] for key in _OF_THE_WRAPPER if key in stored}
    inner = json.loads(text.to_json_string()) | outer if stored else {}
    return *_classes(text.model_type), inner


@functools.lru_cache(maxsize=4)
def _wrapper_ends(config_json: str) -> tuple[str, str] | None:
    """The names of the embedding and the head in the class that a source is published with."""
    values = configs.without_code(json.loads(config_json))
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    with configs.explained():
        config = configs.parse(transformers.CONFIG_MAPPING[values["model_type"]], values)
    known: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) not in known:
        known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in known:
        return None
    try:
        with torch.device("meta"):
            model = known[type(config)](config)
    except Exception:  # a tower may need a package that is not installed
        return None
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return structure.name_of(model, ends[0]), structure.name_of(model, ends[1])


def _parse(config: api.Config) -> Any:
    return configs.parse(_classes(config["model_type"])[0], config)


def _options(config: api.Config) -> dict[str, Any]:
    """transformers' default attention leaves out a soft cap."""
    text = configs.text_of(config)
    is_capped = any(value and re.search("attn.*cap", key) for key, value in text.items())
    return {
        "dtype": torch.float32,
        "attn_implementation": "eager" if is_capped else None,
        "experts_implementation": "eager",
        "trust_remote_code": False,
    }


def _build(config: api.Config) -> nn.Module:
    model: nn.Module = transformers.AutoModelForCausalLM.from_config(
        _parse(config), **_options(config)
    )
    for layer in model.modules():
        if type(layer).__name__ == "FalconLinear":  # it differs from Linear only in its rounding
            layer.__class__ = nn.Linear
    return model


@functools.lru_cache(maxsize=4)
def _declarations(config_json: str) -> dict[str, object]:
    config = json.loads(config_json)
    if config.get("is_encoder_decoder"):
        raise api.UserError("it has an encoder, so it is not a causal language model")
    with torch.device("meta"):
        model: Any = _build(config)
        blocks, keys = structure.find_blocks(model), structure.key_map(model)
    structure.check_tensors(model, blocks)
    sample: Any = probe.without_weights(lambda: _build(config))
    called = probe.try_out(sample, sample.get_submodule(blocks))
    anatomy = api.Anatomy(
        embedding=structure.name_of(model, model.get_input_embeddings()),
        blocks=blocks,
        norm="",
        head=structure.name_of(model, model.get_output_embeddings()),
        attention="",
        mlp="",
        lora_targets=_lora_targets(model.get_submodule(blocks), blocks, called),
        stored_buffers=structure.stored_buffers(model),
        generic=True,
    )
    return {"anatomy": anatomy, "keys": keys, "called": frozenset(called)}


def _lora_targets(blocks: nn.Module, path: str, called: set[str]) -> tuple[str, ...]:
    """The layers that feed attention or its like; where none is recognised, all that are linear."""
    linear = {
        name: None
        for block in blocks.children()
        for name, layer in block.named_modules()
        if name in called and (type(layer) is nn.Linear or isinstance(layer, transformers.Conv1D))
    }
    usual = [name for name in linear if _INPUT_PROJECTIONS.fullmatch(name)]
    return tuple(f"{path}.{{*}}.{name}" for name in usual or linear)
