"""A model's config and tensors in the form in which its source is published."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from meshloom.core import api
from meshloom.core.model import key_mapping, sources
from meshloom.core.model.initial_weights import TIE
from meshloom.core.model.parameters import param_infos
from meshloom.core.utils.console import log


@dataclass(frozen=True)
class Published:
    """A model that is ready to be written, with its tensors under their keys on disk."""

    config: api.Config
    generation_config: api.Config
    tensors: api.Weights
    exact: frozenset[str]
    """The keys that are never rounded. A router's bias decides between near ties."""


def published(
    spec: api.ModelSpec, config: api.Config, generation_config: api.Config, parameters: api.Weights
) -> Published:
    """Put a plain model's `parameters` back into the larger model that they came from, if any."""
    family, keys = spec.family, spec.family.keys
    buffers = [weight.name for weight in param_infos(spec) if weight.rule.buffer]
    config, generation_config = family.exported_config(config), for_readers(generation_config)
    if not (wrapper := _wrapper(spec)):
        exact = frozenset(map(keys.on_disk, buffers))
        stored = _source_tensors(spec)
        # A model with a tower keeps its source's form, as its language model alone does.
        has_tower = isinstance(family, api.VisionFamily)
        fused = {n for n in parameters if has_tower and n in stored and keys.of_expert(n, 0)}
        own = key_mapping.to_disk({n: t for n, t in parameters.items() if n not in fused}, keys)
        own = _carried(spec, stored) | own | {name: parameters[name] for name in sorted(fused)}
        return Published(config, generation_config, own, exact)
    outer, stored = wrapper
    prefixes = family.wrapper_prefixes(outer)
    whole = {key_mapping.bare(key, keys) for key in stored}
    tensors = key_mapping.match(param_infos(spec), stored, keys).unused
    whole -= {name for group in keys.rearranged for name in group.shapes}
    parts = {name: tensor for name, tensor in parameters.items() if name in whole}
    parts |= key_mapping.to_disk({n: t for n, t in parameters.items() if n not in whole}, keys)
    # A wrapper's files may name its language model otherwise than its class does.
    spelled = {short: key for key in stored if (short := key_mapping.bare(key, keys)) != key}

    def in_wrapper(key: str) -> str:
        short = key_mapping.bare(key, keys)
        return spelled.get(short) or _within(short, prefixes)

    tensors |= {in_wrapper(key): tensor for key, tensor in parts.items()}
    text = {key: value for key, value in config.items() if key != "architectures"}
    kept = {k: v for k, v in outer.items() if k != "image_processor" and not _names_code(k)}
    config = kept | {"text_config": text, TIE: bool(config.get(TIE))}
    exact = frozenset(map(in_wrapper, buffers))
    return Published(config, generation_config, tensors, exact)


def for_readers(generation_config: api.Config) -> api.Config:
    """transformers 4 may replace settings that are marked as derived with config.json's."""
    return {key: value for key, value in generation_config.items() if key != "_from_model_config"}


def _source_tensors(spec: api.ModelSpec) -> api.Weights:
    """The source's tensors, if an export may have to copy some of them."""
    if not (spec.source and spec.family.keys.carried):
        return {}
    try:
        return sources.open_model(spec.source).weights().tensors
    except api.UserError as error:
        log.warning("Exporting without the source's weights for further tokens, if any. %s", error)
        return {}


def _carried(spec: api.ModelSpec, stored: api.Weights) -> dict[str, api.LazyTensor]:
    """The source's weights that the model lacks, such as those that predict further tokens."""
    if not stored:
        return {}
    keys = spec.family.keys
    return key_mapping.carried(key_mapping.match(param_infos(spec), stored, keys).unused, keys)


def wrapper_class(spec: api.ModelSpec) -> str | None:
    """The class that a source is published with, if the model is only a part of that source."""
    with contextlib.suppress(api.UserError):  # the export reports it
        if _may_be_wrapped(spec):
            config = sources.open_model(str(spec.source)).config
            if spec.family.wrapper_prefixes(config):
                return next(iter(config.get("architectures") or ()), None)
    return None


def _may_be_wrapped(spec: api.ModelSpec) -> bool:
    has_wrappers = type(spec.family).wrapper_prefixes is not api.ModelFamily.wrapper_prefixes
    return bool(spec.source and has_wrappers and not spec.score_head)


def _wrapper(spec: api.ModelSpec) -> tuple[api.Config, api.Weights] | None:
    """The config and the tensors of a source of which the model is only a part."""
    if not _may_be_wrapped(spec):
        return None
    try:
        source = sources.open_model(str(spec.source))
        is_wrapper = spec.family.wrapper_prefixes(source.config)
        return (source.config, source.weights().tensors) if is_wrapper else None
    except api.UserError as error:
        log.warning("Exporting the language model, without any tower of its source. %s", error)
        return None


def _names_code(key: str) -> bool:
    return key == "auto_map" or key.endswith("_implementation")


def _within(key: str, prefixes: Mapping[str, str]) -> str:
    start = next((start for start in prefixes if key.startswith(start)), "")
    return prefixes.get(start, "") + key.removeprefix(start)
