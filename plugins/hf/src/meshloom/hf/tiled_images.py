"""How Idefics3 and its kin take an image: as tiles of one size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from meshloom.core.api import Config, Image
from meshloom.hf.vision import TransformersVision

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True)
class Tiles:
    """An `api.ImageTokens`: a large image is cut into tiles, and the whole follows as one more."""

    token_id: int
    processor: Any
    per_tile: int
    patches_per_token: int

    @property
    def fingerprint(self) -> str:
        return f"{self.token_id}/{self.per_tile}/{self.processor.to_json_string()}"

    def _grid(self, size: tuple[int, int]) -> tuple[int, int]:
        _, rows, columns = self.processor.get_number_of_image_patches(size[1], size[0], {})
        return rows, columns

    def count(self, size: tuple[int, int]) -> int:
        rows, columns = self._grid(size)
        return (rows * columns + 1) * self.per_tile

    def spell(self, token: str, size: tuple[int, int]) -> str:
        (rows, columns), tile = self._grid(size), token * self.per_tile
        lines = [
            "".join(f"{_AROUND}<row_{row}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(1, rows + 1)
        ]
        return "\n".join([*lines, *[""] * bool(lines), f"{_AROUND}{_WHOLE}{tile}{_AROUND}"])


class TiledImages(TransformersVision):
    image_processor: ClassVar[Any] = Idefics3ImageProcessorPil
    processor_name: ClassVar[str] = "Idefics3Processor"

    def fitting(self, config: Config) -> Config:
        side = config["vision_config"]["image_size"]
        return {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}

    def image_tokens(self, config: Config) -> Tiles:
        processor, scale = self.processor(config), config["scale_factor"]
        tile, whole = (
            sizes["longest_edge"] for sizes in (processor.max_image_size, processor.size)
        )
        if processor.do_image_splitting and (whole % tile or not processor.do_resize):
            # transformers would then count other tiles than it cuts.
            raise ValueError(f"images must be resized to a multiple of {tile} pixels, not {whole}")
        side = tile // config["vision_config"]["patch_size"]
        return Tiles(config["image_token_id"], processor, (side // scale) ** 2, scale**2)

    def see(self, model: Any, config: Config, images: Sequence[Image], like: Tensor) -> Tensor:
        least = config["vision_config"]["patch_size"] * config["scale_factor"]
        tiles = [output["pixel_values"][0] for output in self.prepared(config, images)]
        pixels = torch.cat(tiles) if tiles else torch.zeros(1, 3, least, least)
        encoded = model.model.vision_model(pixel_values=pixels.to(like.device)).last_hidden_state
        features: Tensor = model.model.connector(encoded).flatten(0, 1)
        return (features if tiles else features[:0])[None]

    def processor_files(self, config: Config) -> Mapping[str, Mapping[str, Any]]:
        per_tile = self.image_tokens(config).per_tile
        own = {"processor_class": self.processor_name, "image_seq_len": per_tile}
        return {**super().processor_files(config), "processor_config.json": own}
