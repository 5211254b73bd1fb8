"""From a recipe to a model that is ready to run: the layout, `auto` values and weights."""
