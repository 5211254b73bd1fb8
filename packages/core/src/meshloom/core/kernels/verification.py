"""Compare a kernel with its reference on the user's own device, before any step relies on it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.core.utils import torch_private
from meshloom.core.utils.console import log

_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3}
_FP32_TOLERANCE = 1e-4

Trial = Callable[..., Iterable[tuple[Any, ...]]]


def verified(
    name: str,
    kernels: api.Kernel | Sequence[api.Kernel],
    reference: Callable[..., Any],
    trial: Trial | None,
) -> Callable[..., Any]:
    """Implements `api.verified`. Without a trial, nothing is checked."""
    candidates = [kernels] if callable(kernels) else list(kernels)
    passed: dict[tuple[api.Kernel, Hashable], bool | None] = {}
    failed: set[api.Kernel] = set()

    def run(*arguments: Any) -> Any:
        variant = tuple(map(_variant, arguments))
        is_dry_run = any(map(torch_private.is_fake, arguments))
        for kernel in candidates:
            if trial and not is_dry_run:
                # An earlier verdict stands: a block must recompute with the kernel that it ran.
                if (kernel, variant) not in passed and kernel not in failed:
                    with _apart_from_the_step():
                        passed[kernel, variant] = passes(name, kernel, reference, trial(*arguments))
                    if passed[kernel, variant] is False:
                        failed.add(kernel)
                if not passed.get((kernel, variant)):
                    continue
            if (result := kernel(*arguments)) is not None:
                return result
        return reference(*arguments)

    return run if candidates else reference


def passes(
    name: str, kernel: api.Kernel, reference: Callable[..., Any], trials: Iterable[tuple[Any, ...]]
) -> bool | None:
    """Whether `kernel` agrees with `reference`, or None if it takes none of the trials."""
    try:
        taken = [_agrees(kernel, reference, arguments) for arguments in trials]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a compiler or a driver raises
        lines = [line for line in str(error).splitlines() if line.strip()]
        cause = " ".join(lines[:1] + lines[1:][-1:]) or type(error).__name__
        log.warning("Steps are slower: a kernel for %s failed its check (%s).", name, cause)
        return False
    return any(taken) or None


def random_like(like: Tensor, *shape: int, seed: int = 0) -> Tensor:
    """Normal values for a trial, of `like`'s dtype and device. The run's random state stays."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return values.to(like.device, like.dtype)


def _variant(argument: Any) -> Hashable:
    """What a compiler may specialise on. The number of tokens is no part of it."""
    if isinstance(argument, Tensor):
        has_width = argument.is_floating_point() and argument.dim() > 0
        return argument.dtype, argument.device, argument.shape[-1] if has_width else None
    return argument if isinstance(argument, int | float | str | torch.dtype) else None


@contextmanager
def _apart_from_the_step() -> Iterator[None]:
    """A block that is recomputed or offloaded must not see the tensors that a trial saves."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept),
        torch_private.without_dispatch_modes(),
    ):
        yield


def _agrees(kernel: api.Kernel, reference: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    """Return whether the kernel takes these arguments, and raise if its result is wrong."""
    given = [leaf for leaf in torch_private.leaves(arguments) if isinstance(leaf, Tensor)]
    with torch.autocast(given[0].device.type, enabled=False):
        if (found := _results(kernel, arguments, torch.clone)) is None:
            return False
        expected = _results(reference, arguments, _widened)
    assert expected is not None
    # A gradient has passed through the narrowest input's dtype, whatever its own.
    narrowest = max(_TOLERANCES.get(x.dtype, _FP32_TOLERANCE) for x in given)
    for least, ours, theirs in zip((_FP32_TOLERANCE, narrowest), found, expected, strict=True):
        for one, other in zip(ours, theirs, strict=True):
            if one.shape != other.shape:
                raise ValueError(f"its result is {list(one.shape)}, and not {list(other.shape)}")
            gap = (one.cpu().double() - (wanted := other.cpu().double())).norm()
            if not gap <= max(least, _TOLERANCES.get(one.dtype, 0)) * wanted.norm():
                raise ValueError(f"its result is off by {gap / wanted.norm():.0e}")
    return True


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _TOLERANCES else tensor.clone()


def _results(
    function: Callable[..., Any], arguments: tuple[Any, ...], copy: Callable[[Tensor], Tensor]
) -> tuple[list[Tensor], list[Tensor]] | None:
    """The outputs for copies of the arguments, and the gradients of those that require one."""
    copies = torch_private.map_tensors(copy, arguments)
    if (result := function(*copies)) is None:
        return None
    outputs = [leaf for leaf in torch_private.leaves(result) if leaf is not None]
    inputs = [x for x in torch_private.leaves(copies) if getattr(x, "requires_grad", False)]
    gradients: Sequence[Tensor] = ()
    if inputs:
        upstream = [random_like(output, *output.shape, seed=99) for output in outputs]
        gradients = torch.autograd.grad(outputs, inputs, upstream)
    return [output.detach() for output in outputs], list(gradients)
