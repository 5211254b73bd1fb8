"""What the vision-language families over transformers' classes have in common."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar

from PIL import Image
from torch import nn

from meshloom.core import api
from meshloom.hf import configs, kernels
from meshloom.hf.family import TransformersFamily

SETTINGS = "image_processor"
_OF_ONE_CALL = {"return_tensors", "device", "data_format", "input_data_format"}


class TransformersVision(TransformersFamily, api.VisionFamily):
    """A vision-language family over one of transformers' model classes.

    A subclass also names the image processor, and says how its output enters the tower.
    """

    image_processor: ClassVar[Any]
    """A class that needs only Pillow."""
    processor_name: ClassVar[str]

    @abstractmethod
    def fitting(self, config: api.Config) -> api.Config:
        """The processor's settings for a source that has none."""

    def configure(
        self, stored: api.Config, overrides: api.Config, tokenizer: api.Tokenizer | None
    ) -> api.Config:
        config = self.configure_model(_without(stored), _without(overrides), tokenizer)
        known = self.image_processor.valid_kwargs.__annotations__.keys() - _OF_ONE_CALL
        for key in (wanted := overrides.get(SETTINGS, {})).keys() - known:
            hint = api.did_you_mean(key, known)
            raise api.UserError(f"Unknown recipe key 'model.vision.processor.{key}'.{hint}")
        own = {k: v for k, v in stored.get(SETTINGS, {}).items() if k in known and v is not None}
        config = {**config, SETTINGS: {**self.fitting(config), **own, **wanted}}
        try:
            self.image_tokens(config).count((64, 64))
            if wanted:
                self.processor(config)([Image.new("RGB", (64, 64))])
        except Exception as error:  # the processors check their settings with several kinds
            raise api.UserError(f"model.vision.processor is not valid: {error}") from error
        return config

    def configure_model(
        self, stored: api.Config, overrides: api.Config, tokenizer: api.Tokenizer | None
    ) -> api.Config:
        """`configure`, without the processor's settings."""
        return super().configure(stored, overrides, tokenizer)

    def build(self, config: api.Config) -> nn.Module:
        attention = {"text_config": kernels.NAME, "vision_config": "sdpa"}
        values = {**config, "attn_implementation": attention}
        with configs.explained():
            return self.model_class(configs.parse(self.model_class, values))

    def processor(self, config: api.Config) -> Any:
        """The image processor with the run's settings."""
        return _processor(self.image_processor, json.dumps(config[SETTINGS]))

    def tokens_of(self, model: Any) -> Any:
        """`image_tokens`, for a model that is built."""
        keys = SETTINGS, "image_token_id"
        return self.image_tokens({key: getattr(model.config, key) for key in keys})

    def prepared(self, config: api.Config, images: Sequence[api.Image]) -> list[Any]:
        """The processor's output for each image alone, since a batch of them would be padded."""
        processor = self.processor(config)
        return [processor([image.open()], return_tensors="pt") for image in images]

    def processor_files(self, config: api.Config) -> Mapping[str, Mapping[str, Any]]:
        names = {
            "image_processor_type": self.image_processor.__name__.removesuffix("Pil"),
            "processor_class": self.processor_name,
        }
        return {"preprocessor_config.json": {**config[SETTINGS], **names}}


def _without(config: api.Config) -> api.Config:
    return {key: value for key, value in config.items() if key != SETTINGS}


@lru_cache(maxsize=8)
def _processor(kind: Any, settings: str) -> Any:
    return kind(**json.loads(settings))
