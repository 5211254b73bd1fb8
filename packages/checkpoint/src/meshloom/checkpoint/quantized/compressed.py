"""compressed-tensors, as llm-compressor writes it. That library decompresses each weight."""

import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from pydantic import ValidationError, model_validator
from torch import Tensor

from meshloom.checkpoint.files import StoredTensor
from meshloom.checkpoint.quantized.method import (
    FLOATS,
    Dequantized,
    Method,
    PackedTensors,
    blocks_in,
    covering,
    first_fault,
)
from meshloom.core import api

_FP8 = torch.float8_e4m3fn
_INTEGERS = "pack-quantized"
# For each format: the name of a layer's codes, their types and the types of their scales.
_FORMATS: dict[str, tuple[str, tuple[torch.dtype, ...], tuple[torch.dtype, ...]]] = {
    _INTEGERS: ("weight_packed", (torch.int32,), FLOATS),
    "int-quantized": ("weight", (torch.int8,), FLOATS),
    "float-quantized": ("weight", (_FP8,), FLOATS),
    "naive-quantized": ("weight", (torch.int8, _FP8), FLOATS),
    "mxfp8-quantized": ("weight", (_FP8,), (torch.uint8,)),
    "mxfp4-pack-quantized": ("weight_packed", (torch.uint8,), (torch.uint8,)),
    "nvfp4-pack-quantized": ("weight_packed", (torch.uint8,), (_FP8,)),
}
_OF_ACTIVATIONS = [
    f".{owner}_{part}"
    for owner in ("input", "output", "q", "k", "v")
    for part in ("scale", "zero_point", "global_scale")
]
_WORD = 32


class UnpackedByLibrary(Method):
    """A method whose codes the compressed-tensors library unpacks."""

    def check_installed(self, source: str) -> None:
        try:
            importlib.import_module("compressed_tensors")
        except ImportError as error:
            raise api.UserError(
                f"{source} is quantised with {self.quant_method}, which needs the library "
                f"compressed-tensors ({error}). Run: pip install 'meshloom[compressed]'"
            ) from None


def unpack_integers(words: Tensor, bits: int) -> Tensor:
    """The unsigned integers in each row of int32 `words`, from the lowest bits up, in fp32."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    shape = torch.Size([len(words), words.shape[1] * _WORD // bits])
    signed: Tensor = unpack_from_int32(words, bits, shape)
    return signed.float() + (1 << (bits - 1))


class CompressedTensors(UnpackedByLibrary):
    """Each of `config_groups` has the scheme of the layers that it targets."""

    config_groups: dict[str, Any]
    format: str
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _only_quantized(self) -> Self:
        if (sparse := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise ValueError(f"its sparsity_config has the format {sparse!r}")
        for key in ("moe_sparsity_config", "transform_config"):
            if getattr(self, key):
                raise ValueError(f"its {key} changes what the layers compute")
        return self

    def dequantize(self, packed: PackedTensors) -> dict[str, Dequantized]:
        schemes, plain = self._schemes(packed), {}
        packed.drop(*_OF_ACTIVATIONS)
        for layer in packed.stems(".weight_scale", ".weight_packed"):
            weight = _Weight.take(packed, layer, _scheme_of(layer, schemes, packed))
            key = f"{layer}.weight"
            plain[key] = Dequantized(weight.shape, weight.read, packed.name(key))
        return plain

    def _schemes(self, packed: PackedTensors) -> dict[str, Any]:
        """The scheme of each target, with its format filled in."""
        from compressed_tensors.quantization import QuantizationConfig

        try:
            groups = QuantizationConfig(config_groups=self.config_groups).config_groups
        except (ValidationError, KeyError) as error:
            cause = first_fault(error) if isinstance(error, ValidationError) else error.args[0]
            raise packed.damaged(f"compressed-tensors refuses its config ({cause})") from None
        schemes = [scheme for scheme in groups.values() if scheme.weights]
        for scheme in schemes:
            scheme.format = getattr(scheme.format, "value", scheme.format) or self.format
            if scheme.format not in _FORMATS:
                known = ", ".join(_FORMATS)
                raise packed.damaged(f"the format {scheme.format!r} is none of {known}")
        return {target: scheme for scheme in schemes for target in scheme.targets}


def _scheme_of(layer: str, schemes: Mapping[str, Any], packed: PackedTensors) -> Any:
    """As in the library, a layer's name comes before a pattern, and that before its class."""
    from compressed_tensors.utils.match import match_name

    try:
        named = [target for target in schemes if match_name(layer, target)]
    except re.error as error:
        raise packed.damaged(f"the target {error.pattern!r} is no pattern ({error})") from None
    named.sort(key=lambda target: (target.startswith("re:"), target))
    classes = ("Embedding", "Linear") if "embed" in layer.rpartition(".")[2] else ("Linear",)
    if not (found := [target for target in (*named, *classes) if target in schemes]):
        raise packed.damaged(f"{layer} is quantised, and no config group targets it")
    return schemes[found[0]]


@dataclass(frozen=True)
class _Weight:
    """One layer's stored tensors, which are checked here because the library would broadcast."""

    shape: tuple[int, int]
    scheme: Any
    parts: dict[str, StoredTensor]
    block_rows: int | None
    """How many rows share a scale. None if the whole matrix has one."""

    @classmethod
    def take(cls, packed: PackedTensors, layer: str, scheme: Any) -> Self:
        name, code_types, scale_types = _FORMATS[scheme.format]
        args, codes = scheme.weights, packed.take(f"{layer}.{name}", code_types, (None, None))
        rows, columns = codes.shape
        if scheme.format == _INTEGERS:
            stated = packed.take(f"{layer}.weight_shape", (torch.int64, torch.int32), (2,))
            height, columns = stated.whole().tolist()
            if codes.shape != (height, blocks_in(columns * args.num_bits, _WORD)):
                raise packed.damaged(
                    f"{layer}.{name} has the shape {list(codes.shape)}, which does not hold "
                    f"{[height, columns]} values of {args.num_bits} bits"
                )
        elif name == "weight_packed":
            columns *= 2
        block = _block(args, columns)
        if args.group_size and columns % args.group_size and args.strategy != "channel":
            raise packed.damaged(f"{layer}'s {columns} inputs are not groups of {args.group_size}")
        grid = block and (blocks_in(rows, block[0]), blocks_in(columns, block[1]))
        scales = packed.take(f"{layer}.weight_scale", scale_types, grid)
        if not grid and any(size != 1 for size in scales.shape):
            raise packed.damaged(f"{layer}.weight_scale is {list(scales.shape)} and not one value")
        parts = {name: codes, "weight_scale": scales}
        zeros = f"{layer}.weight_zero_point"
        if args.symmetric:
            packed.rest.pop(zeros, None)  # older releases stored zeros
        elif grid and scheme.format == _INTEGERS and args.strategy != "block":
            words = blocks_in(rows * args.num_bits, _WORD), grid[1]
            parts["weight_zero_point"] = packed.take(zeros, [torch.int32], words)
        else:
            parts["weight_zero_point"] = packed.take(zeros, [torch.int8], scales.shape)
        if scheme.format == "nvfp4-pack-quantized":
            parts["weight_global_scale"] = packed.take(f"{layer}.weight_global_scale", FLOATS, (1,))
        return cls((rows, columns), scheme, parts, block[0] if block else None)

    def read(self, box: api.Box) -> Tensor:
        from compressed_tensors.compressors import BaseCompressor

        # Zero points are packed down the columns, and 32 of them always fill whole words.
        step = _WORD * (self.block_rows or 1)
        runs, within = covering(box[0], step)
        rows = slice(runs.start * step, min(runs.stop * step, self.shape[0]))
        state = {name: self._rows_of(name, rows) for name in self.parts}
        state["weight_shape"] = torch.tensor([rows.stop - rows.start, self.shape[1]], device="cpu")
        if state["weight_scale"].dtype in FLOATS:  # the product is rounded to the scales' type
            state["weight_scale"] = state["weight_scale"].float()
        compressor = BaseCompressor.get_value_from_registry(self.scheme.format)
        values: Tensor = compressor.decompress(state, self.scheme)["weight"]
        return values[within, box[1]]

    def _rows_of(self, name: str, rows: slice) -> Tensor:
        """The part of a stored tensor that belongs to these rows of the weight."""
        tensor = self.parts[name]
        if name in ("weight_scale", "weight_zero_point", "weight_global_scale"):
            if self.block_rows is None or name == "weight_global_scale":
                return tensor.whole()
            rows = covering(rows, self.block_rows)[0]
            if tensor.dtype == torch.int32:
                bits = self.scheme.weights.num_bits
                rows = covering(slice(rows.start * bits, rows.stop * bits), _WORD)[0]
        return tensor.read((rows, slice(0, tensor.shape[1])))


def _block(args: Any, columns: int) -> tuple[int, int] | None:
    """The rows and columns that share a scale. None if the whole matrix does."""
    if args.strategy == "block":
        return args.block_structure[0], args.block_structure[1]
    if args.strategy in ("group", "tensor_group"):
        return 1, args.group_size
    return (1, max(columns, 1)) if args.strategy == "channel" else None
