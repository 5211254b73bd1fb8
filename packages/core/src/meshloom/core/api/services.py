"""What core does for plugins.

Core imports the contracts, so they cannot import core. Core registers each of these functions in
the entry-point group `meshloom.services`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any, cast

from meshloom.core.api.data import DataContext, Tokenizer
from meshloom.core.api.weights import StoredModel

if TYPE_CHECKING:
    from torch import Tensor

    from meshloom.core.api.transforms import NamedWeights
    from meshloom.core.recipe.schema import Recipe


@functools.cache
def service(name: str) -> Any:
    """Import core's implementation of a service."""
    points = metadata.distribution("meshloom-core").entry_points
    return points.select(group="meshloom.services")[name].load()


def load_recipe(arguments: Sequence[str], *, needs_data: bool = True) -> Recipe:
    """Read `[RECIPE] [key=value ...]`. Without `needs_data`, `data.train` may be left out."""
    return cast("Recipe", service("load_recipe")(arguments, needs_data=needs_data))


def data_context(recipe: Recipe) -> DataContext:
    """What the data plugin is told about a run, with the image tokens of a vision model."""
    return cast(DataContext, service("data_context")(recipe))


def load_tokenizer(context: DataContext) -> Tokenizer:
    """Load the run's tokenizer as the built-in data source, `files`, does."""
    return cast(Tokenizer, service("load_tokenizer")(context))


def open_model(source: str) -> StoredModel:
    """Open a `model.source` with whichever installed format reads it."""
    return cast(StoredModel, service("open_model")(source))


def by_parameter(model: StoredModel) -> NamedWeights:
    """A model's weights under the names of its parameters, with experts fused and ties once.

    If they do not fit the family of its config, they keep their keys on disk.
    """
    return cast("NamedWeights", service("by_parameter")(model))


def count_rows(groups: Tensor, count: int) -> list[int]:
    """How often each of `range(count)` stands in `groups`. A dry run assumes an even spread."""
    return cast(list[int], service("count_rows")(groups, count))
