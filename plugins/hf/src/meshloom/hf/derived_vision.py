"""A vision family whose language model is described and run by the generic family."""

import copy
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING

from meshloom.core import api
from meshloom.hf import configs, native_init
from meshloom.hf.generic import classes, structure
from meshloom.hf.generic.family import AnyCausalModel
from meshloom.hf.vision import TransformersVision

_BODY, _WRAPPED_BODY = "model.", "model.language_model."
_TIE = "tie_word_embeddings"


class DerivedVision(TransformersVision):
    """The published class, with the body and the head that `AnyCausalModel` builds.

    A subclass adds the tower and the image tokens.
    """

    anatomy: ClassVar[api.Anatomy] = AnyCausalModel.anatomy
    language: ClassVar[api.ModelFamily]
    """The family of the language model alone. `specialised` sets it."""
    other_senses: ClassVar[Mapping[str, str]] = {}
    """Parts of the config that are not built, each with a pattern for its weights on disk. An
    export copies those from the source."""

    def configure_model(
        self, stored: api.Config, overrides: api.Config, tokenizer: api.Tokenizer | None
    ) -> api.Config:
        config = configs.combine(self.model_class, stored, overrides, tokenizer)
        kind = config["model_type"]
        if not config.get("vision_config"):
            raise api.UserError(
                f"This {kind!r} model has no vision tower. Remove model.vision and model.family."
            )
        language: Any = self._language(config)[0]
        reason = language.wiring.own_attention and "it does not run with meshloom's attention"
        if reason := reason or language.anatomy.lacks.get("packing"):
            raise api.UserError(f"This {kind!r} model cannot take images, because {reason}.")
        return config

    def _language(self, config: api.Config) -> tuple[api.ModelFamily, api.Config]:
        """The family and the config of the language model alone."""
        return _language(json.dumps(config))

    def lacks(self, config: api.Config) -> Mapping[api.Capability, str]:
        """What the images rule out, beyond what the language model lacks."""
        return {}

    def specialised(self, config: api.Config) -> api.ModelFamily:
        language = self._language(config)[0]
        with torch.device("meta"):
            model = self.build(config)
            keys = structure.key_map(model)
        own = {name: _wrapped(value) for name, value in vars(language.anatomy).items()}
        own["stored_buffers"] = structure.stored_buffers(model)
        own["lacks"] = {**self.lacks(config), **language.anatomy.lacks}
        keys = dataclasses.replace(
            keys,
            optional_parts=("language_model",),
            carried=(*keys.carried, *self.other_senses.values()),
        )
        return self.declaring(anatomy=api.Anatomy(**own), keys=keys, language=language)

    def dimensions(self, config: api.Config) -> api.Dimensions:
        language, text = self._language(config)
        return language.dimensions(text)

    def build(self, config: api.Config) -> nn.Module:
        language, text = self._language(config)
        model: Any = super().build({**config, **dict.fromkeys(self.other_senses)})
        causal: Any = language.build(text)
        model.model.language_model, model.lm_head = causal.model, causal.lm_head
        del causal.model, causal.lm_head
        vars(model)["emptied"] = causal  # as a submodule, it would be sharded and stored
        model.scalars = [*structure.as_arrays(model), *map(_wrapped, causal.scalars)]
        return model  # type: ignore[no-any-return]

    def own_start(self, config: api.Config, seed: int) -> api.Weights:
        return native_init.as_built(lambda: self.build(config), seed)

    def buffers(self, model: nn.Module) -> Mapping[str, Tensor]:
        own = {_wrapped(name): one for name, one in self.language.buffers(_alone(model)).items()}
        computed = {n: one for n, one in own.items() if n not in self.anatomy.stored_buffers}
        return {**super().buffers(model), **computed}

    def forward(self, model: nn.Module, batch: api.MicroBatch) -> Tensor:
        return self.language.forward(_alone(model), batch)

    def head(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return self.language.head(_alone(model))

    def shortcuts(self, model: nn.Module) -> api.Shortcuts:
        return self.language.shortcuts(_alone(model))

    def fuse(self, block: nn.Module, kernels: api.Kernels) -> None:
        self.language.fuse(block, kernels)

    def decoder(self, model: nn.Module) -> Callable[[Tensor], Tensor] | None:  # type: ignore[override]
        return self.language.decoder(_alone(model))


@functools.lru_cache(maxsize=4)
def _language(config_json: str) -> tuple[api.ModelFamily, api.Config]:
    config = json.loads(config_json)
    wrapper = configs.parse(CONFIG_MAPPING[config["model_type"]], config)
    config[_TIE] = getattr(wrapper, _TIE)  # even by default, it overrules the language model's
    text = classes.language_model(config["model_type"], config)[2]
    text = AnyCausalModel().configure(text, {}, None)
    return AnyCausalModel().specialised(text), text


def _wrapped(value: Any) -> Any:
    """`value`, with each path from the language model turned into one from the wrapper."""
    if isinstance(value, tuple):
        return tuple(map(_wrapped, value))
    is_path = isinstance(value, str) and value.startswith(_BODY)
    return _WRAPPED_BODY + value.removeprefix(_BODY) if is_path else value


def _alone(model: Any) -> nn.Module:
    """The causal language model over the body and the head that `model` has now."""
    causal: nn.Module = copy.copy(model.emptied)
    nn.Module.__init__(causal)  # so that it shares no table of submodules
    causal.model, causal.lm_head = model.model.language_model, model.lm_head
    causal.training = model.training
    return causal
