"""What the quantisation methods share: their settings, the stored tensors and the lazy result."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from meshloom.checkpoint.files import StoredTensor
from meshloom.core import api

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_VALUES_PER_READ = 1 << 22


@dataclass
class Dequantized(api.LazyTensor):
    """A weight that is dequantised a few rows at a time, and only where it is read."""

    shape: tuple[int, ...]
    compute: Callable[[api.Box], Tensor]
    """Returns a part of the weight as it is stored, whatever `transposed` is."""
    name: str
    """The key and its source, for errors."""
    dtype: torch.dtype = torch.float32
    transposed: bool = False
    """Whether the stored matrix is the transpose of this one."""

    def read(self, box: api.Box) -> Tensor:
        first, *rest = box[::-1] if self.transposed else box
        values = torch.empty([side.stop - side.start for side in (first, *rest)], dtype=self.dtype)
        step = max(_VALUES_PER_READ // max(math.prod(values.shape[1:]), 1), 1)
        for at in range(0, len(values) if values.numel() else 0, step):
            rows = slice(first.start + at, min(first.start + at + step, first.stop))
            values[at : at + step] = self.finite(self.compute((rows, *rest)))
        return values.T.contiguous() if self.transposed else values

    def finite(self, values: Tensor) -> Tensor:
        if not all(map(math.isfinite, values.aminmax())):
            raise api.UserError(
                f"{self.name} is damaged: its codes and scales give values that are not finite. "
                "Copy or fetch it again."
            )
        return values


class PackedTensors:
    """The tensors of a quantised model. A method takes those that it knows, and `rest` is plain."""

    def __init__(self, source: str, method: str, tensors: api.Weights) -> None:
        self.source, self.method = source, method
        self.rest = {key: t for key, t in tensors.items() if isinstance(t, StoredTensor)}

    def stems(self, *endings: str) -> list[str]:
        """The keys that have one of these endings, without it and each once."""
        found = (key.removesuffix(end) for key in self.rest for end in endings if key.endswith(end))
        return list(dict.fromkeys(found))

    def take(
        self, key: str, dtypes: Collection[torch.dtype], shape: tuple[int | None, ...] | None = None
    ) -> StoredTensor:
        """Remove a tensor from `rest`, and check it. In `shape`, None stands for any size."""
        if (tensor := self.rest.pop(key, None)) is None:
            raise self.damaged(f"{key} is missing")
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            found = tensor.dtype or "of an unknown type"
            raise self.damaged(f"{key} is {found} and not {wanted}".replace("torch.", ""))
        if shape is not None and not _fits(tensor.shape, shape):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.damaged(f"{key} has the shape {list(tensor.shape)} and not [{wanted}]")
        return tensor

    def drop(self, *endings: str) -> None:
        self.rest = {key: tensor for key, tensor in self.rest.items() if not key.endswith(endings)}

    def name(self, key: str) -> str:
        return f"{key} of {self.source}"

    def damaged(self, cause: str) -> api.UserError:
        return api.UserError(
            f"The {self.method} weights of {self.source} are damaged, or in a layout that meshloom "
            f"does not know: {cause}. Copy or fetch them again, or use the unquantised original."
        )


class Method(BaseModel):
    """A `quant_method`. Its fields are the keys of `quantization_config` that decide the values."""

    fits_bfloat16: ClassVar[bool] = False
    """Whether bfloat16 holds every dequantised value exactly."""
    keeps_orientation: ClassVar[bool] = True
    """False if every matrix is stored as [outputs, inputs], whichever way its layer holds it."""

    quant_method: str

    @classmethod
    def parse(cls, settings: Mapping[str, Any], source: str) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise api.UserError(
                f"{source} is in a form of {settings['quant_method']} that meshloom does not read "
                f"(quantization_config: {first_fault(error)}). Use its unquantised original."
            ) from None

    def check_installed(self, source: str) -> None:
        """Raise `UserError` if a library that `dequantize` needs is missing."""

    @abstractmethod
    def dequantize(self, packed: PackedTensors) -> Mapping[str, Dequantized]:
        """Take the quantised tensors from `packed`, and return their weights by plain key."""


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    where, value = ".".join(map(str, fault["loc"])), fault["input"]
    found = "" if isinstance(value, dict) else f" is {repr(value)[:60]}"
    cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{where}{found}: {cause}" if where else cause


def covering(side: slice, block: int) -> tuple[slice, slice]:
    """The blocks that hold a range of values, and that range within those blocks."""
    first = side.start // block
    within = slice(side.start - first * block, side.stop - first * block)
    return slice(first, blocks_in(side.stop, block)), within


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in pairs)
