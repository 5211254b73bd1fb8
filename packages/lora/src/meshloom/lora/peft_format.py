"""A PEFT adapter folder as a `model.source`: its base model with the adapter merged in."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshloom.core import api
from meshloom.lora import tokens
from meshloom.lora.adapter import CONFIG_FILE, UNTIED
from meshloom.lora.layers import is_transposed
from meshloom.lora.names import translated
from meshloom.lora.reading import StoredAdapter, read_adapter, read_object
from meshloom.lora.update import lazy

# transformers' names for the two modules that a causal language model may tie.
_HEADS = {"lm_head", "embed_out"}
_EMBEDDINGS = {"embed_tokens", "embed_in", "embeddings", "tok_embeddings", "tokens_embed"}
_EMBEDDINGS |= {"w", "word_embeddings", "wte"}


class PeftFolder(api.CheckpointFormat):
    """The format of PEFT's adapter folders: LoRA, rsLoRA and DoRA."""

    def claims(self, source: str) -> bool:
        return (Path(source).expanduser() / CONFIG_FILE).is_file()

    def build(self, source: str) -> api.StoredModel:
        folder = Path(source).expanduser()
        adapter = read_adapter(source)
        # An export whose base exists nowhere else carries it, and may have been moved.
        shipped = folder / "base"
        base = str(shipped) if shipped.is_dir() else adapter.settings.get("base_model_name_or_path")
        if not (base and isinstance(base, str)):
            raise api.UserError(f"{folder / CONFIG_FILE} has no usable base_model_name_or_path.")
        if self.claims(base) and Path(base).resolve() == folder.resolve():
            raise api.UserError(f"{folder / CONFIG_FILE} names its own folder as its base model.")
        revision = adapter.settings.get("revision")
        if revision and not Path(base).expanduser().exists():
            base = f"{base}@{revision}"
        elif revision not in (None, "", "main"):
            logging.getLogger("meshloom").warning(
                "%s was trained on the revision %r of its base, which the folder %s should hold.",
                *(folder, revision, base),
            )
        return _MergedModel(folder, adapter, api.open_model(base))


@dataclass(frozen=True)
class _MergedModel:
    """A stored base model, with a stored adapter merged into each weight as it is read."""

    folder: Path
    adapter: StoredAdapter
    base: api.StoredModel

    @property
    def _unties(self) -> bool:
        changed = [*self.adapter.whole, *(f"{name}.weight" for name in self.adapter.updates)]
        has_own_rows = any(_is_head(layer) for layer in self.adapter.tokens)
        return has_own_rows or any(_is_head(name) or _is_embedding(name) for name in changed)

    @property
    def _vocabulary(self) -> int | None:
        """PEFT stores the embedding and the head whenever they were resized."""
        ends = (
            t for name, t in self.adapter.whole.items() if _is_head(name) or _is_embedding(name)
        )
        return next((len(tensor) for tensor in ends if tensor.dim() == 2), None)

    @property
    def config(self) -> Mapping[str, Any]:
        config = {**self.base.config, **(UNTIED if self._unties else {})}
        if not (size := self._vocabulary):
            return config
        if isinstance(text := config.get("text_config"), dict):
            return config | {"text_config": text | {"vocab_size": size}}
        return config | {"vocab_size": size}

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """An export's own settings stop at the tokens that the adapter learnt to end with."""
        if not (path := self.folder / "generation_config.json").is_file():
            return self.base.generation_config
        return read_object(path)

    def weights(self) -> api.StoredWeights:
        base = api.by_parameter(self.base)
        tensors, unfit = dict(base.tensors), list[str]()
        adapter = translated(self.adapter, base.spec, tensors)
        embedding, head = _ends(base)
        is_tied = head not in tensors
        if quantization := adapter.quantization:
            rounded, unfit = quantization.rounded(tensors)
            tensors |= rounded
        if self._unties and embedding in tensors:
            tensors.setdefault(head, tensors[embedding])
        for key, tensor in adapter.whole.items():
            skip = key in (embedding, head, head.removesuffix("weight") + "bias")  # may be resized
            if key in tensors and tensors[key].shape[skip:] == tensor.shape[skip:]:
                tensors[key] = lazy(tensor)
            else:
                unfit.append(key)
        rows = {f"{layer}.weight": found for layer, found in adapter.tokens.items()}
        if rows and is_tied and head in tensors:  # a head without rows follows its embedding
            rows.setdefault(head, next(iter(rows.values())))
        for key, (ids, values) in rows.items():
            shape = tensors[key].shape if key in tensors else (0,)
            if shape[1:] == values.shape[1:] and max(ids) < shape[0]:
                tensors[key] = tokens.replaced(tensors[key], ids, values)
            else:
                unfit.append(f"the trained rows of {key}")
        for name, update in adapter.updates.items():
            key = name if name in tensors else f"{name}.weight"
            transposed = name in adapter.embeddings or self._is_conv1d(name, base.spec)
            if key in tensors and tensors[key].shape == update.shape[:: -1 if transposed else 1]:
                tensors[key] = update.merged(tensors[key], transposed)
            else:
                unfit.append(name)
        if unfit:
            raise api.UserError(
                f"The adapter {self.folder} has tensors that fit no layer: {api.listing(unfit)}."
            )
        tensors |= self._with_biases(adapter, tensors)
        return api.StoredWeights(tensors, f"{base.identity}+{adapter.identity}")

    def _with_biases(self, adapter: StoredAdapter, tensors: api.Weights) -> api.Weights:
        biases = {f"{layer}.bias": bias for layer, bias in adapter.biases.items()}
        for key, bias in biases.items():
            if key not in tensors or tensors[key].shape != bias.shape:
                raise api.UserError(
                    f"The adapter {self.folder} uses lora_bias, and the model has no {key} to add "
                    "it to. PEFT cannot merge it either: train it again without lora_bias."
                )
        return {key: lazy(tensors[key].whole().float() + bias) for key, bias in biases.items()}

    def _is_conv1d(self, name: str, spec: api.ModelSpec | None) -> bool:
        if spec:
            try:
                return is_transposed(spec.module.get_submodule(name))
            except AttributeError:  # a parameter, or a layer of a tower that is not built
                return False
        # PEFT stores the flag of the last layer that it adapted, which may be GPT-2's head.
        flag = self.adapter.settings.get("fan_in_fan_out")
        return (bool(flag) or self.base.config.get("model_type") == "gpt2") and not _is_head(name)


def _ends(base: api.NamedWeights) -> tuple[str, str]:
    """The names of the embedding's weight and of the head's."""
    if not base.spec:
        return next(filter(_is_embedding, base.tensors), ""), "lm_head.weight"
    anatomy = base.spec.family.anatomy
    return f"{anatomy.embedding}.weight", f"{anatomy.head}.weight"


def _is_head(key: str) -> bool:
    return key.removesuffix(".weight").rpartition(".")[2] in _HEADS


def _is_embedding(key: str) -> bool:
    return key.removesuffix(".weight").rpartition(".")[2] in _EMBEDDINGS
