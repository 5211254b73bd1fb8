"""Write a Hugging Face model folder, one shard in memory at a time."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from meshloom.core import api


def write_model(model: api.ModelExport, folder: Path) -> None:
    """Write the weights as safetensors, with their index and the configs, into `folder`."""
    sizes = {k: math.prod(t.shape) * _dtype(model, k).itemsize for k, t in model.tensors.items()}
    shards = _shards(sizes, model.shard_bytes)
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        part = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        name = f"model{part}.safetensors"
        _write_shard(model, keys, folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        _write_json(folder / "model.safetensors.index.json", index)
    _write_json(folder / "config.json", _with_dtype(model.config, model.dtype))
    if model.generation_config:
        _write_json(folder / "generation_config.json", model.generation_config)


def _with_dtype(config: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Name the dtype under its new and its old key, also in each part that names one."""
    names = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    parts = {
        key: part | names
        for key, part in config.items()
        if isinstance(part, dict) and any(map(part.get, names))
    }
    return {**config, **parts, **names}


def _dtype(model: api.ModelExport, key: str) -> torch.dtype:
    return torch.float32 if key in model.exact else model.dtype


def _shards(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """Group the names, in order, into shards of at most `limit` bytes, or of one larger tensor."""
    shards: list[list[str]] = []
    room = 0
    for key, size in sizes.items():
        if size > room:
            shards.append([])
            room = limit
        shards[-1].append(key)
        room -= size
    return shards


def _write_shard(model: api.ModelExport, keys: list[str], path: Path) -> None:
    tensors = {key: _converted(key, model.tensors[key], _dtype(model, key)) for key in keys}
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _converted(key: str, tensor: api.LazyTensor, dtype: torch.dtype) -> torch.Tensor:
    values = torch.empty(tensor.shape, dtype=dtype)
    for box in tensor.row_boxes():
        values[box] = tensor.read(box)
    if not all(map(math.isfinite, values.aminmax())):
        raise api.UserError(f"{key} has values that are not finite in {dtype}. Use a wider dtype.")
    return values


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", "utf-8")
