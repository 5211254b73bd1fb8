"""AWQ's GEMM layout: 4-bit integers packed along the outputs, in groups of inputs."""

from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import BeforeValidator
from torch import Tensor

from meshloom.checkpoint.quantized.compressed import UnpackedByLibrary, unpack_integers
from meshloom.checkpoint.quantized.method import (
    FLOATS,
    Dequantized,
    PackedTensors,
    blocks_in,
    covering,
)
from meshloom.core import api

_PER_WORD = 8
_Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())]


class Awq(UnpackedByLibrary):
    """`qweight` is [inputs, words], `qzeros` [groups, words] and `scales` [groups, outputs]."""

    keeps_orientation: ClassVar[bool] = False

    bits: Literal[4] = 4
    group_size: api.Count | Literal[-1] = 128
    zero_point: Literal[True] = True
    version: _Gemm | None = None
    format: _Gemm | None = None

    def dequantize(self, packed: PackedTensors) -> dict[str, Dequantized]:
        plain = {}
        for layer in packed.stems(".qweight", ".qzeros"):
            codes = packed.take(f"{layer}.qweight", [torch.int32], (None, None))
            (inputs, words), key = codes.shape, f"{layer}.weight"
            size = self.group_size if self.group_size > 0 else max(inputs, 1)
            groups, outputs = blocks_in(inputs, size), words * _PER_WORD
            zeros = packed.take(f"{layer}.qzeros", [torch.int32], (groups, words))
            scales = packed.take(f"{layer}.scales", FLOATS, (groups, outputs))
            read = partial(_read, codes, zeros, scales, size)
            plain[key] = Dequantized((outputs, inputs), read, packed.name(key))
        return plain


def _read(
    codes: api.LazyTensor, zeros: api.LazyTensor, scales: api.LazyTensor, size: int, box: api.Box
) -> Tensor:
    outputs, inputs = box
    (words, within), groups = covering(outputs, _PER_WORD), covering(inputs, size)[0]
    at = torch.arange(inputs.start, inputs.stop, device="cpu") // size - groups.start
    values = _unpack(codes.read((inputs, words))) - _unpack(zeros.read((groups, words)))[at]
    return (values[:, within] * scales.read((groups, outputs)).float()[at]).T


def _unpack(words: Tensor) -> Tensor:
    """A word holds its even outputs first, and then its odd ones."""
    return unpack_integers(words, 4).view(len(words), -1, 2, 4).mT.flatten(1)
