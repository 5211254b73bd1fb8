"""Start a Triton program."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from meshloom.core.utils.torch_private import is_fake


@torch.compiler.disable  # type: ignore[untyped-decorator]
def launch(program: str, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
    """Run `MODULE.FUNCTION` of the folder `programs`. A dry run has only allocated the results."""
    if math.prod(grid) and not is_fake(arguments[0]):
        find(program)[tuple(grid)](*arguments, **constants)


def find(program: str) -> Any:
    module, name = program.split(".")
    return getattr(importlib.import_module(f"{__package__}.programs.{module}"), name)


def tiles(count: int, size: int) -> int:
    """How many tiles of `size` cover `count`."""
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least one that is not below `count`. A tile's sides must be such."""
    return 1 << (count - 1).bit_length()
