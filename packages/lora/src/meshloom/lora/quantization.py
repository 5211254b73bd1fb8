"""Choose the frozen weights to quantise, and list them in an export's quantization.json."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, Field, StrictBool, ValidationError

from meshloom.core import api
from meshloom.lora import experts
from meshloom.lora.blocks.reference import bitsandbytes
from meshloom.lora.codec import BlockCodec, is_stored_in_nf4
from meshloom.lora.layers import FrozenLinear, is_linear, is_transposed
from meshloom.lora.section import LoraSettings, Quantization
from meshloom.lora.targets import match

QUANTIZATION_FILE = "quantization.json"


def choose_codecs(
    settings: LoraSettings, spec: api.ModelSpec, targets: Sequence[str], saved: Sequence[str]
) -> dict[str, BlockCodec]:
    """Return a codec by parameter name. `loftq` without `quantize` takes only adapted layers."""
    if not (kind := settings.quantization):
        return {}
    with torch.device("cpu"):  # or tables that it makes on import would be on the meta device
        bitsandbytes()
    adapted = {f"{name}.weight" for name in targets}
    matrices = dict(_matrices(spec))
    patterns = settings.implied.unquantized if settings.implied else ()
    plain = {*saved, *(name for pattern in patterns for name in match(pattern, list(matrices)))}
    codecs = {
        name: BlockCodec(kind, tuple(spec.module.get_parameter(name).shape), transposed)
        for name, transposed in matrices.items()
        if name not in plain and (settings.quantize or name in adapted)
    }
    if not codecs:
        key = "quantize" if settings.quantize else "init_lora_weights=loftq"
        raise api.UserError(
            f"lora.{key} finds no frozen linear layer in the model's blocks to quantise. "
            "Check target_modules and modules_to_save."
        )
    return codecs


def left_unquantized(settings: LoraSettings, start: api.RunStart) -> list[str]:
    """The linear layers' weights that a source in nf4 does not hold in nf4.

    Its author chose them, so QLoRA on that source trains the model that was published.
    """
    if settings.quantize != "nf4" or settings.method == "loftq":
        return []
    linear = [name for name, _ in _matrices(start.spec) if name.endswith(".weight")]
    plain = [name for name in linear if not is_stored_in_nf4(start.stored.get(name))]
    return plain if len(plain) < len(linear) else []


def _matrices(spec: api.ModelSpec) -> Iterator[tuple[str, bool]]:
    """Yield the name of each matrix in the blocks, and whether it is [inputs, outputs].

    Routers are left out: their rounding would send tokens to other experts.
    """
    anatomy = spec.family.anatomy
    blocks = spec.module.get_submodule(anatomy.blocks)
    for name, module in blocks.named_modules(prefix=anatomy.blocks):
        is_router = anatomy.experts and name.endswith(f".{anatomy.experts.router}")
        if is_linear(module) and not is_router:
            yield f"{name}.weight", is_transposed(module)
        for own, parameter in module.named_parameters(recurse=False):
            if experts.is_fused(own, parameter):
                yield f"{name}.{own}", False


def attach_codecs(spec: api.ModelSpec, codecs: Mapping[str, BlockCodec]) -> None:
    """Give each quantised layer its codec. Call this once the adapters are in place."""
    for name, codec in codecs.items():
        owner, _, parameter = name.rpartition(".")
        layer = spec.module.get_submodule(owner)
        if parameter in experts.FUSED:
            experts.quantize(layer, parameter, codec)
            continue
        if not isinstance(layer, FrozenLinear):
            spec.module.set_submodule(owner, layer := FrozenLinear(layer))
        layer.codec = codec
    spec.codecs |= codecs


class QuantizationInfo(BaseModel):
    """The content of quantization.json: how an adapter's base was quantised in training."""

    format_version: Literal[1] = 1
    quantize: Quantization
    weights: Annotated[dict[str, StrictBool], Field(min_length=1)]
    """Each quantised parameter, and whether it is stored as [inputs, outputs]."""

    def write(self, folder: Path) -> None:
        (folder / QUANTIZATION_FILE).write_text(self.model_dump_json(indent=2) + "\n", "utf-8")

    def rounded(self, tensors: api.Weights) -> tuple[api.Weights, list[str]]:
        """The stored tensors as they were in training, and the names that fit none of them."""
        rounded, unfit = {}, []
        for name, transposed in self.weights.items():
            if name in tensors and len(tensors[name].shape) in (2, 3 - transposed):
                codec = BlockCodec(self.quantize, tensors[name].shape, transposed)
                rounded[name] = codec.rounded(tensors[name])
            else:
                unfit.append(name)
        return rounded, unfit


def read_quantization(folder: Path) -> QuantizationInfo | None:
    if not (path := folder / QUANTIZATION_FILE).exists():
        return None
    try:
        return QuantizationInfo.model_validate_json(path.read_bytes())
    except OSError as error:
        raise api.UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["loc"] == ("format_version",) and isinstance(fault["input"], int):
            raise api.UserError(f"{path} has a newer format. Upgrade meshloom.") from None
        where = "".join(f"{key}: " for key in fault["loc"][:1])
        raise api.UserError(f"{path} is damaged ({where}{fault['msg']}). Export again.") from None
