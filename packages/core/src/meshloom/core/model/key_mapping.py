"""Translate between a model's parameters and the keys on disk, by the family's key map."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from meshloom.core.api import Box, Computed, KeyMap, LazyTensor, Weights, listing
from meshloom.core.model import rearranging
from meshloom.core.model.parameters import ParamInfo


@dataclass
class Match:
    """The stored tensors that fit the model, by parameter name, and all that does not fit."""

    found: dict[str, LazyTensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshaped: list[str] = field(default_factory=list)
    unused: dict[str, LazyTensor] = field(default_factory=dict)
    """The tensors that the family expects, and has no use for, by their keys on disk."""
    diverged: bool = False
    """Whether two weights that the model ties are stored with different values."""
    fewer_rows: dict[str, LazyTensor] = field(default_factory=dict)
    """Those of the mis-shaped that only lack rows, as after growing the vocabulary."""
    row_faults: dict[str, str] = field(default_factory=dict)
    """The entry in `misshaped` of each of those."""

    def faults(self) -> list[str]:
        kinds = {
            "missing": self.missing,
            "unexpected": self.unexpected,
            "mis-shaped": self.misshaped,
        }
        return [f"{len(keys)} {kind}: {listing(keys, 20)}" for kind, keys in kinds.items() if keys]


def disk_keys(name: str, shape: tuple[int, ...], keys: KeyMap) -> dict[str, Box]:
    """For stacked experts, each key on disk and its place in the parameter; else nothing."""
    if not (parts := len(keys.of_expert(name, 0))):
        return {}
    rows = shape[1] // parts
    return {
        key: (slice(expert, expert + 1), slice(at * rows, (at + 1) * rows), slice(0, shape[2]))
        for expert in range(shape[0])
        for at, key in enumerate(keys.of_expert(name, expert))
    }


def match(weights: Sequence[ParamInfo], stored: Weights, keys: KeyMap) -> Match:
    """Pair parameters with stored tensors. Only tied weights that are stored twice are read."""
    left = _normalised(_unwrapped(stored, weights[0].name), weights, keys)
    for group in keys.rearranged:
        shapes = rearranging.stored_shapes(group)
        if all(getattr(left.get(bare(key, keys)), "shape", None) == shapes[key] for key in shapes):
            left |= rearranging.from_disk(group, {key: left.pop(bare(key, keys)) for key in shapes})
    result = Match()
    for weight in weights:
        on_disk = [bare(keys.on_disk(name), keys) for name in weight.names]
        # A plain state dict has the model's own names.
        present = [key for key in dict.fromkeys([*on_disk, *weight.names]) if key in left]
        parts = {} if present else disk_keys(weight.name, weight.rule.shape, keys)
        if parts:
            _match_stacked(weight, {bare(k, keys): box for k, box in parts.items()}, left, result)
            continue
        key, *twins = present or on_disk[:1]
        tensor = left.pop(key, None)
        if _fits(key, tensor, weight.rule.shape, result) and tensor:
            result.found[weight.name] = tensor
            differing = [twin for twin in twins if not _equal(tensor, left[twin])]
            result.diverged |= bool(differing)
            result.unexpected += [f"{twin} (differs from {key}, its tie)" for twin in differing]
        elif tensor and _lacks_only_rows(tensor.shape, weight.rule.shape):
            result.fewer_rows[weight.name] = tensor
            result.row_faults[weight.name] = result.misshaped[-1]
        for twin in twins:
            del left[twin]
    spelled = {id(tensor): key for key, tensor in stored.items()}
    for key, tensor in left.items():
        if any(re.search(pattern, key) for pattern in (*keys.unused, *keys.carried)):
            result.unused[spelled.get(id(tensor), key)] = tensor
        elif not tensor.optional:
            result.unexpected.append(f"{key} {list(tensor.shape)}")
    return result


def _unwrapped(stored: Weights, known: str) -> Weights:
    """Drop the prefix that a wrapper, such as a LightningModule, put before every key."""
    for prefix in (key.removesuffix(known) for key in stored if key.endswith(f".{known}")):
        if all(key.startswith(prefix) for key in stored):
            return {key.removeprefix(prefix): tensor for key, tensor in stored.items()}
    return stored


def carried(tensors: Weights, keys: KeyMap) -> dict[str, LazyTensor]:
    """Those of a source's tensors that an export copies."""
    return {k: t for k, t in tensors.items() if any(re.search(one, k) for one in keys.carried)}


def bare(key: str, keys: KeyMap) -> str:
    """The key without the parts that only some checkpoints have."""
    return ".".join(part for part in key.split(".") if part not in keys.optional_parts)


def _normalised(
    stored: Weights, weights: Sequence[ParamInfo], keys: KeyMap
) -> dict[str, LazyTensor]:
    short = {bare(key, keys): tensor for key, tensor in stored.items()}
    stored = short if len(short) == len(stored) else stored  # no tensor may hide another
    headless = not any(key.startswith(keys.optional_prefix) for key in stored)
    headless &= keys.on_disk(weights[0].name) not in stored
    prefix = keys.optional_prefix if headless else ""
    obsolete = tuple(f".{ending}" for ending in keys.obsolete)
    return {prefix + key: tensor for key, tensor in stored.items() if not key.endswith(obsolete)}


def _fits(key: str, tensor: LazyTensor | None, shape: tuple[int, ...], result: Match) -> bool:
    if tensor is None:
        result.missing.append(f"{key} {list(shape)}")
    elif tensor.shape != shape:
        result.misshaped.append(f"{key} (stored {list(tensor.shape)}, model {list(shape)})")
    return tensor is not None and tensor.shape == shape


def _lacks_only_rows(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(stored) == len(wanted) and stored[1:] == wanted[1:] and stored < wanted


def _equal(one: LazyTensor, other: LazyTensor) -> bool:
    same = (torch.equal(one.read(box), other.read(box)) for box in one.row_boxes())
    return one.shape == other.shape and all(same)


def _match_stacked(
    weight: ParamInfo, parts: dict[str, Box], left: dict[str, LazyTensor], result: Match
) -> None:
    tensors = {key: left.pop(key, None) for key in parts}
    fitting = [_fits(key, tensors[key], _sides(box)[1:], result) for key, box in parts.items()]
    if all(fitting):
        pieces = [(parts[key], tensor) for key, tensor in tensors.items() if tensor]
        result.found[weight.name] = Computed(weight.rule.shape, partial(_read_stacked, pieces))


def _sides(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def _read_stacked(pieces: list[tuple[Box, LazyTensor]], box: Box) -> torch.Tensor:
    experts, rows, columns = box
    read = []
    for (expert, held, _), tensor in pieces:
        start, stop = max(rows.start, held.start), min(rows.stop, held.stop)
        if experts.start <= expert.start < experts.stop and start < stop:
            read.append(tensor.read((slice(start - held.start, stop - held.start), columns)))
    return torch.cat(read).view(_sides(box))


def to_disk(weights: Weights, keys: KeyMap) -> dict[str, LazyTensor]:
    """The tensors of a model under their keys on disk."""
    stored: dict[str, LazyTensor] = {}
    left = dict(weights)
    for group in keys.rearranged:
        if all(name in left and left[name].shape == shape for name, shape in group.shapes.items()):
            stored |= rearranging.to_disk(group, {name: left.pop(name) for name in group.shapes})
    for name, tensor in left.items():
        parts = disk_keys(name, tensor.shape, keys)
        experts = {key: _expert(tensor, box) for key, box in parts.items()}
        stored |= experts or {keys.on_disk(name): tensor}
    return stored


def _expert(stacked: LazyTensor, where: Box) -> LazyTensor:
    def read(box: Box) -> torch.Tensor:
        rows = slice(where[1].start + box[0].start, where[1].start + box[0].stop)
        return stacked.read((where[0], rows, box[1]))[0]

    return Computed(_sides(where)[1:], read)
