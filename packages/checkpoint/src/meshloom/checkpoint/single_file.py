"""Weights in one file: a Lightning checkpoint, a torch state dict or safetensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshloom.checkpoint import files
from meshloom.checkpoint.quantized.model import DequantizedModel
from meshloom.core import api

_SUFFIXES = (".ckpt", ".bin", ".pt", ".pth", ".safetensors")


class SingleFile(api.CheckpointFormat):
    """The format of weights in one file. A config.json and a tokenizer may lie beside it."""

    def claims(self, source: str) -> bool:
        path = Path(source).expanduser()
        return path.suffix in _SUFFIXES and path.is_file()

    def build(self, source: str) -> api.StoredModel:
        return DequantizedModel(source, _SingleFileModel(Path(source).expanduser()))


@dataclass(frozen=True)
class _SingleFileModel:
    """A stored model whose weights are the file `path`."""

    path: Path

    @property
    def config(self) -> Mapping[str, Any]:
        return files.read_json(self.path.with_name("config.json"))

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return files.read_json(self.path.with_name("generation_config.json"))

    def weights(self) -> api.StoredWeights:
        return files.open_weights([self.path])
