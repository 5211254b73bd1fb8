"""Read weight files and the JSON beside them. Nothing here runs code from a file."""

import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import xxhash

from meshloom.core import api

MAX_JSON_BYTES = 64 << 20

_HASHED_WHOLE = 1 << 30
_SAMPLES, _SAMPLE_BYTES = 1024, 4096
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@dataclass
class StoredTensor(api.Computed):
    """A tensor in a file."""

    dtype: torch.dtype | None
    """None for a type that meshloom does not know."""


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_JSON_BYTES:
        raise api.UserError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise api.UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise api.UserError(f"{path} should hold a JSON object.")
    return content


def open_weights(paths: Sequence[Path]) -> api.StoredWeights:
    """The tensors of safetensors or torch files that together hold one model."""
    tensors: dict[str, api.LazyTensor] = {}
    for path in paths:
        if not path.is_file():
            raise api.UserError(f"The weights file {path} is missing.")
        found = _safetensors(path) if path.suffix == ".safetensors" else _torch_file(path)
        if twice := sorted(found.keys() & tensors.keys()):
            raise api.UserError(
                f"{path} holds tensors that another shard has: {api.listing(twice)}."
            )
        tensors |= found
    return api.StoredWeights(tensors, _identity(paths))


def _safetensors(path: Path) -> dict[str, api.LazyTensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            parts = {key: file.get_slice(key) for key in list(file.keys())}
            headers = {key: (part.get_shape(), part.get_dtype()) for key, part in parts.items()}
    except safetensors.SafetensorError as error:
        raise api.UserError(f"{path} is damaged, or is not a safetensors file ({error}).") from None
    return {
        key: StoredTensor(tuple(shape), partial(_read, path, key), _DTYPES.get(dtype))
        for key, (shape, dtype) in headers.items()
    }


def _read(path: Path, key: str, box: api.Box) -> torch.Tensor:
    # Mapped anew for each read, so that pages of the file do not pile up in this process.
    with safetensors.safe_open(path, "pt") as file:
        part: torch.Tensor = file.get_slice(key)[box]
    return part


def _torch_file(path: Path) -> dict[str, api.LazyTensor]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # only the newer of torch's two formats can be mapped
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError:
        raise api.UserError(
            f"{path} is damaged, or holds objects other than tensors, and loading those could run "
            "code. If you trust it, load it yourself and save its tensors as safetensors."
        ) from None
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise api.UserError(f"{path} is damaged, or is not a torch file ({cause}).") from None
    if isinstance(content, Mapping) and "state_dict" in content:  # as Lightning writes it
        content = content["state_dict"]
    if not isinstance(content, Mapping) or not all(map(torch.is_tensor, content.values())):
        raise api.UserError(f"{path} does not hold a state dict: names, each with a tensor.")
    return {
        str(key): StoredTensor(tuple(value.shape), value.detach().__getitem__, value.dtype)
        for key, value in content.items()
    }


class _FileStamp(NamedTuple):
    """A file's cache key. Writing to the file, or replacing it, changes the key."""

    path: Path
    size: int
    inode: int
    changed_ns: int


def _identity(paths: Sequence[Path]) -> str:
    stats = {path.absolute(): path.stat() for path in paths}
    return _hash(*(_FileStamp(p, s.st_size, s.st_ino, s.st_ctime_ns) for p, s in stats.items()))


@lru_cache(maxsize=16)  # a run opens its base again for the export
def _hash(*files: _FileStamp) -> str:
    """Hash files of up to 1 GiB whole. Every rank does this, so larger ones are sampled."""
    digest = xxhash.xxh3_128()
    for path, size, *_ in files:
        stride, length = (
            (1 << 22, 1 << 22) if size <= _HASHED_WHOLE else (size // _SAMPLES, _SAMPLE_BYTES)
        )
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(length))
    return digest.hexdigest()
