"""Find in a model what a family would declare: its blocks, and its keys on disk."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from meshloom.core import api
from meshloom.hf import transformers_private

# Old checkpoints hold masks and tables that are now computed.
_COMPUTED = r"\.(inv_freq|position_ids|causal_mask|(attn|attention)\.(masked_)?bias)$"
_OTHER_SENSES = r"(^|\.)(visual|(embed_)?(vision|audio)(_\w+)?|multi_modal_projector)\."
# Weights that predict further tokens have a name of their own, or follow the last block.
_FURTHER = re.compile(r"mtp|layers\\\.\d")
_FURTHER_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers")
_MAX_BUFFER_VALUES = 1 << 30


def name_of(model: nn.Module, part: nn.Module) -> str:
    return str(next(name for name, module in model.named_modules() if module is part))


def prefixes(anatomy: api.Anatomy, embedding: str, head: str) -> dict[str, str]:
    """How the start of each name changes in a wrapper that has this `embedding` and `head`."""
    own, outer = (f"{name.rpartition('.')[0]}." for name in (anatomy.embedding, embedding))
    return {} if own == outer else {f"{anatomy.head}.": f"{head}.", own: outer}


def find_blocks(model: Any) -> str:
    """The largest list of modules, and for choice one with as many as the model has layers."""
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists: dict[str, tuple[bool, bool, int]] = {
        name: ("language_model" in name, len(blocks) == layers, _size(blocks))
        for name, blocks in model.named_modules()
        if isinstance(blocks, nn.ModuleList) and all(any(block.children()) for block in blocks)
    }
    if not lists:
        raise api.UserError("it has no list of blocks to shard")
    return max(lists, key=lists.__getitem__)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def stored_buffers(model: nn.Module) -> tuple[str, ...]:
    saved = model.state_dict().keys()
    return tuple(name for name, _ in model.named_buffers() if name in saved)


def as_arrays(model: nn.Module) -> list[str]:
    """Core holds arrays of real numbers. Make scalars such, and return their names."""
    scalars = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        values = tensor if tensor.dim() else tensor.detach().view(1)
        if isinstance(tensor, nn.Parameter):
            values = tensor if tensor.dim() else nn.Parameter(values, tensor.requires_grad)
        elif not tensor.is_floating_point():
            values = values.float()  # a table of indices, which fp32 holds exactly
        if values is not tensor:
            setattr(model.get_submodule(owner), attribute, values)
        scalars += [] if tensor.dim() else [name]
    return scalars


def check_tensors(model: nn.Module, blocks: str) -> None:
    """Refuse weights that cannot be sharded or stored."""
    for name, tensor in model.state_dict().items():
        if not (tensor.numel() and tensor.is_floating_point()):
            raise api.UserError(f"its weight {name} is not an array of real numbers")
    if sum(buffer.numel() for buffer in model.buffers()) > _MAX_BUFFER_VALUES:
        raise api.UserError("its masks and tables are too large. Lower its number of positions")
    owners: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        in_block = name.startswith(f"{blocks}.")
        owner = name.removeprefix(f"{blocks}.").partition(".")[0] if in_block else ""
        if owners.setdefault(parameter, owner) != owner:
            raise api.UserError(f"its blocks share weights, such as {name}")


def key_map(model: Any) -> api.KeyMap:
    renamed: dict[str, str] = {}
    experts: dict[str, dict[int, list[str]]] = {}
    forms = list(transformers_private.stored_forms(model))
    for key, name, place in forms:
        if place == transformers_private.REARRANGED:
            continue
        if place is not None:
            experts.setdefault(name, {}).setdefault(place, []).append(key)
        elif key != name:
            renamed[name] = key
    # A checkpoint that also sees or hears holds this model within a wrapper.
    text = model.config.get_text_config()
    layers = getattr(text, "num_hidden_layers", 0)
    further = max(getattr(text, key, 0) or 0 for key in _FURTHER_LAYERS)
    carried = [rf"^model\.layers\.{layers + n}\." for n in range(further)]
    carried += [key for key in transformers_private.ignored_keys(model) if _FURTHER.search(key)]
    plain = {name for _, name, place in forms if place != transformers_private.REARRANGED}
    is_alone = model.config.get_text_config() is model.config
    wrapped = (_OTHER_SENSES,) if is_alone else ()
    return api.KeyMap(
        optional_prefix=f"{model.base_model_prefix}.",
        stacked={
            name: tuple(_pattern(keys) for _, keys in sorted(places.items()))
            for name, places in experts.items()
        },
        renamed=renamed,
        optional_parts=("language_model",) if is_alone else (),
        unused=(_COMPUTED, *wrapped, *transformers_private.ignored_keys(model)),
        carried=tuple(carried),
        rearranged=_rearranged(model, plain - {*model.scalars}),
    )


def _rearranged(model: Any, plain: set[str]) -> tuple[api.Rearrangement, ...]:
    """A group for each weight that is stored alone, and one for the others of each block."""

    def to_disk(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        own = {name: t.view(()) if name in model.scalars else t for name, t in tensors.items()}
        return transformers_private.as_stored(model, own)

    state, groups = model.state_dict(), dict[str, dict[str, tuple[int, ...]]]()
    stored = to_disk(state) if state.keys() - plain else {}
    for name in (name for name in state if name not in plain):
        try:
            own = to_disk({name: state[name]})
            is_alone = all(stored[key].shape == part.shape for key, part in own.items())
        except Exception:  # a conversion fails in its own way when a partner is missing
            is_alone = False
        group = name if is_alone else re.sub(r"(\.\d+\.).*", r"\1", name)
        groups.setdefault(group, {})[name] = tuple(state[name].shape)
    return tuple(api.Rearrangement(shapes, to_disk) for shapes in groups.values())


def _pattern(keys: list[str]) -> str:
    """One key for all experts, with `{}` where theirs differ."""
    columns = zip(*(key.split(".") for key in keys), strict=True)
    return ".".join("{}" if len(set(parts)) > 1 else parts[0] for parts in columns)
