"""Decoding in one Triton kernel. bitsandbytes' needs codes and scales copied apart first."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshloom.lora.blocks.reference import BLOCK, INT8_STEP, nf4_levels

ROWS = 32


@triton.jit(do_not_specialize=["count"])
def kernel(
    words: tl.tensor,
    levels: tl.tensor,
    output: tl.tensor,
    count: int,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program decodes `ROWS` blocks. A block is int32 words of codes, then its scale."""
    per_word: tl.constexpr = 32 // BITS
    width: tl.constexpr = BLOCK // per_word
    block = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, inside = tl.arange(0, BLOCK)[None, :], block < count
    first = words + block * (width + 1)
    word = tl.load(first + column // per_word, inside, other=0)
    scale = tl.load(first + width, inside, other=0).to(tl.float32, bitcast=True)
    if BITS == 4:  # a byte's first code is its upper half
        values = tl.load(levels + ((word >> (((column % 8) ^ 1) * 4)) & 15)) * scale
    else:  # the left shift and the right one extend the sign
        values = ((word << (24 - column % 4 * 8)) >> 24).to(tl.float32) * scale * STEP
    tl.store(output + block * BLOCK + column, values.to(output.dtype.element_ty), inside)


def decode(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """As `reference.decode`."""
    count, bits = len(data), 4 if kind == "nf4" else 8
    output = data.new_empty(count, BLOCK, dtype=dtype)
    tensors = data.view(torch.int32), nf4_levels(data.device), output
    kernel[(triton.cdiv(count, ROWS),)](*tensors, count, bits, INT8_STEP, BLOCK, ROWS)
    return output
