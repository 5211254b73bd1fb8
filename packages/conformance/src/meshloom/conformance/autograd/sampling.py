"""An entry's samples, as functions of the tensors that have gradients."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshloom.core import api

ROWS = 5

Key = tuple[int, int]
"""A rank, and a position among its arguments or outputs."""
Arguments = tuple[Any, ...]


@dataclass
class Sampler:
    """Implements `api.Draw`."""

    device: torch.device
    dtype: torch.dtype
    rows: int = ROWS
    mesh: DeviceMesh | None = None
    rank: int = 0

    def __post_init__(self) -> None:
        seeds = {True: 0, False: 1 + self.rank}
        self._generators = {key: torch.Generator().manual_seed(s) for key, s in seeds.items()}

    def floats(
        self, *shape: int, low: float = -1, high: float = 1, grad: bool = True, shared: bool = False
    ) -> Tensor:
        values = torch.empty(shape).uniform_(low, high, generator=self._generators[shared])
        return values.to(self.device, self.dtype).requires_grad_(grad)

    def integers(self, below: int, *shape: int, shared: bool = False) -> Tensor:
        return torch.randint(below, shape, generator=self._generators[shared]).to(self.device)


def noise(purpose: str, key: Key, like: Tensor) -> Tensor:
    """Seeded values that are far from zero, and exact in every floating-point dtype."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{purpose}{key}".encode()))
    sizes = torch.randint(8, 24, like.shape, generator=generator) / 16
    signs = torch.randint(2, like.shape, generator=generator) * 2 - 1
    signs.view(-1)[:1] = 1  # or the gradients through two scalar outputs could cancel
    return (sizes * signs).to(like.device, like.dtype)


@dataclass(frozen=True)
class Problem:
    """One call: of the Function on this rank, or of its reference for all ranks at once."""

    entry: api.AutogradFunction
    arguments: dict[int, Arguments]
    """By rank."""
    is_reference: bool = False
    arrange: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """Lays a tensor out in memory just before the Function gets it."""

    @property
    def keys(self) -> list[Key]:
        """The arguments that have gradients."""
        return [
            (rank, position)
            for rank, arguments in self.arguments.items()
            for position, value in enumerate(arguments)
            if isinstance(value, Tensor) and value.requires_grad
        ]

    def inputs(self) -> list[Tensor]:
        """Fresh leaves with their values."""
        values = (self.arguments[rank][position] for rank, position in self.keys)
        return [value.detach().clone().requires_grad_() for value in values]

    def filled(self, inputs: Sequence[Tensor]) -> dict[int, list[Any]]:
        """Each rank's arguments, with `inputs` in their places."""
        filled = {rank: list(arguments) for rank, arguments in self.arguments.items()}
        for (rank, position), value in zip(self.keys, inputs, strict=True):
            filled[rank][position] = value
        for arguments in filled.values():
            for position, value in enumerate(arguments):
                if isinstance(value, Tensor):
                    overwritten = position in self.entry.in_place
                    arguments[position] = self.arrange(value.clone() if overwritten else value)
        return filled

    def __call__(self, *inputs: Tensor) -> dict[Key, Tensor]:
        return self.outputs(self.filled(inputs))

    def outputs(
        self, filled: dict[int, list[Any]], call: Callable[..., Any] | None = None
    ) -> dict[Key, Tensor]:
        """`call` takes the place of the entry's own."""
        if self.is_reference and self.entry.ranks > 1:
            results = self.entry.reference(*map(tuple, filled.values()))
        else:
            function = self.entry.reference if self.is_reference else call or self.entry.call
            results = [function(*arguments) for arguments in filled.values()]
        return {
            (rank, position): output
            for rank, result in zip(filled, results, strict=True)
            for position, output in enumerate([result] if isinstance(result, Tensor) else result)
            if isinstance(output, Tensor)
        }

    def differentiable(self, outputs: dict[Key, Tensor]) -> dict[Key, Tensor]:
        return {key: y for key, y in outputs.items() if key[1] not in self.entry.non_differentiable}

    def upstream(self, key: Key, output: Tensor) -> Tensor:
        """The gradient that an output gets."""
        if not self.entry.replicated:
            return noise("upstream", key, output)
        return noise("upstream", (0, key[1]), output) / len(self.arguments)

    def loss(self, outputs: dict[Key, Tensor], *, squared: bool = False) -> Tensor:
        """Unless it is `squared`, the gradients of the outputs are constants."""
        terms = self.differentiable(outputs).items()
        return torch.stack(
            [((y * y if squared else y) * self.upstream(key, y)).sum() for key, y in terms]
        ).sum()


def reference_of(entry: api.AutogradFunction, by_rank: Sequence[Arguments]) -> Problem:
    exact = {rank: tuple(map(on_host, arguments)) for rank, arguments in enumerate(by_rank)}
    return Problem(entry, exact, is_reference=True)


def on_host(value: Any) -> Any:
    """What a reference gets in place of an argument."""
    if not isinstance(value, Tensor):
        return value
    return value.cpu().double() if value.is_floating_point() else value.cpu()


def samples_by_rank(
    entry: api.AutogradFunction, make: Callable[..., Sampler]
) -> Iterator[tuple[Arguments, ...]]:
    """Every rank draws every rank's arguments, so the reference needs no communication."""
    return zip(*(entry.samples(make(rank=rank)) for rank in range(entry.ranks)), strict=True)
