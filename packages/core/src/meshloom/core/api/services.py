"""What core does for plugins. These import core late, because core imports the contracts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from meshloom.core.api.data import DataContext
from meshloom.core.api.weights import StoredModel, StoredWeights

if TYPE_CHECKING:
    from torch import Tensor

    from meshloom.core.recipe.schema import Recipe


def load_recipe(arguments: Sequence[str], *, needs_data: bool = True) -> Recipe:
    """Read `[RECIPE] [key=value ...]`. Without `needs_data`, `data.train` may be left out."""
    from meshloom.core.recipe import loading

    return loading.load_recipe(arguments, needs_data=needs_data)


def data_context(recipe: Recipe) -> DataContext:
    """What the data plugin is told about a run, with the image tokens of a vision model."""
    from meshloom.core.model import sources

    return sources.data_context(recipe)


def open_model(source: str) -> StoredModel:
    """Open a `model.source` with whichever installed format reads it."""
    from meshloom.core.model import sources

    return sources.open_model(source)


def by_parameter(model: StoredModel) -> StoredWeights:
    """A model's weights under the names of its parameters, with experts fused and ties once.

    If they do not fit the family of its config, they keep their keys on disk.
    """
    from meshloom.core.model import initial_weights

    return initial_weights.by_parameter(model)


def count_rows(groups: Tensor, count: int) -> list[int]:
    """How often each of `range(count)` stands in `groups`. A dry run assumes an even spread."""
    from meshloom.core.utils.torch_private import is_fake

    if is_fake(groups):
        return [len(part) for part in groups.tensor_split(count)]
    counts: list[int] = groups.bincount(minlength=count).tolist()
    return counts
