"""Grouped products. Each program finds its own rows from `ends`, so the host never reads them."""

import triton
import triton.language as tl


@triton.jit
def product(
    rows: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    ends: tl.tensor,
    EXPERT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid counts tiles of the result, columns fastest. No tile spans two groups.

    The strides are constants: Triton does not notice that an `int` is 1, and would load the weights
    one value at a time.
    """
    across = tl.cdiv(OUTPUTS, COLUMNS)
    tile, every = tl.program_id(0) // across, tl.arange(0, BLOCK_EXPERTS)
    stops = tl.load(ends + tl.minimum(every, EXPERTS - 1))
    starts = tl.load(ends + tl.minimum(every, EXPERTS) - 1, every > 0, 0)
    counts = (stops - starts + ROWS - 1) // ROWS
    tiles_after = tl.cumsum(counts, 0)
    expert = tl.sum((tiles_after <= tile).to(tl.int32))
    if expert >= EXPERTS:  # the grid allows for a partial tile in every group
        return
    first = tl.sum(tl.where(every == expert, starts + (tile - tiles_after + counts) * ROWS, 0))
    row, stop = first + tl.arange(0, ROWS).to(tl.int64), tl.load(ends + expert)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    rows += row[:, None] * INPUTS
    weights += expert.to(tl.int64) * EXPERT_STRIDE + column[None, :] * OUTPUT_STRIDE
    is_row, is_column = row[:, None] < stop, column[None, :] < OUTPUTS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        at = start + tl.arange(0, DEPTH)
        left = tl.load(rows + at[None, :], is_row & (at[None, :] < INPUTS), 0.0)
        right = tl.load(
            weights + at[:, None] * INPUT_STRIDE, is_column & (at[:, None] < INPUTS), 0.0
        )
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(result + row[:, None] * OUTPUTS + column[None, :], total, is_row & is_column)


@triton.jit
def weight_gradient(
    upstream: tl.tensor,
    rows: tl.tensor,
    result: tl.tensor,
    ends: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is (tiles of the inputs, tiles of the outputs, experts)."""
    expert = tl.program_id(2)
    inputs = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    outputs = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    stop, total = tl.load(ends + expert), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.load(ends + expert - 1, expert > 0, 0), stop, DEPTH):
        row = start + tl.arange(0, DEPTH).to(tl.int64)
        across, down = row[None, :], row[:, None]
        left = tl.load(
            upstream + across * OUTPUTS + outputs, (across < stop) & (outputs < OUTPUTS), 0.0
        )
        right = tl.load(rows + down * INPUTS + inputs, (down < stop) & (inputs < INPUTS), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    at = (expert.to(tl.int64) * OUTPUTS + outputs) * INPUTS + inputs
    tl.store(result + at, total, (outputs < OUTPUTS) & (inputs < INPUTS))
