"""Present a quantised model as a plain one: its config without quantisation, its weights whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import xxhash

from meshloom.checkpoint.quantized.awq import Awq
from meshloom.checkpoint.quantized.bnb import BitsAndBytes
from meshloom.checkpoint.quantized.compressed import CompressedTensors
from meshloom.checkpoint.quantized.fp8 import Fp8, Mxfp8
from meshloom.checkpoint.quantized.gptq import Gptq
from meshloom.checkpoint.quantized.method import Method, PackedTensors
from meshloom.checkpoint.quantized.mxfp4 import Mxfp4
from meshloom.core import api

_KEY, _TEXT = "quantization_config", "text_config"
_METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
    "mxfp8": Mxfp8,
}
# Their layers hold [inputs, outputs], and the quantisers store [outputs, inputs].
_WITH_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt")
_CONV1D = ("c_attn.weight", "c_fc.weight", "c_proj.weight", "q_attn.weight")


@dataclass(frozen=True)
class DequantizedModel:
    """A stored model whose quantised weights, if it has any, are dequantised as they are read."""

    source: str
    stored: api.StoredModel

    @cached_property
    def _method(self) -> Method | None:
        config = self.stored.config
        settings, text = config.get(_KEY), config.get(_TEXT)
        if settings is None and isinstance(text, dict):
            settings = text.get(_KEY)
        if settings is None:
            return None
        name = _method_name(settings)
        if name not in _METHODS:
            what = f"with {name!r}" if name else f"and its {_KEY} has no quant_method"
            raise api.UserError(
                f"{self.source} is quantised {what}. meshloom reads {', '.join(_METHODS)}. Use "
                "the model in one of those forms, or its unquantised original."
            )
        return _METHODS[name].parse({**settings, "quant_method": name}, self.source)

    @cached_property
    def config(self) -> Mapping[str, Any]:
        if not self._method:
            return self.stored.config
        config = _without_quantization(self.stored.config)
        if self._method.fits_bfloat16 and not (config.get("dtype") or config.get("torch_dtype")):
            config["dtype"] = "bfloat16"
        return config

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return self.stored.generation_config

    def weights(self) -> api.StoredWeights:
        if not (method := self._method):
            return self.stored.weights()
        method.check_installed(self.source)  # before a long download
        stored = self.stored.weights()
        packed = PackedTensors(self.source, method.quant_method, stored.tensors)
        plain = method.dequantize(packed)
        _check_rest(packed, plain)
        if self.config.get("model_type") in _WITH_CONV1D and not method.keeps_orientation:
            for key, tensor in plain.items():
                tensor.transposed = key.endswith(_CONV1D) and len(tensor.shape) == 2
                tensor.shape = tensor.shape[:: -1 if tensor.transposed else 1]
        # The same bytes are other weights under another block size or zero point.
        settings = xxhash.xxh3_64_hexdigest(method.model_dump_json(exclude_unset=True).encode())
        return api.StoredWeights({**packed.rest, **plain}, f"{stored.identity}-{settings}")


def _method_name(settings: object) -> str | None:
    if not isinstance(settings, dict):
        return None
    if settings.get("load_in_8bit"):
        return "bitsandbytes in 8 bits"
    if settings.get("load_in_4bit"):
        return "bitsandbytes"
    return str(name) if (name := settings.get("quant_method")) else None


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    # DeepSeek-V4 names its experts' type beside the quantisation's other settings.
    plain = {key: value for key, value in config.items() if key not in (_KEY, "expert_dtype")}
    if isinstance(text := plain.get(_TEXT), dict):
        plain[_TEXT] = {key: value for key, value in text.items() if key != _KEY}
    return plain


def _check_rest(packed: PackedTensors, plain: api.Weights) -> None:
    """Codes that no method claimed must not pass for weights."""
    for key, tensor in packed.rest.items():
        dtype = tensor.dtype
        is_integer = dtype is not None and not dtype.is_floating_point
        is_narrow = dtype is None or (dtype.itemsize == 1 and not is_integer)
        if is_narrow or (is_integer and key.endswith(("weight", "_packed", "_blocks"))):
            raise packed.damaged(f"{key} holds {_name(dtype)} codes, and has no scales")
        if key in plain:
            raise packed.damaged(f"{key} is stored both quantised and plain")
    if not plain:
        raise api.UserError(
            f"The config of {packed.source} says that its weights are quantised with "
            f"{packed.method}, and none is stored in that form. If they are plain, remove {_KEY} "
            "from config.json."
        )


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype or "unknown").removeprefix("torch.")
