"""What `meshloom check` finds, and how it measures a difference."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from meshloom.core.utils.console import printable

INCOMPARABLE = sys.float_info.max
"""The error of a result that is missing or not finite. JSON has no infinity."""
_NEGLIGIBLE = 1e-4
"""A gradient that is smaller than this share of the largest is measured against that share."""


@dataclass(frozen=True)
class Check:
    """One comparison. It has passed if `error` is at most `tolerance`."""

    name: str
    error: float
    tolerance: float
    passed: bool
    detail: str
    """What was compared and where it differs most, or why nothing could be computed."""


@dataclass(frozen=True)
class SkippedCheck:
    """A check that does not apply to the recipe. It proves nothing."""

    name: str
    reason: str


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`. Under torchrun, it is empty on all but the main rank."""

    checks: list[Check] = field(default_factory=list)
    skipped: list[SkippedCheck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How the checked model and data differ from the run's."""

    @property
    def passed(self) -> bool:
        """Whether no check has failed."""
        return all(check.passed for check in self.checks)

    def table(self) -> str:
        """The report for people."""
        lines = [*self.notes, "", f"{'check':<12}{'result':<9}{'error':<10}{'tolerance':<11}detail"]
        for one in self.checks:
            result = "passed" if one.passed else "FAILED"
            error = "-" if one.error == INCOMPARABLE else f"{one.error:.1e}"
            lines.append(f"{one.name:<12}{result:<9}{error:<10}{one.tolerance:<11.1e}{one.detail}")
        if self.skipped:
            lines += ["", "Not checked:", *(f"{one.name:<12}{one.reason}" for one in self.skipped)]
        return printable("\n".join(lines))


class NotApplicable(Exception):
    """Raised with the reason why a check does not apply."""


@dataclass(frozen=True)
class StepOutput:
    """A step's mean loss, and its whole gradients on the CPU, by parameter name."""

    loss: float
    gradients: Mapping[str, Tensor]


def norm(tensor: Tensor) -> float:
    """The L2 norm. torch's own, in fp32 on a CPU, loses digits over millions of values."""
    return math.sqrt(float(tensor.square().sum()))


def ratio(difference: float, scale: float) -> float:
    error = difference / scale if scale else math.inf if difference else 0.0
    return error if math.isfinite(error) else INCOMPARABLE


def relative_error(found: Tensor, expected: Tensor, least_norm: float = 0.0) -> float:
    """The L2 norm of the difference, over that of `expected` or else over `least_norm`."""
    if found.shape != expected.shape:
        return INCOMPARABLE
    return ratio(norm(found - expected), max(norm(expected), least_norm))


def loss_error(found: float, expected: float) -> float:
    """Relative, and absolute for a loss below 1: its rounding does not shrink with it."""
    return ratio(abs(found - expected), max(abs(expected), 1.0))


def gradient_errors(found: StepOutput, expected: StepOutput) -> dict[str, float]:
    """Each gradient's error. One that is only rounding, like a key bias's, must just stay small."""
    largest = max(map(norm, expected.gradients.values()))
    if not (largest or any(one.any() for one in found.gradients.values())):
        raise NotApplicable("every gradient is zero on these examples")
    return {
        f"the gradient of {name}": relative_error(found.gradients[name], one, _NEGLIGIBLE * largest)
        for name, one in expected.gradients.items()
    }


def step_errors(found: StepOutput, expected: StepOutput) -> dict[str, float]:
    return {"the loss": loss_error(found.loss, expected.loss), **gradient_errors(found, expected)}
