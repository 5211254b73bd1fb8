"""The family of any causal model of transformers, derived from the model itself."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from meshloom.core import api
from meshloom.hf import configs, delta_net, native_init, shortcuts
from meshloom.hf.family import TransformersFamily
from meshloom.hf.generic import capabilities, classes, forward, screening, shrinking, structure

_LAYER_DROPS = ("layerdrop", "decoder_layerdrop")
_MLPS = ("mlp", "feed_forward", "block_sparse_moe")
_LARGEST_BALANCE_COEFFICIENT = 0.5
"""Past this, the balancing loss would rival the objective's. gpt-oss is published with 0.9."""
_INPUT_PROJECTIONS = re.compile(
    r"(.*\.)?([qkv]_proj|query|key|value|query_key_value|qkv_proj|c_attn|Wqkv|in_proj)"
)


class AnyCausalModel(TransformersFamily):
    """The family of any causal model that has none. `specialised` finds its anatomy and keys."""

    anatomy: ClassVar[api.Anatomy] = api.Anatomy("", "", "", "", "", "")
    tiny: ClassVar[api.Config] = {
        "model_type": "gpt_neox",
        "hidden_size": 32,
        "intermediate_size": 45,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    called: ClassVar[frozenset[str]] = frozenset()
    """The layers that a block calls, by their names in it."""
    wiring: ClassVar[forward.Wiring] = forward.Wiring()
    admitted: ClassVar[api.Shortcuts] = api.Shortcuts()
    expert_count: ClassVar[int] = 0

    def configure(
        self, stored: api.Config, overrides: api.Config, tokenizer: api.Tokenizer | None
    ) -> api.Config:
        name = overrides.get("model_type") or stored.get("model_type")
        config_class, model_class, stored = classes.language_model(name, stored)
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
        text, experts = classes.parse(config).get_text_config(), self.anatomy.experts
        limit = getattr(text, "max_position_embeddings", getattr(text, "max_seq_len", None))
        is_limited = limit and not getattr(text, "rope_parameters", None)
        # Layers may differ in their heads, and a layout must divide those of each.
        heads = math.gcd(*_counts(configs.text_of(config), shrinking.HEADS)) or 1
        kv_heads = math.gcd(heads, *_counts(configs.text_of(config), shrinking.KV_HEADS))
        coefficient = getattr(text, "router_aux_loss_coef", None) or 0.0
        is_meant = coefficient <= _LARGEST_BALANCE_COEFFICIENT or text.output_router_logits
        return api.Dimensions(
            text.hidden_size,
            heads,
            kv_heads,
            text.vocab_size,
            limit if is_limited else None,
            experts=self.expert_count if experts else 0,
            balance_coefficient=coefficient if experts and experts.router and is_meant else 0.0,
            sigmoid_router=any("correction_bias" in name for name in self.anatomy.stored_buffers),
        )

    def build(self, config: api.Config) -> nn.Module:
        model: nn.Module = classes.build(config, self.wiring)
        blocks = model.get_submodule(self.anatomy.blocks)
        if self.wiring.packs:
            forward.wire(model, blocks, self.wiring)
        for block in blocks.children():
            block.register_forward_hook(_without_views)
            for name, layer in block.named_modules():
                if type(layer) is nn.Linear and name not in self.called:
                    layer.__class__ = UncalledLinear
                if hasattr(layer, "ssm_state_size") and hasattr(layer, "out_proj"):
                    layer.register_forward_pre_hook(_call_own_layers)
        return model

    def own_start(self, config: api.Config, seed: int) -> api.Weights:
        return native_init.as_built(lambda: classes.build(config), seed)

    def buffers(self, model: Any) -> Mapping[str, Tensor]:
        rebuilt = screening.without_weights(lambda: classes.build(model.config.to_dict()))
        held = dict(model.named_buffers(remove_duplicate=False))  # a stage has only some
        return {n: b for n, b in rebuilt.named_buffers(remove_duplicate=False) if n in held}

    def forward(self, model: Any, batch: api.MicroBatch) -> Tensor:
        if model.training and any(getattr(model.config, key, 0) for key in _LAYER_DROPS):
            raise api.UserError(
                "With model.dropout the model would skip blocks at random, and its ranks would "
                "fall out of step. Set its layerdrop to 0 in model.config."
            )
        return forward.hidden_states(model, self.wiring, batch)

    def head(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return forward.head(model, self.wiring)

    def shortcuts(self, model: nn.Module) -> api.Shortcuts:
        return self.admitted

    def fuse(self, block: nn.Module, kernels: api.Kernels) -> None:
        for mixer in filter(delta_net.has_its_layers, block.modules()):
            if self.wiring.delta_nets:
                delta_net.fuse(mixer, kernels.project)
        if self.anatomy.experts:
            experts = dict(block.named_modules()).get(self.anatomy.experts.module)
            shortcuts.fuse_experts(experts, kernels)

    def decoder(self, model: nn.Module) -> Callable[[Tensor], Tensor] | None:  # type: ignore[override]
        return None if "cache" in self.anatomy.lacks else forward.decoder(model, self.wiring)

    def wrapper_prefixes(self, source: api.Config) -> Mapping[str, str]:
        if not source.get("text_config"):
            return {}
        outer = classes.wrapper_ends(json.dumps({**source, "quantization_config": None}))
        return structure.prefixes(self.anatomy, *outer) if outer else {}

    def reference_model(self, folder: Path) -> nn.Module:
        model = super().reference_model(folder)
        structure.as_arrays(model)
        return model

    def reference_logits(self, folder: Path, input_ids: Tensor) -> Tensor:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        model = classes.auto_class(config).from_pretrained(folder, **classes.own_code(config))
        with torch.no_grad():
            return screening.logits_of(model, input_ids)


class UncalledLinear(nn.Linear):
    """A linear layer that the model never calls, though it may read the weight.

    An adapter on such a layer would have no effect, and transforms skip subclasses of `Linear`.
    """


def _call_own_layers(mamba: nn.Module, inputs: Any) -> None:
    """In training mode, a Mamba gives its layers' weights to one GPU kernel, past any adapter.

    The mode decides nothing else in the module itself, and its layers keep theirs.
    """
    mamba.training = False


def _without_views(block: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP loses its backward hook when a model changes in place a view that a block returned."""
    if type(output) is tuple:
        return _without_views(block, inputs, output[0]), *output[1:]
    return output.clone() if isinstance(output, Tensor) else output


def _counts(config: api.Config, pattern: re.Pattern[str]) -> Iterator[int]:
    """The numbers under the keys that match, in every part of the config."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _counts(value, pattern)
        elif value and pattern.fullmatch(key):
            yield from value if isinstance(value, list) else [value]


@functools.lru_cache(maxsize=4)
def _declarations(config_json: str) -> dict[str, object]:
    config = json.loads(config_json)
    if config.get("is_encoder_decoder"):
        raise api.UserError("it has an encoder, so it is not a causal language model")
    with torch.device("meta"):
        model = classes.build(config)
        path, keys = structure.find_blocks(model), structure.key_map(model)
    structure.check_tensors(model, path)
    sample: Any = screening.without_weights(lambda: classes.build(config))
    called = screening.try_out(sample, sample.get_submodule(path))
    blocks = model.get_submodule(path)
    anatomy = api.Anatomy(
        embedding=structure.name_of(model, model.get_input_embeddings()),
        blocks=path,
        norm="",
        head=structure.name_of(model, model.get_output_embeddings()),
        attention="",
        mlp=next((name for name in _MLPS if name in called), ""),
        lora_targets=_lora_targets(blocks, path, called),
        stored_buffers=structure.stored_buffers(model),
    )
    found = capabilities.Probes(config, anatomy, model)
    counts = [part.num_experts for part in blocks.modules() if hasattr(part, "is_transposed")]
    return {
        "anatomy": found.anatomy,
        "wiring": found.wiring,
        "admitted": found.shortcuts,
        "keys": keys,
        "called": frozenset(called),
        "expert_count": max(counts, default=0),
    }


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
