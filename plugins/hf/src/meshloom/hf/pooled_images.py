"""How Gemma 4 takes an image: scaled to a budget of patches, which its tower pools in squares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)

from meshloom.core.api import Config, Image
from meshloom.hf.vision import TransformersVision

_OPENING, _CLOSING = "<|image>", "<image|>"


@dataclass(frozen=True)
class Pools:
    """An `api.ImageTokens`: a token for each square of pooled patches, between two marks."""

    token_id: int
    processor: Any

    @property
    def fingerprint(self) -> str:
        return f"{self.token_id}/{self.processor.to_json_string()}"

    @property
    def patches_per_token(self) -> int:
        return int(self.processor.pooling_kernel_size**2)

    def count(self, size: tuple[int, int]) -> int:
        if not self.processor.do_resize:
            raise ValueError("do_resize must be true, since the tower pools whole squares")
        patch, pool = self.processor.patch_size, self.processor.pooling_kernel_size
        budget = self.processor.max_soft_tokens * pool**2
        height, width = get_aspect_ratio_preserving_size(size[1], size[0], patch, budget, pool)
        return int(height * width // (patch * pool) ** 2)

    def spell(self, token: str, size: tuple[int, int]) -> str:
        return _OPENING + token * self.count(size) + _CLOSING


class PooledImages(TransformersVision):
    image_processor: ClassVar[Any] = Gemma4ImageProcessorPil
    processor_name: ClassVar[str] = "Gemma4Processor"

    def fitting(self, config: Config) -> Config:
        return {key: config["vision_config"][key] for key in ("patch_size", "pooling_kernel_size")}

    def image_tokens(self, config: Config) -> Pools:
        return Pools(config["image_token_id"], self.processor(config))

    def see(self, model: Any, config: Config, images: Sequence[Image], like: Tensor) -> Tensor:
        tower, outputs = config["vision_config"], self.prepared(config, images)
        patches = [output["pixel_values"] for output in outputs]
        places = [output["image_position_ids"] for output in outputs]
        if not outputs:
            side = torch.arange(tower["pooling_kernel_size"])
            patches = [torch.zeros(1, len(side) ** 2, 3 * tower["patch_size"] ** 2)]
            places = [torch.cartesian_prod(side, side)[None]]
        inputs = (torch.cat(parts).to(like.device) for parts in (patches, places))
        seen = model.model.vision_tower(*inputs).last_hidden_state
        features: Tensor = model.model.embed_vision(seen)[None]
        return features if outputs else features[:, :0]
