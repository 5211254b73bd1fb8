"""The bytes of a quantised block, defined in plain torch: its codes, then its scale in fp32.

The codes are those of bitsandbytes on a CPU. Its kernels for devices round some values to other
codes, so they do not encode here. Each operation below has one result under IEEE 754.
"""

import functools
from types import ModuleType

import torch
from torch import Tensor

from meshloom.core import api

BLOCK = 64
"""This many consecutive weights of an [outputs, inputs] matrix share one scale."""
BLOCK_BYTES = {"nf4": BLOCK // 2 + 4, "int8": BLOCK + 4}
INT8_STEP = 7.874015718698502e-3
"""1 / 127 in fp32."""


def bitsandbytes() -> ModuleType:
    """Import and return bitsandbytes' functions."""
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise api.UserError(
            f"A quantised base needs bitsandbytes ({error}). Run: pip install 'meshloom[qlora]'"
        ) from None
    return functional


@functools.cache
def nf4_levels(device: torch.device) -> Tensor:
    """The 16 values that an nf4 code stands for, rising from -1 to 1."""
    levels: Tensor = bitsandbytes().get_4bit_type("nf4", "cpu")
    return levels.to(device)


def encode(blocks: Tensor, kind: str) -> Tensor:
    """From fp32 [blocks, BLOCK] to uint8 [blocks, bytes]."""
    scales = blocks.abs().amax(dim=1, keepdim=True)
    if kind == "nf4":
        levels = nf4_levels(blocks.device)
        scaled = blocks * scales.clamp_min(1e-38).reciprocal()
        each = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True)
        codes = (each[:, 0::2] * 16 + each[:, 1::2]).to(torch.uint8)
    else:
        scaled = blocks * (scales.reciprocal() * 127)
        codes = scaled.nan_to_num(0, 0, 0).round().to(torch.int8).view(torch.uint8)
    return torch.cat([codes, scales.view(torch.uint8)], dim=1)


def parted(data: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes [blocks, bytes] and the scales [blocks]."""
    words = data.view(torch.int32)  # faster to copy than bytes
    codes, scales = words[:, :-1].contiguous(), words[:, -1].contiguous()
    return codes.view(torch.uint8), scales.view(torch.float32)


def decode(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """From uint8 [blocks, bytes] to [blocks, BLOCK]."""
    codes, scales = parted(data)
    if kind == "int8":
        return (codes.view(torch.int8) * scales[:, None] * INT8_STEP).to(dtype)
    each = torch.stack([codes >> 4, codes & 15], dim=-1).flatten().int()
    values = nf4_levels(data.device).index_select(0, each).view(-1, BLOCK)
    return (values * scales[:, None]).to(dtype)
