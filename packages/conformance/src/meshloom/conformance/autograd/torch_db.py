"""The entries of torch's own `autograd_function_db`, declared as a plugin would declare them."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from meshloom.conformance import torch_private
from meshloom.core import api


def _sort(x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    order = x.argsort(dim)
    return x.take_along_dim(order, dim), order, order.argsort(dim)


# torch gives these no references.
_REFERENCES: dict[str, Callable[..., Any]] = {
    "NumpyCube": lambda x: (x**3, 3 * x**2),
    "NumpyExpMarkDirty": torch.exp,
    "NumpyMul": torch.mul,
    "NumpyCubeNotComposable": lambda x: x**3,
    "NumpySort": _sort,
    "NumpyTake": lambda x, order, inverse, dim: x.take_along_dim(order, dim),
    "Select": lambda x, index: x[index],
    "CubeGenVmap": lambda x: (x**3, 3 * x**2),
    "MulGenVmap": torch.mul,
    "SortGenVmap": _sort,
    "SelectGenVmap": lambda x, index: x[index],
    "ScaleGradGenVmap": torch.clone,
    "ZeroGradientsGenVmap": lambda x, y: (x.clone(), y.clone()),
    "ForwardHasDefaultArgs": lambda x: x[2],
}
ON_SORTED_ROWS = "NumpySort on sorted rows"
NAMES = (*_REFERENCES, ON_SORTED_ROWS)
_WRONG_GRADIENTS = (
    "CubeGenVmap",
    "NumpyCubeNotComposable",
    "ScaleGradGenVmap",
    "ZeroGradientsGenVmap",
)


def is_wrong(name: str, device_type: str) -> bool:
    """Whether an entry is wrong as torch ships it, so that the suite must fail it."""
    # NumpySort returns its input unsorted, and has the backward of a sort. The two agree only on
    # rows that were sorted already. NumpyExpMarkDirty overwrites what `.cpu()` gives, which on
    # other devices is a copy.
    writes_to_a_copy = name == "NumpyExpMarkDirty" and device_type != "cpu"
    return name in _WRONG_GRADIENTS or name == "NumpySort" or writes_to_a_copy


@cache
def _infos() -> dict[str, Any]:
    found = torch_private.autograd_function_db()
    return {info.name.removesuffix("AutogradFunction"): info for info in found}


@cache
def _samples(name: str, dtype: torch.dtype) -> list[Any]:
    info = _infos()[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return list(info.sample_inputs_func(info, "cpu", dtype, requires_grad=True))


def shipped_names() -> list[str]:
    return list(_infos())


@cache
def entry(name: str) -> api.AutogradFunction:
    """The declaration of one of `NAMES`."""
    original = "NumpySort" if name == ON_SORTED_ROWS else name
    info = _infos()[original]
    optional: dict[api.AutogradFeature, bool] = {
        "double_backward": info.supports_gradgrad,
        "forward_mode": info.supports_forward_ad,
        "forward_over_backward": info.supports_fwgrad_bwgrad,
        "vmap": True,
    }
    features = api.AutogradFunction.supports | {key for key, has in optional.items() if has}

    class Entry(_FromOpInfo):
        supports: ClassVar[frozenset[api.AutogradFeature]] = features
        in_place: ClassVar[tuple[int, ...]] = (0,) if info.inplace_variant else ()
        non_differentiable: ClassVar[tuple[int, ...]] = (1, 2) if "Sort" in name else ()

    operation = info.inplace_variant or info.op
    return Entry(name=original, operation=operation, sorts_rows=name == ON_SORTED_ROWS)


class _FromOpInfo(api.AutogradFunction):
    name: str
    operation: Callable[..., Any]
    sorts_rows: bool

    dtypes: ClassVar[tuple[str, ...]] = ("float64", "float32", "float16")  # numpy has no bf16

    def build(self) -> type[torch.autograd.Function]:
        found = getattr(self.operation, "__self__", None) or self.operation.__globals__[self.name]
        return cast("type[torch.autograd.Function]", found)

    def samples(self, draw: api.Draw) -> Iterator[tuple[Any, ...]]:
        for sample in _samples(self.name, draw.dtype):
            first = sample.input
            if self.sorts_rows:  # and apart, so that a small change leaves them sorted
                first = first.sort().values + torch.arange(first.shape[-1])
            yield tuple(_placed(value, draw) for value in (first, *sample.args))

    def call(self, *arguments: Any) -> Any:
        return self.operation(*arguments)

    def call_for_gradcheck(self, *arguments: Any) -> Any:
        """Go through the entry's `gradcheck_wrapper`."""
        wrapper = _infos()[self.name].gradcheck_wrapper
        if list(inspect.signature(wrapper).parameters) == ["y", "ind"]:
            # The sorts' wrapper takes values and indices, and not the operation as others do.
            return wrapper(*self.call(*arguments)[:2])
        return wrapper(self.call, *arguments)

    def reference(self, *arguments: Any) -> Any:
        return _REFERENCES[self.name](*arguments)


def _placed(value: Any, draw: api.Draw) -> Any:
    if not isinstance(value, Tensor):
        return value
    kept = value.detach() if draw.rows else value.detach()[..., :0]
    return kept.to(draw.device, copy=True).requires_grad_(value.requires_grad)
