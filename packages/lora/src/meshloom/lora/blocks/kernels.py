"""Encode and decode blocks on the device that holds them, by kernels that have passed a check."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.lora.blocks import reference
from meshloom.lora.blocks.reference import BLOCK

_TRIAL_BLOCKS = 77


def encode(blocks: Tensor, kind: str) -> Tensor:
    """As `reference.encode` on the CPU. A device that rounds otherwise leaves it to the CPU."""
    data: Tensor = _encoder()(blocks, kind)
    return data


@torch.library.custom_op("meshloom::decode_blocks", mutates_args=())
def decode(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """As `reference.decode`. It is one operation to a compiler and to a dry run."""
    values: Tensor = _decoder()(data, kind, dtype)
    return values


@decode.register_fake
def _decoded_shape(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape[0], BLOCK, dtype=dtype)


@functools.cache
def _encoder() -> Callable[..., Any]:
    return api.verified("quantising", _encode_on_device, _encode_on_host, _encoding_trial)


@functools.cache
def _decoder() -> Callable[..., Any]:
    kernels = _decode_with_triton, _decode_with_bitsandbytes
    return api.verified("dequantising", kernels, reference.decode, _decoding_trial)


def _encode_on_device(blocks: Tensor, kind: str) -> Tensor | None:
    return None if blocks.is_cpu else reference.encode(blocks, kind)


def _encode_on_host(blocks: Tensor, kind: str) -> Tensor:
    return reference.encode(blocks.cpu(), kind).to(blocks.device)


def _decode_with_triton(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor | None:
    if not (data.is_cuda and importlib.util.find_spec("triton")):
        return None
    from meshloom.lora.blocks import triton_decode

    return triton_decode.decode(data, kind, dtype)


def _decode_with_bitsandbytes(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor | None:
    if kind != "nf4" or not (data.is_cpu or data.is_cuda):
        return None
    library, (codes, scales) = reference.bitsandbytes(), reference.parted(data)
    state = library.QuantState(scales, torch.Size([len(data), BLOCK]), None, BLOCK, kind, dtype)
    values: Tensor = library.dequantize_4bit(codes.view(-1, 1), state)
    return values


def _trial_blocks(kind: str) -> Tensor:
    """Values halfway between two levels, whose codes follow the last bit of each product."""
    generator, host = torch.Generator().manual_seed(0), torch.device("cpu")
    levels = reference.nf4_levels(host) if kind == "nf4" else torch.arange(-127, 128) / 127
    below = torch.randint(len(levels) - 1, (_TRIAL_BLOCKS, BLOCK), generator=generator)
    blocks = (levels[below] + levels[below + 1]) / 2
    blocks[:, 0], blocks[0] = 1, 0
    return blocks * torch.randn(_TRIAL_BLOCKS, 1, generator=generator)


def _encoding_trial(blocks: Tensor, kind: str) -> Iterator[tuple[Tensor, str]]:
    yield _trial_blocks(kind).to(blocks.device), kind


def _decoding_trial(data: Tensor, kind: str, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield reference.encode(_trial_blocks(kind), kind).to(data.device), kind, dtype
