"""`meshloom summary` as a function."""

from meshloom.core.recipe.schema import Recipe
from meshloom.core.run.counts import Summary, summarise
from meshloom.core.run.design import design
from meshloom.core.run.ranks import find_hardware
from meshloom.core.run.resolve import resolve


def summary(recipe: Recipe, world_size: int = 1, depth: int = 2) -> Summary:
    """Count the parameters of a recipe's model on `world_size` ranks, from its config alone."""
    plan = design(recipe, world_size)
    return summarise(resolve(plan, find_hardware(recipe, 1), steps=1, longest=1), depth)
