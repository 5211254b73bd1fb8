"""A PEFT LoRA adapter as the tensors of a GGUF adapter."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from gguf import Keys
from safetensors.torch import load_file
from torch import Tensor

from meshloom.checkpoint import files
from meshloom.checkpoint.gguf.architectures import Architecture, GptOss, without_wrapper
from meshloom.checkpoint.gguf.tensors import GgufTensor, Metadata
from meshloom.core import api

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_ONE_EXPERT = re.compile(r"(model\.layers\.\d+)\.\w+\.experts\.(\d+)\.(\w+)")
_PROJECTIONS = {"w1": "gate", "w2": "down", "w3": "up"}
# llama.cpp loads factors for this layer of Gemma 4, and never applies them.
_NEVER_ADAPTED = "model.per_layer_model_projection"


def lora(folder: Path, base: Architecture) -> tuple[Metadata, list[GgufTensor]]:
    """Convert a folder that meshloom wrote, in which all layers have one rank and one scale."""
    config = files.read_json(folder / "adapter_config.json")
    stored = load_file(folder / "adapter_model.safetensors")
    if others := [key for key in stored if not _FACTOR.fullmatch(key)]:
        raise _not_expressible([key.removeprefix("base_model.model.") for key in others])
    factors: dict[str, list[Tensor]] = {}
    for key in sorted(stored):
        factors.setdefault(without_wrapper(_FACTOR.sub(r"\1", key)), []).append(stored[key])
    tensors = []
    for name, a, b in _by_tensor(factors, base, config):
        tensors += [GgufTensor.of(f"{name}.lora_a", a), GgufTensor.of(f"{name}.lora_b", b)]
    metadata = {
        Keys.General.TYPE: "adapter",
        Keys.Adapter.TYPE: "lora",
        Keys.Adapter.LORA_ALPHA: float(config["lora_alpha"]),
    }
    return metadata, tensors


def _by_tensor(
    factors: dict[str, list[Tensor]], base: Architecture, config: api.Config
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield a tensor's name in the base's file, its A [rank, inputs] and its B [outputs, rank]."""
    experts: dict[str, dict[int, list[Tensor]]] = {}
    for layer, (a, b) in factors.items():
        weight = f"{layer}.weight".replace(".block_sparse_moe.", ".mlp.")
        if found := _ONE_EXPERT.fullmatch(layer):
            projection = _PROJECTIONS.get(found[3], found[3].removesuffix("_proj"))
            name = f"blk.{found[1].rpartition('.')[2]}.ffn_{projection}_exps.weight"
            experts.setdefault(name, {})[int(found[2])] = [a, b]
        elif weight in base.parameters and layer != _NEVER_ADAPTED:
            (tensor,) = base.converted(weight)
            rows, columns = (slice(None) if o is None else o for o in (tensor.rows, tensor.columns))
            yield tensor.name, a[:, columns], b[rows]
        else:
            yield from _fused(layer, a, b, base, config)
    for name, parts in experts.items():
        a, b = (torch.stack([parts[number][i] for number in sorted(parts)]) for i in (0, 1))
        yield name, a, b


def _fused(
    layer: str, a: Tensor, b: Tensor, base: Architecture, config: api.Config
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """PEFT wraps a module once for each adapted parameter, the first innermost."""
    module, depth = layer.replace(".base_layer", ""), layer.count(".base_layer")
    targets = map(without_wrapper, config.get("target_parameters", []))
    siblings = [name for name in targets if name.startswith(f"{module}.")]
    if not siblings:
        raise _not_expressible([layer])
    name, rank = siblings[-1 - depth], config["r"]
    if len(base.parameters[name].shape) == 2:  # a router
        yield base.converted(name)[0].name, a, b
        return
    a, b = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)
    # What selects a tensor's outputs from the parameter selects them from B, laid out alike.
    for tensor in base.converted(name):
        yield tensor.name, a, tensor.convert(b.mT if isinstance(base, GptOss) else b)


def _not_expressible(names: list[str]) -> api.UserError:
    return api.UserError(
        "A GGUF adapter holds only low-rank factors of the model's own linear layers, and this "
        f"one trained {api.listing(names, 3)}. Leave out --adapter to export the whole model."
    )
