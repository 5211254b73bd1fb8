"""A PEFT adapter folder as a `model.source`: its base model with the adapter merged in."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from meshloom.core import api
from meshloom.lora import tokens
from meshloom.lora.adapter import CONFIG_FILE, UNTIED
from meshloom.lora.reading import StoredAdapter, read_adapter
from meshloom.lora.update import lazy

# transformers' names for the two modules that a causal language model may tie.
_HEAD = "lm_head.weight"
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
        has_own_rows = _HEAD.removesuffix(".weight") in self.adapter.tokens
        return has_own_rows or any(name.endswith(_HEAD) or _is_embedding(name) for name in changed)

    @property
    def config(self) -> Mapping[str, Any]:
        return {**self.base.config, **(UNTIED if self._unties else {})}

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return self.base.generation_config

    def weights(self) -> api.StoredWeights:
        _warn_of_a_revision(self.folder, self.adapter.settings)
        base = api.by_parameter(self.base)
        tensors, unfit = dict(base.tensors), list[str]()
        is_tied = _HEAD not in tensors
        if quantization := self.adapter.quantization:
            rounded, unfit = quantization.rounded(tensors)
            tensors |= rounded
        if self._unties and (tied := list(filter(_is_embedding, tensors))):
            tensors.setdefault(_HEAD, tensors[tied[0]])
        for key, tensor in self.adapter.whole.items():
            if key in tensors and tensors[key].shape == tensor.shape:
                tensors[key] = lazy(tensor)
            else:
                unfit.append(key)
        for key, (ids, rows) in self._rows(is_tied and _HEAD in tensors).items():
            shape = tensors[key].shape if key in tensors else (0,)
            if shape[1:] == rows.shape[1:] and max(ids) < shape[0]:
                tensors[key] = tokens.replaced(tensors[key], ids, rows)
            else:
                unfit.append(f"the trained rows of {key}")
        for name, update in self.adapter.updates.items():
            key = name if name in tensors else f"{name}.weight"
            transposed = self._is_transposed(name)
            if key in tensors and tensors[key].shape == update.shape[:: -1 if transposed else 1]:
                tensors[key] = update.merged(tensors[key], transposed)
            else:
                unfit.append(name)
        if unfit:
            raise api.UserError(
                f"The adapter {self.folder} has tensors that fit no layer: {api.listing(unfit)}."
            )
        return api.StoredWeights(tensors, f"{base.identity}+{self.adapter.identity}")

    def _rows(self, has_tied_copy: bool) -> dict[str, tuple[list[int], Tensor]]:
        """A tied head that has no trained rows of its own follows the embedding."""
        rows = {f"{layer}.weight": found for layer, found in self.adapter.tokens.items()}
        if has_tied_copy and rows:
            rows.setdefault(_HEAD, next(iter(rows.values())))
        return rows

    def _is_transposed(self, name: str) -> bool:
        # PEFT stores the flag of the last layer that it adapted, which may be GPT-2's head.
        flag = self.adapter.settings.get("fan_in_fan_out")
        has_conv1d = bool(flag) or self.base.config.get("model_type") == "gpt2"
        return name in self.adapter.embeddings or (has_conv1d and f"{name}.weight" != _HEAD)


def _is_embedding(key: str) -> bool:
    return key.removesuffix(".weight").rpartition(".")[2] in _EMBEDDINGS


def _warn_of_a_revision(folder: Path, settings: Mapping[str, Any]) -> None:
    if settings.get("revision") not in (None, "", "main"):
        logging.getLogger("meshloom").warning(
            "%s was trained on the revision %r of its base, and a Hub id gives the latest. If they "
            "differ, download that one and put its folder in base_model_name_or_path.",
            *(folder, settings["revision"]),
        )
