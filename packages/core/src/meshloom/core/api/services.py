"""What core does for plugins.

Core imports the contracts, so they cannot import core. Core registers each of these functions in
the entry-point group `meshloom.services`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any, cast

from meshloom.core.api.data import DataContext, Tokenizer
from meshloom.core.api.kernels import Kernel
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


def verified(
    name: str,
    kernels: Kernel | Sequence[Kernel],
    reference: Callable[..., Any],
    trial: Callable[..., Iterable[tuple[Any, ...]]],
) -> Callable[..., Any]:
    """Return a function that computes `reference`, by a kernel wherever one has passed its check.

    A kernel is checked before its first call with each device, dtype, width and value of a number.
    One that raises or disagrees keeps only the calls for which it has already passed, and one line
    says so. A dry run checks none.

    Args:
        name: The operation, for that line.
        kernels: One or several, in order of preference. Each may return None to pass a call on.
        reference: The same in plain torch. A check gives it fp32 in place of 16-bit floats.
        trial: Takes a call's arguments, and yields small, seeded ones of the same kind. The
            gradients of those that require one are compared too.
    """
    return cast("Callable[..., Any]", service("verified")(name, kernels, reference, trial))
