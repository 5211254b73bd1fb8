"""Starting values that only transformers' own code can draw."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from meshloom.core import api


def as_built(build: Callable[[], nn.Module], seed: int, prefix: str = "") -> api.Weights:
    """The weights that `build` gives from `seed`. All are drawn when the first value is read."""

    @functools.cache
    def drawn() -> Mapping[str, Tensor]:
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(seed)
            return build().state_dict(prefix=prefix)

    def read(name: str, box: api.Box) -> Tensor:
        return drawn()[name][box].clone()

    with torch.device("meta"):
        shapes = {name: tuple(t.shape) for name, t in build().state_dict(prefix=prefix).items()}
    return {n: api.Computed(shape, functools.partial(read, n)) for n, shape in shapes.items()}
