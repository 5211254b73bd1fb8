"""The checks of a custom `autograd.Function`."""
