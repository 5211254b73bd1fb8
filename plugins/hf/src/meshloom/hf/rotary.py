"""Rotary embeddings whose frequencies follow the length of the sequence.

transformers takes that length from the largest position of a call, and remembers it. In a packed
micro-batch, each example's answer would then depend on its neighbours.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshloom.core import api


def _kinds(module: nn.Module) -> list[str]:
    kind = getattr(module, "rope_type", None)
    return [str(one) for one in (kind.values() if isinstance(kind, dict) else [kind])]


def by_length(model: nn.Module) -> list[nn.Module]:
    """The rotary modules whose frequencies depend on the length."""
    return [
        module
        for module in model.modules()
        if any(kind == "longrope" or "dynamic" in kind for kind in _kinds(module))
    ]


def forget_lengths(model: nn.Module) -> None:
    """Make the next call compute its frequencies anew."""
    for module in by_length(model):
        for name in vars(module):
            if name.endswith("max_seq_len_cached"):
                setattr(module, name, 0)


@contextmanager
def by_example(modules: list[nn.Module], batch: api.MicroBatch) -> Iterator[None]:
    """Within this, `modules` give each example the frequencies that it would get alone."""
    with ExitStack() as hooks:
        for module in modules:
            hook = partial(_each_alone, batch)
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def _each_alone(
    batch: api.MicroBatch, module: nn.Module, args: Any, kwargs: dict[str, Any], packed: Any
) -> tuple[Tensor, ...]:
    hidden, rest = args[0], args[2:]
    options = {name: value for name, value in kwargs.items() if name != "position_ids"}
    tables = {}
    for length in set(batch.lengths):
        forget_lengths(module)
        positions = torch.arange(length, device=hidden.device)[None]
        tables[length] = module.forward(hidden, positions, *rest, **options)
    cosines_and_sines = zip(*(tables[length] for length in batch.lengths), strict=True)
    return tuple(torch.cat(parts, dim=1)[:, batch.held] for parts in cosines_and_sines)


def switches_after(body: Any) -> int | None:
    """The length beyond which longrope turns to its other frequencies."""
    parameters = getattr(body.config, "rope_parameters", None) or {}
    is_long = parameters.get("rope_type") == "longrope"
    return int(parameters["original_max_position_embeddings"]) if is_long else None
