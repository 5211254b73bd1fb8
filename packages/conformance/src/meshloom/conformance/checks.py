"""What a check is, and how its result is recorded."""

import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from meshloom.core import api


class NotApplicable(Exception):
    """A check has nothing to say about this plugin, or on this machine."""


@dataclass(frozen=True)
class CheckRequest:
    """A plugin to check, and how."""

    name: str
    options: Mapping[str, Any]
    accelerator: str
    compiler: str
    only: Collection[str]

    def wants(self, check: str) -> bool:
        return not self.only or check in self.only


@dataclass(frozen=True)
class Check:
    """Calling it raises if the plugin is wrong, and otherwise returns what was measured."""

    name: str
    function: Callable[[], str]

    def __call__(self) -> str:
        return self.function()

    def outcome(self) -> api.Outcome:
        """Run it, whatever the plugin raises."""
        try:
            return api.Outcome(self.name, "passed", self())
        except NotApplicable as reason:
            return api.Outcome(self.name, "skipped", str(reason))
        except Exception as error:
            return api.Outcome(self.name, "failed", explain(error))


def require(holds: object, fault: str) -> None:
    """An `assert` that `python -O` keeps."""
    if not holds:
        raise AssertionError(fault)


def replay(outcome: api.Outcome) -> str:
    """Act as the check did that ran in another process."""
    if outcome.status == "skipped":
        raise NotApplicable(outcome.detail)
    require(outcome.status == "passed", outcome.detail)
    return outcome.detail


def explain(error: Exception) -> str:
    """The first line says what went wrong. An unexpected error's traceback follows."""
    if isinstance(error, AssertionError | api.UserError | api.RunError) and str(error):
        return cause_first(str(error))
    summary = f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"{summary}\n{''.join(traceback.format_exception(error)).rstrip()}"


def cause_first(message: str) -> str:
    """A rank's report ends in the cause, after its traceback."""
    head, *lines = message.splitlines()
    if not (head.endswith("failed:") and lines):
        return message
    last = max((i for i, line in enumerate(lines) if line.startswith("Traceback")), default=0)
    cause = next((line for line in lines[last + 1 :] if not line.startswith(" ")), "")
    return "\n".join([f"{head} {cause}", *lines])
