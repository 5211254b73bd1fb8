"""Read an adapter that PEFT, MindSpeed-MM or an export wrote."""

import contextlib
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load
from torch import Tensor

from meshloom.core import api
from meshloom.lora import experts
from meshloom.lora.adapter import CONFIG_FILE, PEFT_PREFIX, PEFT_ROWS, WEIGHTS_FILE
from meshloom.lora.quantization import QUANTIZATION_FILE, QuantizationInfo, read_quantization
from meshloom.lora.update import LoraUpdate

_OLD_WEIGHTS_FILE = "adapter_model.bin"
# With any of these, PEFT computes something that the tensors alone do not tell.
_UNSUPPORTED = ("layer_replication", "alora_invocation_tokens", "use_qalora")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_WRAPPER = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")
_BIAS = re.compile(r"(.+)\.lora_B(?:\.default)?\.bias")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?")


@dataclass(frozen=True)
class StoredAdapter:
    """An adapter as read from its files, with every tensor in fp32."""

    updates: dict[str, LoraUpdate]
    """By layer or fused parameter. Without `settings`, their scale is unknown and given as 1."""
    embeddings: set[str]
    whole: dict[str, Tensor]
    """The other tensors, by parameter name."""
    settings: dict[str, Any]
    """The content of adapter_config.json; empty for a bare file."""
    identity: str
    tokens: dict[str, tuple[list[int], Tensor]]
    """By embedding or head: the trained tokens and their rows."""
    quantization: QuantizationInfo | None
    """How the base was quantised in training, if the export tells."""
    biases: dict[str, Tensor]
    """By layer: what PEFT's `lora_bias` adds to its output."""


def read_adapter(location: str) -> StoredAdapter:
    """Read a PEFT folder, a single file or a repository on the Hub."""
    path = Path(location).expanduser()
    if path.is_file():
        is_in_folder = path.name in (WEIGHTS_FILE, _OLD_WEIGHTS_FILE)
        config = path.with_name(CONFIG_FILE)
        return _parse(path, _settings(config) if is_in_folder and config.exists() else {})
    folder = path if path.is_dir() else _download(location)
    settings = _settings(folder / CONFIG_FILE)
    is_old = not (folder / WEIGHTS_FILE).exists() and (folder / _OLD_WEIGHTS_FILE).exists()
    return _parse(folder / (_OLD_WEIGHTS_FILE if is_old else WEIGHTS_FILE), settings)


def _download(repository: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        revision = Path(hf_hub_download(repository, CONFIG_FILE)).parent.name
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(repository, QUANTIZATION_FILE, revision=revision)
        with contextlib.suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(repository, WEIGHTS_FILE, revision=revision)).parent
        return Path(hf_hub_download(repository, _OLD_WEIGHTS_FILE, revision=revision)).parent
    except Exception as error:  # the client lets its HTTP library's errors through
        raise api.UserError(
            f"The adapter {repository!r} is no path that exists, and the Hub did not give it "
            f"({type(error).__name__}). Check the name, the network and the login."
        ) from None


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e30


def read_object(path: Path) -> dict[str, Any]:
    """Read a JSON file that holds an object."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise api.UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise api.UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise api.UserError(f"{path} should hold a JSON object.")
    return content


def _settings(path: Path) -> dict[str, Any]:
    settings = read_object(path)
    if settings.get("peft_type") != "LORA":
        raise api.UserError(f"{path} does not describe a LoRA adapter.")
    for key, patterns in {"r": "rank_pattern", "lora_alpha": "alpha_pattern"}.items():
        others = settings[patterns] = settings.get(patterns) or {}
        if not (
            isinstance(others, dict)
            and all(map(_is_positive, [settings.get(key), *others.values()]))
        ):
            raise api.UserError(f"{path} has no usable {key} or {patterns}.")
    used = [key for key in _UNSUPPORTED if settings.get(key)]
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        used.append("an initialisation that changes the base")
    if used:
        raise api.UserError(
            f"{path} uses {', '.join(used)}. Merge it with PEFT, and train from the result."
        )
    return settings


def _tensors(path: Path) -> tuple[dict[str, Tensor], str]:
    try:
        raw = path.read_bytes()
        is_safetensors = raw[8:9] == b"{"
        tensors = load(raw) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise api.UserError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception:  # a damaged pickle raises nearly anything
        raise api.UserError(f"{path} is damaged, or is no safetensors or torch file.") from None
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) and value.is_floating_point()
        for key, value in tensors.items()
    ):
        raise api.UserError(f"{path} holds something other than named floating-point tensors.")
    found = {key.removeprefix(PEFT_PREFIX): t.detach().float() for key, t in tensors.items()}
    if not_finite := [key for key, tensor in found.items() if not tensor.isfinite().all()]:
        raise api.UserError(f"{path} has values that are not finite in {api.listing(not_finite)}.")
    return found, xxhash.xxh3_128_hexdigest(raw)


def _parse(path: Path, settings: dict[str, Any]) -> StoredAdapter:
    tensors, identity = _tensors(path)
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    embeddings, whole, tokens, biases = set(), {}, {}, {}
    for key, tensor in tensors.items():
        if ".original_module." in key:  # the base's own copy of a module that was trained whole
            continue
        if match := _BIAS.fullmatch(key):
            biases[match[1]] = tensor
        elif match := _FACTOR.fullmatch(key):
            layers[match[1]][match[3]] = tensor
            embeddings |= {match[1]} if match[2] else set()
        elif (layer := key.removesuffix(f".{PEFT_ROWS}")) != key:
            tokens[layer] = _token_ids(path, layer, tensor, settings), tensor
        else:
            whole[_WRAPPER.sub("", key)] = tensor
    if not layers:
        raise api.UserError(f"{path} holds no LoRA factors: no key has lora_A or lora_B in it.")
    updates = {}
    for layer, parts in layers.items():
        fused = _fused_parameter(layer, settings)
        updates[fused or layer] = _update(path, fused or layer, parts, settings, bool(fused))
    if any(updates[name].magnitude is not None for name in embeddings):
        raise api.UserError(f"{path} has DoRA on an embedding. Merge it with PEFT.")
    quantization = read_quantization(path.parent) if settings else None
    if alone := sorted(biases.keys() - updates.keys()):
        raise api.UserError(f"{path} has a lora_bias and no factors for {api.listing(alone)}.")
    biases = {layer: bias * updates[layer].scale for layer, bias in biases.items()}
    return StoredAdapter(
        updates, embeddings, whole, settings, identity, tokens, quantization, biases
    )


def _token_ids(path: Path, layer: str, rows: Tensor, settings: dict[str, Any]) -> list[int]:
    """PEFT lists the embedding's, or each module's under the end of its name."""
    ids = settings.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((value for name, value in ids.items() if layer.endswith(name)), None)
    is_list = isinstance(ids, list) and all(type(id_) is int and id_ >= 0 for id_ in ids)
    if not (is_list and ids and rows.dim() == 2 and len(set(ids)) == len(ids) == len(rows)):
        raise api.UserError(
            f"{path} has trained rows of {layer}, and no {CONFIG_FILE} with their "
            "trainable_token_indices."
        )
    return list(ids)


def _fused_parameter(layer: str, settings: dict[str, Any]) -> str | None:
    """PEFT wraps a module once for each adapted parameter, the first innermost."""
    module, depth = layer.replace(".base_layer", ""), layer.count(".base_layer")
    patterns = settings.get("target_parameters")
    if not (module.endswith(".experts") and isinstance(patterns, list)):
        return None
    endings = tuple(f".{pattern}" for pattern in patterns)
    names = [f"{module}.{p}" for p in experts.FUSED if f".{module}.{p}".endswith(endings)]
    return names[-1 - depth] if depth < len(names) else None


def _update(
    path: Path, name: str, parts: dict[str, Tensor], settings: dict[str, Any], is_fused: bool
) -> LoraUpdate:
    a, b, magnitude = (parts.get(key) for key in ("A", "B", "magnitude_vector"))
    if a is None or b is None or a.dim() != 2 or b.shape[1:] != a.shape[:1]:
        raise api.UserError(f"{path}: lora_A and lora_B of {name} are not a pair of factors.")
    if magnitude is not None and magnitude.shape != b.shape[:1]:
        raise api.UserError(f"{path}: the magnitudes of {name} do not fit its lora_B.")
    if not settings:
        return LoraUpdate(a, b, 1.0, magnitude)
    rank = _for_layer(path, name, settings["rank_pattern"], settings["r"])
    if is_fused and isinstance(rank, int) and len(a) % rank == 0 and magnitude is None:
        a, b = experts.from_peft(a, b, rank)
    if rank != a.shape[-2] or bool(settings.get("use_dora")) != (magnitude is not None):
        raise api.UserError(f"{path}: {name} does not have the r or use_dora of {CONFIG_FILE}.")
    alpha = _for_layer(path, name, settings["alpha_pattern"], settings["lora_alpha"])
    divisor = math.sqrt(rank) if settings.get("use_rslora") else rank
    return LoraUpdate(a, b, alpha / divisor, magnitude)


def _for_layer(path: Path, name: str, patterns: dict[str, float], default: float) -> float:
    """PEFT's patterns are regular expressions, and the first that matches counts."""
    try:
        found = (v for key, v in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name))
        return next(found, default)
    except re.error as error:
        raise api.UserError(f"{path.with_name(CONFIG_FILE)} has a bad pattern: {error}.") from None
