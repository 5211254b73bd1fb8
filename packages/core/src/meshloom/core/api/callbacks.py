"""Callbacks watch a run, and may ask it to save or to stop."""

from __future__ import annotations

import enum
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from meshloom.core.api.component import Component
from meshloom.core.api.data import Example, Tokenizer


class Request(enum.Flag):
    """What a callback asks for. It takes effect on all ranks, before the next step."""

    NOTHING = 0
    SAVE = enum.auto()
    STOP = enum.auto()


@dataclass(frozen=True)
class RunView:
    """A run as a callback sees it."""

    folder: Path
    step: int
    """Steps done so far."""
    total_steps: int
    metrics: Mapping[str, Any]
    """The event's line of metrics.jsonl; empty at the start and at the end."""
    rows: Sequence[str] = ()
    """In `on_step`, where the step's examples came from, such as "train.jsonl:12"."""
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """Resolved, as in recipe.yaml."""
    run_id: str = ""
    """The same after a resume, and after a start from step 0 with the same recipe and data."""
    status: Literal["running", "finished", "interrupted", "failed"] = "running"
    """In `on_end`, why the loop was left. A stop that a callback asked for is "finished"."""


class LiveModel(Protocol):
    """The model in training, on any layout. All ranks carry out each call, and no call trains."""

    @property
    def tokenizer(self) -> Tokenizer:
        """The run's."""

    def prompt(self, text: str) -> Example:
        """Encode a user's turn or, in a run on raw text, text to continue."""

    def eval_examples(self, limit: int) -> Sequence[Example]:
        """The first documents of `data.eval`, each by itself. Of a pair, the chosen one."""

    def predict(self, examples: Sequence[Example]) -> list[list[int]]:
        """For each label, the likeliest token after the true ones before it. Takes one pass."""

    def generate(self, prompts: Sequence[Example], max_new_tokens: int) -> list[list[int]]:
        """Continue greedily up to a stop token, which is left out. Takes a pass for each token."""


class Listener:
    """Override the events of interest. They are called on the first rank only."""

    def on_start(self, run: RunView) -> Request | None:
        """Before the first step, also of a resumed run. Only a resumed run can be stopped here."""

    def on_step(self, run: RunView) -> Request | None:
        """After each update."""

    def measure(self, run: RunView, model: LiveModel) -> Mapping[str, Any] | None:
        """At each evaluation. What it returns, as JSON, joins that line of metrics.jsonl."""

    def on_eval(self, run: RunView) -> Request | None:
        """After each evaluation that measured something."""

    def on_end(self, run: RunView) -> None:
        """When the loop is left, for whatever reason, if `on_start` had returned."""

    def state_dict(self) -> Mapping[str, Any]:
        """JSON that is stored in each checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave, before `on_start`."""


class Callback(Component):
    """The options under a name in the recipe's `callbacks`."""

    @abstractmethod
    def build(self) -> Listener:
        """Return the object that receives the events."""
