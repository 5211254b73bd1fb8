"""A trained adapter: written as PEFT reads it, or merged into its base."""

import functools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor
from torch.nn.functional import pad

from meshloom.core import api
from meshloom.lora import experts, tokens
from meshloom.lora.codec import BlockCodec
from meshloom.lora.quantization import QuantizationInfo
from meshloom.lora.section import LoraSettings
from meshloom.lora.update import LoraUpdate

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
PEFT_ROWS = "token_adapter.trainable_tokens_delta"
UNTIED = {"tie_word_embeddings": False}
_ALSO_OF_EXPERTS = (".gate_proj", ".up_proj", ".down_proj", ".gate")
"""As last names, PEFT takes these to mean the experts and their routers too."""
_GATED = ("gate_up_proj", "down_proj")
_BY_LAYER_IN_PEFT = ("deepseek_v3", "mixtral", "qwen3_moe")
"""For these types PEFT fuses factors that are stored for each expert's layers. For another
type it may load the rest of the adapter, and leave those out without a word."""


@dataclass(frozen=True)
class LoraTarget:
    """An adapted layer, or an adapted parameter of fused experts."""

    name: str
    rank: int
    recipe_rank: int
    """The rank that the recipe asks for. With EVA, `rank` is larger."""
    scale: float
    transposed: bool
    """Whether its weight is [inputs, outputs], as an embedding's is."""
    is_embedding: bool
    weight: str
    """The name under which its weight is stored: the embedding's, for a tied head."""
    swapped: bool = False
    """Whether PEFT's factors are those of the transposed parameter, as with gpt-oss's experts."""

    @property
    def is_fused(self) -> bool:
        return self.name == self.weight

    @property
    def prefix(self) -> str:
        """The start of the names of the parameters that LoRA adds to this target."""
        return f"{self.name}_lora_" if self.is_fused else f"{self.name}.lora_"

    def matrix(self, weights: api.Weights) -> Tensor:
        """Return the frozen weight, as [outputs, inputs] in fp32."""
        weight = weights[self.weight].whole().float()
        return weight.T if self.transposed else weight

    def update(self, weights: api.Weights) -> LoraUpdate:
        """Return what is added to the stored weight. With an offset, its rank is doubled."""

        def part(ending: str) -> Tensor | None:
            found = weights.get(self.prefix + ending)
            return None if found is None else found.whole()

        a, b = (weights[self.prefix + factor].whole() for factor in "AB")
        if (a0 := part("A0")) is not None and (b0 := part("B0")) is not None:
            a, b = torch.cat([a, a0]), torch.cat([b, -b0], dim=1)
        return LoraUpdate(a, b, self.scale, part("magnitude"))


@dataclass(frozen=True)
class LoraAdapter:
    """The description of a model's LoRA adapter, which saves or merges it.

    It holds no tensors: `save` and `merge` are given the model's trained weights.
    """

    settings: LoraSettings
    family: api.ModelFamily
    targets: Sequence[LoraTarget]
    saved: Sequence[str]
    """The parameters that are trained whole, under all of their names."""
    ties: Mapping[str, str]
    """From each further name of a tied parameter to the one under which it is stored."""
    codecs: Mapping[str, BlockCodec]
    """The codec of each quantised weight, by parameter name."""
    token_layers: Mapping[str, str]
    """With trainable tokens: from the embedding and the head to their weight's stored name."""
    model_type: str | None = None
    class_with_tower: str | None = None
    """The name of transformers' class, if the model has its vision tower and generates text."""
    scores: bool = False
    """Whether the model has a `ScoreHead`."""

    @property
    def merged_config(self) -> api.Config:
        is_tied = any(target.weight in self.ties.values() for target in self.targets)
        return UNTIED if is_tied else {}

    def save(self, weights: api.Weights, folder: Path, base: str) -> None:
        """Write a PEFT folder for the model `base`.

        All layers get one rank and one scale, since not every reader knows PEFT's patterns.
        """
        wrapper = self._wrapper(folder, base)
        layers = [] if wrapper else self._expert_layers(weights)  # PEFT goes by the wrapper's type
        outer = functools.partial(_within, self.family.wrapper_prefixes(wrapper))
        updates = [target.update(weights) for target in self.targets]
        rank, alpha = max(update.rank for update in updates), self.settings.alpha
        owners = {key.rpartition(".")[0] for key in self.saved}
        whole = sorted(x for x in owners if not x.startswith(tuple(f"{y}." for y in owners)))
        # PEFT also wants the buffers of those modules, such as a router's bias.
        within = [key for key in weights if key.startswith(tuple(f"{name}." for name in whole))]
        tensors = {key: weights[self.ties.get(key, key)].whole() for key in (*self.saved, *within)}
        for target, update in zip(self.targets, updates, strict=True):
            parts = {self._peft_name(target): update}
            if layers and target.is_fused:
                parts = _by_layer(target.name, update, self.family.keys)
            for layer, part in parts.items():
                tensors |= _peft_tensors(layer, target, part, rank, alpha / rank)
        # PEFT ties the rows where the model ties the weights, and stores them once.
        own_rows = [name for name, key in self.token_layers.items() if key == f"{name}.weight"]
        tensors |= {f"{n}.{PEFT_ROWS}": weights[f"{n}.{tokens.ROWS}"].whole() for n in own_rows}
        prefixed = {PEFT_PREFIX + outer(key): t.contiguous() for key, t in tensors.items()}
        fused = [outer(target.name) for target in self.targets if target.is_fused]
        repository, _, revision = (
            (base, "", "") if Path(base).is_absolute() else base.partition("@")
        )
        (folder / WEIGHTS_FILE).write_bytes(save(prefixed, metadata={"format": "pt"}))
        config: dict[str, object] = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self.scores else "CAUSAL_LM",
            "base_model_name_or_path": repository,
            "r": rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": 0.0 if fused else self.settings.dropout,  # PEFT refuses both together
            "target_modules": layers or self._target_names(weights, outer),
            "modules_to_save": list(map(outer, whole)) or None,
            "use_dora": bool(self.settings.use_dora),
            "fan_in_fan_out": any(t.transposed and not t.is_embedding for t in self.targets),
            "bias": "none",
            "inference_mode": True,
        }
        # As PEFT records a class without a task type. With one, it would build no tower.
        if name := next(iter(wrapper.get("architectures") or ()), self.class_with_tower):
            config["task_type"] = None
            config["auto_mapping"] = {
                "base_model_class": name,
                "parent_library": "transformers",
            }
        if revision:
            config["revision"] = revision
        if fused and not layers:
            config["target_parameters"] = fused  # older releases of PEFT do not know the key
        if own_rows:
            ends = map(outer, own_rows)
            config["trainable_token_indices"] = dict.fromkeys(ends, self.settings.token_ids)
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
        self._write_quantization(folder, base)

    def _expert_layers(self, weights: api.Weights) -> list[str]:
        """The targets' last names, if they can mean the experts as the model's files have them.

        transformers 4 has a layer for each expert's projection, and no fused parameter to target.
        PEFT converts these names for transformers 5, but only both parameters of all blocks.
        """
        keys, anatomy = self.family.keys, self.family.anatomy
        fused = {target.name.rpartition(".")[2] for target in self.targets if target.is_fused}
        if not (self.model_type in _BY_LAYER_IN_PEFT and fused.issuperset(_GATED)):
            return []

        def last_names(weight: str) -> set[str]:
            stored = keys.of_expert(weight, 0) or [weight]
            return {key.removesuffix(".weight").rpartition(".")[2] for key in stored}

        adapted = {t.name if t.is_fused else f"{t.name}.weight" for t in self.targets}
        names = {name for weight in adapted for name in last_names(weight)}
        meant = {key for key in (*weights, *self.ties) if last_names(key) & names}
        are_layers = all(keys.of_expert(t.name, 0) for t in self.targets if t.is_fused)
        has_linear_router = not anatomy.stored_buffers  # DeepSeek's has a bias, and its own class
        is_exact = meant == adapted and (are_layers or has_linear_router)
        return sorted(names) if is_exact and keys.stacked else []

    def _wrapper(self, folder: Path, base: str) -> api.Config:
        """The config of `base`, if the trained model is only the language model within it."""
        if not base or type(self.family).wrapper_prefixes is api.ModelFamily.wrapper_prefixes:
            return {}
        config = api.open_model(str(folder / "base") if (folder / "base").is_dir() else base).config
        return config if self.family.wrapper_prefixes(config) else {}

    def _write_quantization(self, folder: Path, base: str) -> None:
        if not (kind := self.settings.quantization) or (folder / "base").is_dir():
            return  # a shipped base is rounded already
        weights = {name: codec.transposed for name, codec in self.codecs.items()}
        QuantizationInfo(quantize=kind, weights=weights).write(folder)
        logging.getLogger("meshloom").info(
            "The adapter was trained on %s in %s, and gives other logits on the unquantised "
            "model. `meshloom export --merge` writes the model as it was trained.",
            *(base, kind),
        )

    def _peft_name(self, target: LoraTarget) -> str:
        """PEFT wraps a module once for each adapted parameter, the first innermost."""
        if not target.is_fused:
            return target.name
        module = target.name.rpartition(".")[0]
        siblings = [other for other in self.targets if other.name.startswith(f"{module}.")]
        return module + ".base_layer" * siblings[::-1].index(target)

    def _target_names(self, weights: api.Weights, outer: Callable[[str], str]) -> list[str]:
        """Last names such as `q_proj`, as servers expect, where they mean exactly the targets."""
        names = [target.name for target in self.targets if not target.is_fused]
        if any(outer(name) != name for name in names):
            return list(map(outer, names))  # a tower has the same last names
        has_experts = any(key.endswith(f".{_GATED[0]}") for key in weights)
        if has_experts and any(name.endswith(_ALSO_OF_EXPERTS) for name in names):
            return names
        endings = sorted({name.rpartition(".")[2] for name in names})
        # PEFT also matches a module that only holds a layer, as those of Gemma 4's tower do.
        paths = [key.split(".") for key in (*weights, *self.ties)]
        meant = {".".join(p[:n]) for p in paths for n in range(1, len(p)) if p[n - 1] in endings}
        return endings if meant == set(names) else names

    def merge(self, weights: api.Weights) -> api.Weights:
        """Return the weights of a plain model that computes the same as the adapted one."""
        rows = {weight: tokens.stored_name(weight) for weight in self.token_layers.values()}
        added = (*(target.prefix for target in self.targets), *rows.values())
        plain = {name: tensor for name, tensor in weights.items() if not name.startswith(added)}
        for weight, name in rows.items():
            ids = self.settings.token_ids
            plain[weight] = tokens.replaced(weights[weight], ids, weights[name].whole())
        if self.merged_config:
            plain |= {name: weights[stored] for name, stored in self.ties.items()}
        for target in self.targets:
            merged = target.update(weights).merged(weights[target.weight], target.transposed)
            plain[target.name if target.is_fused else f"{target.name}.weight"] = merged
        return plain


def _within(prefixes: Mapping[str, str], name: str) -> str:
    """A module's or a tensor's name in the wrapper that has these `wrapper_prefixes`."""
    start = next((start for start in prefixes if f"{name}.".startswith(start)), "")
    return (prefixes.get(start, "") + f"{name}.".removeprefix(start))[:-1]


def _by_layer(name: str, update: LoraUpdate, keys: api.KeyMap) -> dict[str, LoraUpdate]:
    """Split the update of fused experts among their layers on disk. Those of one share its A."""
    if update.a.dim() == 2:
        return {keys.on_disk(name).removesuffix(".weight"): update}
    parts = {}
    for expert, (a, b) in enumerate(zip(update.a, update.b, strict=True)):
        layers = keys.of_expert(name, expert)
        for key, rows in zip(layers, b.chunk(len(layers)), strict=True):
            parts[key.removesuffix(".weight")] = LoraUpdate(a.clone(), rows, update.scale)
    return parts


def _peft_tensors(
    name: str, target: LoraTarget, update: LoraUpdate, rank: int, scale: float
) -> dict[str, Tensor]:
    """Return an update's tensors under PEFT's names, padded to `rank` and rescaled to `scale`."""
    update, spare = update.swapped() if target.swapped else update, rank - update.rank
    a, b = pad(update.a, (0, 0, 0, spare)), pad(update.b * (update.scale / scale), (0, spare))
    if a.dim() == 3:
        a, b = experts.to_peft(a, b)
    key = "lora_embedding_{}" if target.is_embedding else "lora_{}.weight"
    tensors = {key.format("A"): a, key.format("B"): b, "lora_magnitude_vector": update.magnitude}
    return {f"{name}.{key}": value for key, value in tensors.items() if value is not None}
