"""`meshloom summary` as a function."""

from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup.auto import find_hardware, resolve
from meshloom.core.setup.param_counts import Summary, summarise
from meshloom.core.setup.run_setup import set_up_run


def summary(recipe: Recipe, world_size: int = 1, depth: int = 2) -> Summary:
    """Count the parameters of a recipe's model on `world_size` ranks, from its config alone."""
    setup = set_up_run(recipe, world_size)
    return summarise(resolve(setup, find_hardware(recipe, 1), steps=1, longest=1), depth)
