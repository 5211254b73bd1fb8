"""What a family with a vision tower declares on top of its language model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from meshloom.core.api.data import Image, ImageTokens
from meshloom.core.api.model import Config, ModelFamily

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Tower:
    """The names of the parts that turn images into features."""

    modules: tuple[str, ...]
    """All of them. `VisionFamily.see` calls each exactly once."""
    blocks: str
    """A `ModuleList` within one of them."""
    projectors: tuple[str, ...]
    """The parts that map to the language model's width. Freezing the encoder leaves them out."""

    def holds(self, name: str) -> bool:
        """Whether a parameter or module is the tower's."""
        return _within(name, self.modules)

    def encodes(self, name: str) -> bool:
        """Whether it is the tower's, and no projector's."""
        return self.holds(name) and not _within(name, self.projectors)


def _within(name: str, modules: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


class VisionFamily(ModelFamily):
    """`forward` runs the language model alone: core puts the images' features into it.

    `configure` finds the settings for preparing images under the key `image_processor`.
    """

    tower: ClassVar[Tower]

    @abstractmethod
    def image_tokens(self, config: Config) -> ImageTokens:
        """Say how an image is written in the model's input."""

    def levels(self, config: Config) -> int:
        """Level 0 replaces the embedding of an image's tokens. Level n is added after n blocks."""
        return 1

    @abstractmethod
    def see(
        self, model: nn.Module, config: Config, images: Sequence[Image], like: Tensor
    ) -> Tensor:
        """Return [levels, the pictures' image tokens, hidden], on the device of `like`.

        Without a picture it must still run the tower, on the least input that it takes, and
        return none of the result: other ranks wait for this one in each sharded module.
        """

    def processor_files(self, config: Config) -> Mapping[str, Mapping[str, Any]]:
        """JSON files, by name, with which an export prepares images as the run did."""
        return {}
