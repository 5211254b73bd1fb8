"""The checks of a model family."""
