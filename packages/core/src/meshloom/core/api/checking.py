"""What `meshloom plugins check` asks of the conformance kit, and what the kit asks of core."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from meshloom.core.api.component import Component
from meshloom.core.api.data import Example
from meshloom.core.api.model import MicroBatch
from meshloom.core.api.services import service
from meshloom.core.api.transforms import ModelSpec
from meshloom.core.api.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from meshloom.core.recipe.schema import Recipe


@dataclass(frozen=True)
class Outcome:
    """The result of one check."""

    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    """What was measured, what is wrong, or why the check does not apply."""


class Checker(Component):
    """A suite of checks for plugins. `meshloom plugins check` uses the one named `conformance`."""

    @abstractmethod
    def build(
        self, name: str, kind: str | None, options: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> Iterator[Outcome]:
        """Check one plugin, and yield the outcome of each check.

        Args:
            name: The name under which the plugin is registered.
            kind: Its kind, such as `models`, if the user gave one.
            options: The plugin's own keys.
            settings: The command's other flags.
        """


class Workbench(Protocol):
    """The parts of the trainer that checks drive."""

    def plugin_names(self, kind: str) -> list[str]:
        """The installed plugins of a kind, such as `models`."""

    def load_plugin(self, kind: str, name: str) -> Any:
        """Import a plugin's class, or raise `UserError`."""

    def recipe(self, values: Mapping[str, Any], overrides: Sequence[str]) -> Recipe:
        """Check a recipe given as nested dicts and `key=value` overrides."""

    def spec(self, recipe: Recipe) -> ModelSpec:
        """The recipe's model on the meta device."""

    def store(self, spec: ModelSpec, tensors: Mapping[str, Tensor], folder: Path) -> None:
        """Write values for the parameters of a model into a new folder, as a `model.source`."""

    def pack(self, examples: Sequence[Example]) -> MicroBatch:
        """The micro-batch that one process on the CPU makes of `examples`."""

    def logits(self, source: str) -> Callable[[Tensor], Tensor]:
        """Load a `model.source` in fp32, as a function from [1, tokens] to the logits."""

    def checkpoint_tensors(self, location: Path, prefix: str) -> Weights:
        """A checkpoint's tensors under `model/` or `optimizer/`."""

    def train(self, recipe: Recipe) -> None:
        """Train in this process. Only errors are shown."""

    def train_on_ranks(self, count: int, recipes: Sequence[Recipe]) -> list[str | None]:
        """Train each recipe in turn on the same new ranks. Return each one's error, if any."""

    def preload(self, modules: Sequence[str]) -> None:
        """Import these and the trainer once, in the process from which ranks are forked."""

    def run_on_ranks(
        self, count: int, accelerator: str, timeout: float, function: Callable[..., Any]
    ) -> list[Any]:
        """Call `function(device)` on new ranks that share a process group. Return the results."""


def workbench() -> Workbench:
    """Return core's `Workbench`. This imports torch."""
    return cast(Workbench, service("workbench")())
