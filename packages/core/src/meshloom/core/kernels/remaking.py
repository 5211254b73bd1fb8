"""Recompute what is cheap. A tensor may say how to make it again from others that are kept anyway,
and a projection then keeps those in its place.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from meshloom.core.utils.torch_private import viewed, writes_to

_MARK = "meshloom_remake"


@dataclass(frozen=True)
class Remake:
    function: Callable[..., Tensor]
    """Returns the same values in the same order, in any shape."""
    sources: tuple[Tensor, ...]
    writes: int = 0


def offer(result: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Mark `result` as equal to `function(*sources)`, and return it."""
    if result.requires_grad:
        kept = tuple(source.detach() for source in sources)
        setattr(result, _MARK, Remake(function, kept, writes_to(result)))
    return result


def offered(tensor: Tensor) -> Remake | None:
    """How to make `tensor` again, also if it is a marked one in another shape."""
    for marked in (tensor, viewed(tensor)):
        remake: Remake | None = getattr(marked, _MARK, None)
        if remake and marked is not None and marked.numel() == tensor.numel():
            in_order = marked.is_contiguous() and tensor.is_contiguous()
            return remake if in_order and writes_to(marked) == remake.writes else None
    return None
