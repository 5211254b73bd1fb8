"""Add LoRA's layers and their initializers to a model that is not yet loaded."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import nn

from meshloom.core import api
from meshloom.lora import calibration, experts, initializers, loftq, pretrained, tokens
from meshloom.lora.adapter import LoraAdapter, LoraTarget
from meshloom.lora.disable import adapter_disabled
from meshloom.lora.layers import (
    ExtendedLoraLinear,
    LoraEmbedding,
    LoraLinear,
    can_adapt,
    is_transposed,
)
from meshloom.lora.quantization import attach_codecs, choose_codecs
from meshloom.lora.section import Implied, LoraSettings
from meshloom.lora.targets import (
    by_pattern,
    find_experts,
    find_saved,
    find_targets,
    match,
    warn_of_frozen_experts,
)

_Initializer = Callable[[LoraAdapter, api.InitContext], api.Weights]


def add_adapters(settings: LoraSettings, spec: api.ModelSpec) -> None:
    """Freeze `spec.module`, adapt its target layers, and declare the new parameters in `spec`."""
    if spec.adapter:
        raise api.UserError(
            "The recipe has two adapters. Keep `lora` or its entry in `transforms`."
        )
    model = spec.module
    saved, ties = find_saved(settings, spec), _ties(model)
    layers, fused = find_targets(settings, spec, saved), find_experts(settings, spec, saved)
    implied = settings.implied or Implied()
    adaptable = [name for name, module in model.named_modules() if can_adapt(module)]
    frozen = [name for pattern in implied.frozen for name in match(pattern, adaptable)]
    frozen = [name for name in frozen if name not in layers]
    targets = _describe(settings, model, [*layers, *frozen], fused, ties)
    if not (settings.implied or settings.pretrained_lora_path):
        warn_of_frozen_experts(settings, model, fused)
    codecs = choose_codecs(settings, spec, layers, saved)
    model.requires_grad_(False)
    for name in saved:
        model.get_parameter(name).requires_grad_()
    for target in targets:
        (_adapt_experts if target.is_fused else _adapt)(settings, spec, target)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
        spec.with_dropout.discard(name)
    attach_codecs(spec, codecs)
    token_layers = {}
    if ids := settings.token_ids:
        taken = [*saved, *(target.weight for target in targets)]
        token_layers = tokens.add_rows(settings, spec, taken, ties)
        spec.initializers.append(partial(tokens.initial_rows, ids, token_layers))
    parts = targets, saved, ties, codecs, token_layers, spec.config.get("model_type")
    adapter = LoraAdapter(
        settings, spec.family, *parts, _class_with_tower(spec), scores=bool(spec.score_head)
    )
    spec.adapter = adapter
    spec.initializers += [partial(init, adapter) for init in _initializers(settings, spec)]
    starts_as_base = settings.init_lora_weights is not False and settings.method != "loftq"
    trains_more = saved or token_layers or settings.use_dora
    if starts_as_base and not (trains_more or settings.pretrained_lora_path):
        spec.disable_adapter = adapter_disabled
    if settings.method == "loftq":
        spec.rewritten |= codecs.keys() & {target.weight for target in targets}
    weights = [name for name, _ in model.named_parameters()]
    spec.rewritten |= {name for pattern in implied.replaced for name in match(pattern, weights)}


def _class_with_tower(spec: api.ModelSpec) -> str | None:
    if spec.score_head or not isinstance(spec.family, api.VisionFamily):
        return None
    own = (
        kind for kind in type(spec.module).__mro__ if kind.__module__.startswith("transformers.")
    )
    return next((kind.__name__ for kind in own), None)


def _initializers(settings: LoraSettings, spec: api.ModelSpec) -> list[_Initializer]:
    if location := settings.pretrained_lora_path:
        return [partial(pretrained.from_pretrained, location, spec)]
    magnitudes = [initializers.magnitudes] if settings.use_dora else []
    if settings.method == "loftq":
        return [loftq.loftq, *magnitudes]
    if not settings.method:
        return [*magnitudes]
    # No other method changes a length, and calibration runs the model, which needs them.
    from_inputs = {"eva": calibration.eva, "corda": calibration.corda}
    return [*magnitudes, from_inputs.get(settings.method, initializers.from_weights)]


def _ties(model: nn.Module) -> dict[str, str]:
    first = {parameter: name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in every if name != first[parameter]}


def _describe(
    settings: LoraSettings,
    model: nn.Module,
    layers: Sequence[str],
    fused: Mapping[str, int | None],
    ties: Mapping[str, str],
) -> list[LoraTarget]:
    names = [*layers, *fused]
    ranks = by_pattern("rank_pattern", settings.rank_pattern, names)
    alphas = by_pattern("alpha_pattern", settings.alpha_pattern, names)
    targets = []
    for name in names:
        key = name if name in fused else f"{name}.weight"
        layer = model.get_submodule(key.rpartition(".")[0])
        rank = asked = ranks.get(name, settings.rank)
        divisor = math.sqrt(rank) if settings.use_rslora else rank
        scale = alphas.get(name, settings.alpha) / divisor
        if name not in ranks:  # each layer that is fused in it has the recipe's rank and scale
            rank = asked = fused.get(name) or rank
        is_embedding = isinstance(layer, nn.Embedding)
        transposed = is_embedding or is_transposed(layer)
        if settings.method == "eva" and not is_embedding:
            inputs = model.get_parameter(key).shape[0 if transposed else 1]
            rank = calibration.max_eva_rank(settings, asked, inputs)
        stored = ties.get(key, key)
        swapped = name in fused and experts.stores_transposed(layer)
        target = LoraTarget(name, rank, asked, scale, transposed, is_embedding, stored, swapped)
        targets.append(target)
    return targets


def _layer(
    settings: LoraSettings, base: nn.Module, target: LoraTarget, split_by_input: bool
) -> nn.Module:
    if isinstance(base, nn.Embedding):
        if settings.use_dora:
            raise api.UserError(
                f"lora.use_dora works on linear layers, and {target.name} is an embedding. "
                "Move it from target_modules to modules_to_save."
            )
        return LoraEmbedding(base, target.rank, target.scale)
    initializers.check_rank(settings, target, base.get_parameter("weight").shape)
    offset, dora = settings.method in initializers.WITH_OFFSET, bool(settings.use_dora)
    arguments = base, target.rank, target.scale, settings.dropout
    if not (offset or dora):
        return LoraLinear(*arguments)
    return ExtendedLoraLinear(*arguments, offset=offset, dora=dora, split_by_input=split_by_input)


def _adapt(settings: LoraSettings, spec: api.ModelSpec, target: LoraTarget) -> None:
    split = spec.splits.get(f"{target.name}.weight")
    split_by_input = split is not None and split.dim != int(target.transposed)
    layer = _layer(settings, spec.module.get_submodule(target.name), target, split_by_input)
    spec.module.set_submodule(target.name, layer)
    if settings.dropout:
        spec.with_dropout.add(target.name)
    a, b = initializers.random_inits(settings, target, layer.get_parameter("lora_A").shape[1])
    for own, _ in layer.named_parameters():
        if not own.startswith("lora_"):
            continue
        name, by_input = f"{target.name}.{own}", own.startswith("lora_A")
        spec.added[name] = a if by_input else b
        if split and by_input == split_by_input:  # A is split with the inputs, B the outputs
            spec.splits[name] = api.Split(int(by_input), split.fused)
        if settings.loraplus_lr_ratio and not (by_input or target.is_embedding):
            spec.lr_factors[name] = settings.loraplus_lr_ratio


def _adapt_experts(settings: LoraSettings, spec: api.ModelSpec, target: LoraTarget) -> None:
    owner, _, parameter = target.name.rpartition(".")
    module = spec.module.get_submodule(owner)
    experts.adapt(module, parameter, target.rank, target.scale)
    a, b = f"{target.prefix}A", f"{target.prefix}B"
    inputs = module.get_parameter(parameter).shape[-1]
    spec.added |= zip((a, b), initializers.random_inits(settings, target, inputs), strict=True)
    if split := spec.splits.get(target.name):
        spec.splits[a if split.dim == 2 else b] = split
    if settings.loraplus_lr_ratio:
        spec.lr_factors[b] = settings.loraplus_lr_ratio
