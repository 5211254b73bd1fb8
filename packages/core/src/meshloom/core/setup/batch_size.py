"""Turn `train.batch_tokens` into the examples of a step."""

import statistics
from collections.abc import Mapping
from typing import Any

from meshloom.core import api
from meshloom.core.recipe.changes import flattened
from meshloom.core.recipe.schema import Recipe
from meshloom.core.recipe.sections import TrainSection
from meshloom.core.utils.console import log

_PLACES, _EXAMPLES_PER_PLACE = 64, 32


def at_length(recipe: Recipe, length: float) -> Recipe:
    """The recipe with the batch size for examples of this mean length."""
    if (tokens := recipe.train.batch_tokens) is None:
        return recipe
    return recipe.with_values({"train.batch_size": max(round(tokens / length), 1)})


def for_data(recipe: Recipe, data: api.Examples, stored: Mapping[str, Any] | None = None) -> Recipe:
    """The recipe with the batch size for this data, or else that of the run's `stored` recipe."""
    if (tokens := recipe.train.batch_tokens) is None:
        return recipe
    if any(".weight_from_step." in key for key, _ in flattened(recipe.as_dict())):
        raise api.UserError(
            "weight_from_step needs the batch size before the data is read. Give "
            "train.batch_size in place of train.batch_tokens."
        )
    if stored and stored["train"].get("batch_tokens") == tokens:
        sized = recipe.with_values({"train.batch_size": stored["train"]["batch_size"]})
    else:
        sized = at_length(recipe, _mean_length(data))
    size, given = sized.train.batch_size, recipe.train.batch_size
    if given in (size, TrainSection().batch_size):
        log.info("For train.batch_tokens, a step has %d examples.", size)
    else:
        log.warning(
            "A step has %d examples, as train.batch_tokens says. For the %d of train.batch_size, "
            "set train.batch_tokens=null.",
            size,
            given,
        )
    return sized


def _mean_length(data: api.Examples) -> float:
    """Of examples from all over the first epoch, which may be sorted."""
    starts = range(0, len(data), max(len(data) // _PLACES, _EXAMPLES_PER_PLACE))
    return statistics.fmean(
        len(example.input_ids)
        for start in starts
        for example in data.read(0, start, min(start + _EXAMPLES_PER_PLACE, len(data)))
    )
