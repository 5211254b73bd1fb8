"""Compare tensors, each by its relative L2 error."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from meshloom.conformance.checks import require
from meshloom.core import api

if TYPE_CHECKING:
    from torch import Tensor


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference over that of `expected`. Another shape or a NaN is infinite."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    if found.equal(expected):
        return 0.0  # also when both are zero
    error = float((found - expected).norm() / expected.norm())
    return math.inf if math.isnan(error) else error


def assert_close(
    found: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    tolerance: float,
    what: str = "tensors",
) -> float:
    """Compare two sets of tensors by name, and return the largest error."""
    require(expected, f"There are no {what} to compare.")
    odd = sorted(found.keys() ^ expected.keys())
    require(not odd, f"Only one side has these {what}: {api.listing(odd, 4)}.")
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    wrong = sorted((n for n in errors if errors[n] > tolerance), key=lambda name: -errors[name])
    worst = api.listing((f"{name} by {errors[name]:.1e}" for name in wrong), 3)
    require(not wrong, f"The {what} differ (relative, above {tolerance:.0e}): {worst}.")
    return max(errors.values())


def assert_identical(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], what: str = "tensors"
) -> None:
    assert_close(found, expected, 0, what)


def within(error: float) -> str:
    return f"within {error:.0e}" if error else "identical"
