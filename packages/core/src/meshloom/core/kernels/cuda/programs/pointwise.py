"""SwiGLU, rotary positions and the cross-entropy, each in one launch."""

import triton
import triton.language as tl


@triton.jit
def gate(
    gates: tl.tensor,
    ups: tl.tensor,
    result: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (rows, blocks of a row)."""
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gates + row * gate_stride + at, at < width).to(tl.float32)
    up = tl.load(ups + row * up_stride + at, at < width).to(tl.float32)
    tl.store(result + row * width + at, x * tl.sigmoid(x) * up, at < width)


@triton.jit
def gate_backward(
    upstream: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    to_gate: tl.tensor,
    to_up: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gates + row * gate_stride + at, at < width).to(tl.float32)
    up = tl.load(ups + row * up_stride + at, at < width).to(tl.float32)
    opening = tl.sigmoid(x)
    passed = tl.load(upstream + row * width + at, at < width).to(tl.float32) * opening
    tl.store(to_gate + row * width + at, passed * (1 + x * (1 - opening)) * up, at < width)
    tl.store(to_up + row * width + at, passed * x, at < width)


@triton.jit
def rotary(
    states: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    result: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (tokens, blocks of heads)."""
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    own, angle = (token * HEADS + head) * 2 * HALF + at, token * 2 * HALF + at
    inside = (head < HEADS) & (at < HALF)
    first = tl.load(states + own, inside).to(tl.float32)
    second = tl.load(states + own + HALF, inside).to(tl.float32)
    first_cos = tl.load(cosines + angle, at < HALF).to(tl.float32)
    second_cos = tl.load(cosines + angle + HALF, at < HALF).to(tl.float32)
    into_first = -tl.load(sines + angle, at < HALF).to(tl.float32)
    into_second = tl.load(sines + angle + HALF, at < HALF).to(tl.float32)
    if TRANSPOSED:
        into_first, into_second = into_second, into_first
    tl.store(result + own, first * first_cos + second * into_first, inside)
    tl.store(result + own + HALF, second * second_cos + first * into_second, inside)


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    factor: float,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row: a pass for the softmax's denominator, and one that leaves the gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits, target = logits + row * VOCABULARY, tl.load(targets + row)
    top, total = tl.full((), -1e30, tl.float32), tl.full((), 0, tl.float32)
    picked = tl.load(logits + target).to(tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.where(at < VOCABULARY, tl.load(logits + at, at < VOCABULARY).to(tl.float32), -3e38)
        higher = tl.maximum(top, tl.max(x))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
    tl.store(losses + row, tl.log(total) + (top - picked))
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    for start in range(0, VOCABULARY, BLOCK):
        at = start + tl.arange(0, BLOCK)
        likelihood = tl.exp(tl.load(logits + at, at < VOCABULARY).to(tl.float32) - top) / total
        tl.store(
            logits + at, (likelihood - (at == target).to(tl.float32)) * factor, at < VOCABULARY
        )
