"""A GGUF file's tensors, each made from one parameter, and the writing of such a file."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from meshloom.core import api

Metadata = dict[str, Any]
"""GGUF's keys and values. In a key, `{arch}` stands for the architecture's name."""

_Type = gguf.GGMLQuantizationType
_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}
# Routers decide between near ties, and llama.cpp's convolution takes no other type.
_ALWAYS_F32 = ("ffn_gate_inp", "ssm_conv1d")


@dataclass(frozen=True)
class GgufTensor:
    """A parameter under llama.cpp's name and in its layout. Only `parts` reads any values."""

    name: str
    source: api.LazyTensor
    rows: Tensor | None = None
    """The source's rows, in the order in which the file has them."""
    columns: Tensor | None = None
    convert: Callable[[Tensor], Tensor] = lambda values: values
    """Any other change. It is given some of the first dimension at a time."""

    @classmethod
    def of(cls, name: str, values: Tensor) -> "GgufTensor":
        return cls(name, api.Computed(tuple(values.shape), values.__getitem__))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.convert(torch.empty(self.source.shape, device="meta")).shape)

    def parts(self) -> Iterator[Tensor]:
        """Yield the values in fp32, cut along the first dimension."""
        if self.rows is None and len(self.source.shape) > 1:
            parts: Iterator[Tensor] = map(self.source.read, self.source.row_boxes())
        else:
            parts = iter([self.source.whole()[slice(None) if self.rows is None else self.rows]])
        for part in parts:
            yield self.convert((part if self.columns is None else part[:, self.columns]).float())


def write_gguf(
    path: Path, arch: str, metadata: Mapping[str, Any], tensors: Sequence[GgufTensor], kind: str
) -> None:
    """Write a file of the type `kind`, such as `q8_0`, with one tensor in memory at a time."""
    file_type = gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"]
    with closing(gguf.GGUFWriter(path, arch)) as writer:
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            if value is not None:
                writer.add_key_value(key.replace("{arch}", arch), value, _VALUE_TYPES[type(value)])
        types = [_stored_type(tensor, getattr(_Type, kind.upper())) for tensor in tensors]
        for tensor, stored in zip(tensors, types, strict=True):
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, stored)
            writer.add_tensor_info(tensor.name, shape, np.dtype("uint8"), math.prod(shape), stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, stored in zip(tensors, types, strict=True):
            writer.write_tensor_data(_encoded(tensor, stored))


def _stored_type(tensor: GgufTensor, wanted: _Type) -> _Type:
    is_matrix = len(tensor.shape) > 1 and not tensor.name.endswith(".bias")
    if not is_matrix or any(part in tensor.name for part in _ALWAYS_F32):
        return _Type.F32
    return _Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(tensor: GgufTensor, stored: _Type) -> np.ndarray:
    content = np.empty(math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored)), np.uint8)
    limit = torch.finfo(torch.float16 if stored == _Type.F16 else torch.bfloat16).max
    start = 0
    for part in tensor.parts():
        if not part.abs().max() <= limit:
            raise api.UserError(
                f"{tensor.name} has values that are not finite in {stored.name}. Use a wider type."
            )
        encoded = gguf.quantize(part.contiguous().numpy(), stored).reshape(-1).view(np.uint8)
        content[start : start + len(encoded)] = encoded
        start += len(encoded)
    return content
