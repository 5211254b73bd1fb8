"""Read and write the weights whose values lie in another order on disk, a group at a time."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor

from meshloom.core import api

_Group = Callable[[], Mapping[str, Tensor]]


def stored_shapes(group: api.Rearrangement) -> dict[str, tuple[int, ...]]:
    empty = {name: torch.empty(shape, device="meta") for name, shape in group.shapes.items()}
    return {key: tuple(tensor.shape) for key, tensor in group.to_disk(empty).items()}


def to_disk(group: api.Rearrangement, weights: api.Weights) -> api.Weights:
    """The group's `weights` under their keys on disk."""

    def compute() -> Mapping[str, Tensor]:
        return group.to_disk({name: weights[name].whole() for name in group.shapes})

    return _lazy(stored_shapes(group), compute)


def from_disk(group: api.Rearrangement, stored: api.Weights) -> api.Weights:
    """The group's weights by name. Sending the values' numbers to disk shows where each went."""
    sizes = [math.prod(shape) for shape in group.shapes.values()]

    def by_name(flat: Tensor) -> dict[str, Tensor]:
        pairs = zip(group.shapes.items(), flat.split(sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in pairs}

    def compute() -> Mapping[str, Tensor]:
        flat = torch.full((sum(sizes),), torch.nan)
        for key, places in group.to_disk(by_name(torch.arange(len(flat)))).items():
            flat[places] = stored[key].whole().float()
        if flat.isnan().any():
            raise api.UserError(f"{api.listing(stored)} do not give every value of the model's.")
        return by_name(flat)

    return _lazy(group.shapes, compute)


def _lazy(shapes: Mapping[str, tuple[int, ...]], compute: _Group) -> api.Weights:
    def read(name: str, box: api.Box) -> Tensor:
        return _latest(compute)[name][box].clone()

    return {name: api.Computed(shape, partial(read, name)) for name, shape in shapes.items()}


@lru_cache(maxsize=1)
def _latest(compute: _Group) -> Mapping[str, Tensor]:
    return compute()
