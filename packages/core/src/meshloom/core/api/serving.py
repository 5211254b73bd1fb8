"""Formats that hold a model in one file, as a program that serves models reads it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshloom.core.api.data import Tokenizer
from meshloom.core.api.model import Config
from meshloom.core.api.weights import CheckpointFormat, Weights

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ServedModel:
    """A trained language model, with all that decides how it is prompted and when it stops."""

    config: Config
    tensors: Weights
    """The weights by parameter name, with experts fused and ties once."""
    tokenizer: Tokenizer
    """Encodes prompts as the training data was encoded."""
    tokenizer_folder: Path
    """The same tokenizer and its chat template, as transformers reads them."""
    template_options: Mapping[str, Any]
    """The variables that the chat template was given in training."""
    stop_ids: Sequence[int]
    chat: bool
    """Whether the model was trained on conversations."""
    adapter: Path | None = None
    """A PEFT folder. With it, `tensors` are those of the base, and only the adapter is wanted."""
    ships_base: bool = False
    """Whether the adapter's base exists nowhere else, and so is wanted too."""


class ServingFormat(CheckpointFormat):
    """A format that `meshloom export --format NAME` writes, as a file whose suffix is the name."""

    @abstractmethod
    def write_file(self, model: ServedModel, path: Path, quantize: str) -> None:
        """Write `path`, and any file that goes with it, into an empty folder.

        `quantize` is `f32`, `f16`, `bf16` or whatever the user gave as `--quantize`.
        """

    @abstractmethod
    def verify(
        self, model: ServedModel, path: Path, quantize: str, logits: Callable[[Tensor], Tensor]
    ) -> None:
        """Run what `write_file` wrote, and raise `RunError` unless it is the trained model.

        `logits` maps token ids [1, tokens] to the trained model's logits [1, tokens, vocabulary].
        """

    def check_options(self, quantize: str | None, verify: bool) -> None:
        """Raise `UserError`, before any work is done, for what this machine cannot do."""
