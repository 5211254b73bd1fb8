"""Derive how tensor parallelism cuts a model's blocks, and try the cuts in one process."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from meshloom.core import api
from meshloom.hf.generic import forward
from meshloom.hf.generic.sample import Mismatch, Sample, require_close

_RANKS = 2
_COLUMNS = {"q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj"}
_COLUMNS |= {"fc1", "w1", "w3", "c_fc", "dense_h_to_4h"}
_ROWS = ("o_proj", "out_proj", "down_proj", "fc2", "w2", "c_proj", "dense", "dense_4h_to_h")
_GATE_AND_UP = ("gate_up_proj", "input_linear")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")
_STYLES = {"colwise": api.columns, "rowwise": api.rows}


def with_splits(
    sample: Sample, model: Any, wiring: forward.Wiring, anatomy: api.Anatomy
) -> api.Anatomy:
    """Add the cuts of transformers' plan and, where that is silent, those that the names imply."""
    declared = model.config.get_text_config().base_model_tp_plan or {}
    plan = {name.partition("*.")[2]: style for name, style in declared.items()}
    regions, splits, widths = dict[str, None](), dict[str, api.Split](), dict[str, None]()
    for block in sample.blocks(model):
        for name, region in block.named_children():
            # Experts that a block calls itself take flat tokens, and stay whole on a rank's own.
            if not any(region.children()) or name in ("router", "experts"):
                continue
            regions[name] = None
            parts = region.named_modules(prefix=name)
            is_whole = any(forward.runs_by_document(path, part, wiring) for path, part in parts)
            if own := {} if is_whole else _of_region(name, region, plan):
                splits |= own
                widths |= dict.fromkeys(_widths(name, region))
    if not splits:
        raise Mismatch("neither transformers' plan nor its layers' names say how to split it")
    # Gemma 4 gives each block its own embedding of the tokens.
    token_inputs = int(bool(getattr(sample.blocks(model)[0], "hidden_size_per_layer_input", 0)))
    return dataclasses.replace(
        anatomy, regions=(*regions,), splits=splits, widths=(*widths,), token_inputs=token_inputs
    )


def _of_region(name: str, region: nn.Module, plan: dict[str, str]) -> dict[str, api.Split]:
    """Nothing for a region that must run whole."""
    splits: dict[str, api.Split] = {}
    for path, layer in region.named_modules(prefix=name):
        last, style = path.rpartition(".")[2], plan.get(path, "")
        if hasattr(layer, "is_transposed"):
            splits |= _of_experts(path, layer)
        elif isinstance(getattr(layer, "sinks", None), nn.Parameter):
            splits[f"{path}.sinks"] = api.Split(0)
        elif type(layer) is not nn.Linear:
            continue
        elif last in _GATE_AND_UP:
            splits |= api.columns(path, fused=2)
        elif style.endswith("gather_output"):
            return {}
        elif style in _STYLES:
            splits |= _STYLES[style](path)
        elif last in _COLUMNS:
            splits |= api.columns(path)
        elif last in (*_ROWS, "output_linear"):
            splits |= api.rows(path)
    return splits if len({split.dim for split in splits.values()}) > 1 else {}


def _of_experts(path: str, experts: Any) -> dict[str, api.Split]:
    first = f"{path}.gate_up_proj" if experts.has_gate else f"{path}.up_proj"
    fused = 2 if experts.has_gate and experts.is_concatenated else 1
    outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
    return {
        first: api.Split(outputs, fused),
        f"{first}_bias": api.Split(1, fused),
        f"{path}.down_proj": api.Split(inputs),
    }


def _widths(name: str, region: nn.Module) -> Iterator[str]:
    yield from (f"{name}.{count}" for count in _HEAD_COUNTS if count in vars(region))
    for path, experts in region.named_modules(prefix=name):
        if not getattr(experts, "is_concatenated", True):  # no cut may part a gate from its pair
            yield f"{path}.intermediate_size"


def probe(sample: Sample, model: Any, wiring: forward.Wiring, anatomy: api.Anatomy) -> None:
    """Raise unless the regions' parts add up, and all else can run on a slice of the tokens."""
    regions = [
        (name, region)
        for block in sample.blocks(model)
        for name, region in block.named_children()
        if name in anatomy.regions
    ]
    seen: dict[nn.Module, Any] = {}
    states: dict[tuple[int, int], Any] = {}
    with ExitStack() as changes:
        for name, region in regions:
            summed = functools.partial(_summed, anatomy, name, region, region.forward, seen, states)
            changes.enter_context(_having(region, {"forward": summed}))
        sample.compare(sample.run(model, wiring, sample.packed), "splitting its weights")
    with torch.no_grad():
        hidden = forward.hidden_states(model, wiring, sample.packed)
        with _on_last_tokens(sample.blocks(model), 1 + anatomy.token_inputs, seen):
            own = forward.hidden_states(model, wiring, sample.packed)
        require_close(own, _last_tokens(hidden), "its tokens meet outside attention and the MLP")
        layer = model.get_submodule(anatomy.head)
        with _sliced(layer, anatomy.head, api.columns(anatomy.head), _RANKS - 1):
            own = forward.head(model, wiring)(hidden)
        require_close(own, sample.logits[..., -own.shape[-1] :], "its head needs all the logits")


def _summed(
    anatomy: api.Anatomy,
    name: str,
    region: nn.Module,
    own: Any,
    seen: Any,
    states: dict[tuple[int, int], Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    hidden = args[0] if args else kwargs[forward.hidden_name(kwargs)]
    if region in seen or hidden.dim() != 3:
        raise Mismatch(f"its {name} is not called once, on the hidden state")
    if not any(key in anatomy.splits for key, _ in region.named_parameters(name)):
        seen[region] = hidden, own(*args, **kwargs)
        return seen[region][1]
    outputs = []
    for rank in range(_RANKS):
        # What blocks share, such as keys and values, each rank has of its own.
        shared = {key: one for key, one in kwargs.items() if isinstance(one, MutableMapping)}
        for key, one in shared.items():
            shared[key] = states.setdefault((rank, id(one)), copy.copy(one))
        with _sliced(region, name, anatomy.splits, rank, anatomy.widths):
            outputs.append(own(*args, **kwargs | shared))
    total = torch.stack([*map(forward.first_of, outputs)]).sum(0)
    seen[region] = hidden, forward.with_first(outputs[0], total)
    return seen[region][1]


@contextmanager
def _sliced(
    region: nn.Module, name: str, splits: Any, rank: int, widths: tuple[str, ...] = ()
) -> Iterator[None]:
    """Within this, the region holds one rank's slices, as views of its parameters."""
    with ExitStack() as changes:
        for path, layer in region.named_modules(prefix=name):
            values = {
                attribute: count // _RANKS
                for attribute, count in vars(layer).items()
                if f"{path}.{attribute}" in widths
            }
            for attribute, whole in layer.named_parameters(recurse=False):
                if split := splits.get(f"{path}.{attribute}"):
                    parts = whole.chunk(split.fused, split.dim)
                    own = [part.tensor_split(_RANKS, split.dim)[rank] for part in parts]
                    values[attribute] = torch.cat(own, split.dim)
                elif attribute == "bias" and f"{path}.weight" in splits:
                    values[attribute] = whole / _RANKS
            changes.enter_context(_having(layer, values))
        yield


@contextmanager
def _having(module: nn.Module, attributes: dict[str, Any]) -> Iterator[None]:
    """Within this, `attributes` hide the module's own, be those parameters or methods."""
    before = {name: vars(module)[name] for name in attributes if name in vars(module)}
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(before)


def _last_tokens(hidden: Tensor) -> Tensor:
    return hidden.chunk(_RANKS, dim=1)[-1]


@contextmanager
def _on_last_tokens(blocks: list[Any], inputs: int, seen: dict[nn.Module, Any]) -> Iterator[None]:
    """Within this, the model is the last rank's, and its regions answer as they did in `seen`."""

    def enter(block: nn.Module, args: Any) -> Any:
        hidden = _last_tokens(args[0]) if block is blocks[0] else args[0]
        return hidden, *map(_last_tokens, args[1:inputs]), *args[inputs:]

    def answer(given: Tensor, output: Any, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs[forward.hidden_name(kwargs)]
        require_close(hidden, _last_tokens(given), "its tokens meet outside attention and the MLP")
        return forward.with_first(output, _last_tokens(forward.first_of(output)))

    with ExitStack() as changes:
        for block in blocks:
            changes.enter_context(block.register_forward_pre_hook(enter))
        for region, call in seen.items():
            replay = functools.partial(answer, *call)
            changes.enter_context(_having(region, {"forward": replay}))
        yield
