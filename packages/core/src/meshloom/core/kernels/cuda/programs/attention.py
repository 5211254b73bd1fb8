"""Causal attention by tiles with an online softmax, over sequences that may share prefixes.

States are [tokens, heads, size]. `spans` and `readers` are those of `prefix_tree.PrefixTree`. A
position counts a sequence's keys from 0. A tile's rows past the end repeat the last one, so that
loads need no mask. Each program writes results of its own, so no sum depends on their order.
"""

import triton
import triton.language as tl


@triton.jit
def _span(spans: tl.tensor) -> tuple[tl.tensor, ...]:
    """The grid's sequence: its first query's token, its queries, and its prefix's length."""
    spans += tl.program_id(1) * 6
    return tl.load(spans), tl.load(spans + 1).to(tl.int32), tl.load(spans + 2).to(tl.int32)


@triton.jit
def _load(states: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, WIDTH], with zeros past the head's size. `rows` counts the heads of all tokens."""
    at = tl.arange(0, WIDTH)[None, :]
    return tl.load(states + rows[:, None] * SIZE + at, at < SIZE, 0.0)


@triton.jit
def _store(
    states: tl.tensor, rows: tl.tensor, is_real: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr
) -> None:
    at = tl.arange(0, tile.shape[1])[None, :]
    tl.store(states + rows[:, None] * SIZE + at, tile, is_real[:, None] & (at < SIZE))


@triton.jit
def _scores(
    left: tl.tensor, right: tl.tensor, scale: float, softcap: float, CAPPED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores [left, right], and their derivative by the plain products."""
    scores = tl.dot(left, tl.trans(right), input_precision="ieee") * scale
    slope = tl.full((1, 1), 1, tl.float32) * scale
    if CAPPED:
        bent = 2 * tl.sigmoid(2 * scores / softcap) - 1
        scores, slope = bent * softcap, (1 - bent * bent) * scale
    return scores, slope


@triton.jit(do_not_specialize=["window"])
def forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    totals: tl.tensor,
    spans: tl.tensor,
    key_rows: tl.tensor,
    scale: float,
    softcap: float,
    window: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CAPPED: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """The grid is (tiles of queries, sequences, heads). `totals` gets each row's log-sum-exp."""
    token, count, prefix = _span(spans)
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN, tl.program_id(2)
    if first >= count:
        return
    key_rows += tl.load(spans + tl.program_id(1) * 6 + 3)
    own = first + tl.arange(0, OWN)
    position = prefix + tl.minimum(own, count - 1)
    rows, stop = (token + position - prefix) * HEADS + head, prefix + tl.minimum(first + OWN, count)
    query, output = _load(queries, rows, SIZE, WIDTH), tl.zeros((OWN, WIDTH), tl.float32)
    top, total = tl.full((OWN,), -1e30, tl.float32), tl.zeros((OWN,), tl.float32)
    if sinks is not None:
        top, total = total + tl.load(sinks + head).to(tl.float32), total + 1
    for start in range(tl.maximum(prefix + first - window + 1, 0), stop, OTHERS):
        seen = start + tl.arange(0, OTHERS)
        at = tl.load(key_rows + tl.minimum(seen, stop - 1)) * (HEADS // GROUP) + head // GROUP
        scores, _ = _scores(query, _load(keys, at, SIZE, WIDTH), scale, softcap, CAPPED)
        back = position[:, None] - seen[None, :]
        scores = tl.where((back >= 0) & (back < window), scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        top, total = higher, total * fade + tl.sum(weights, 1)
        value = _load(values, at, SIZE, WIDTH)
        output = tl.dot(
            weights.to(value.dtype), value, output * fade[:, None], input_precision="ieee"
        )
    _store(outputs, rows, own < count, output / total[:, None], SIZE)
    tl.store(totals + rows, top + tl.log(total), own < count)


@triton.jit(do_not_specialize=["window"])
def backward_by_query(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    upstream: tl.tensor,
    totals: tl.tensor,
    means: tl.tensor,
    outputs: tl.tensor,
    to_queries: tl.tensor,
    spans: tl.tensor,
    key_rows: tl.tensor,
    scale: float,
    softcap: float,
    window: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CAPPED: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """On the grid of `forward`. `means` gets each row's weighted mean of its weights' gradients."""
    token, count, prefix = _span(spans)
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN, tl.program_id(2)
    if first >= count:
        return
    key_rows += tl.load(spans + tl.program_id(1) * 6 + 3)
    own = first + tl.arange(0, OWN)
    position = prefix + tl.minimum(own, count - 1)
    rows, stop = (token + position - prefix) * HEADS + head, prefix + tl.minimum(first + OWN, count)
    query, gradient = _load(queries, rows, SIZE, WIDTH), _load(upstream, rows, SIZE, WIDTH)
    mean = tl.sum(_load(outputs, rows, SIZE, WIDTH).to(tl.float32) * gradient.to(tl.float32), 1)
    tl.store(means + rows, mean, own < count)
    total, to_query = tl.load(totals + rows), tl.zeros((OWN, WIDTH), tl.float32)
    for start in range(tl.maximum(prefix + first - window + 1, 0), stop, OTHERS):
        seen = start + tl.arange(0, OTHERS)
        at = tl.load(key_rows + tl.minimum(seen, stop - 1)) * (HEADS // GROUP) + head // GROUP
        key, value = _load(keys, at, SIZE, WIDTH), _load(values, at, SIZE, WIDTH)
        scores, slope = _scores(query, key, scale, softcap, CAPPED)
        back = position[:, None] - seen[None, :]
        weights = tl.exp(tl.where((back >= 0) & (back < window), scores - total[:, None], -1e30))
        to_weights = tl.dot(gradient, tl.trans(value), input_precision="ieee")
        to_products = weights * (to_weights - mean[:, None]) * slope
        to_query = tl.dot(to_products.to(key.dtype), key, to_query, input_precision="ieee")
    _store(to_queries, rows, own < count, to_query, SIZE)


@triton.jit(do_not_specialize=["window"])
def backward_by_key(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    upstream: tl.tensor,
    totals: tl.tensor,
    means: tl.tensor,
    to_keys: tl.tensor,
    to_values: tl.tensor,
    spans: tl.tensor,
    readers: tl.tensor,
    scale: float,
    softcap: float,
    window: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CAPPED: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """The grid is (tiles of a sequence's own keys, sequences, key-value heads)."""
    token, count, prefix = _span(spans)
    first, head = tl.program_id(0) * OWN, tl.program_id(2)
    if first >= count:
        return
    readers += tl.load(spans + tl.program_id(1) * 6 + 4) * 3
    all_readers = tl.load(spans + tl.program_id(1) * 6 + 5).to(tl.int32)
    own = first + tl.arange(0, OWN)
    position = prefix + tl.minimum(own, count - 1)
    at = (token + position - prefix) * (HEADS // GROUP) + head
    key, value = _load(keys, at, SIZE, WIDTH), _load(values, at, SIZE, WIDTH)
    to_key, to_value = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    # Of the sequence's own queries, only those within reach. Then all of the other sequences'.
    near = tl.minimum(count - first, OWN + window - 1)
    wanted = near + all_readers - count
    for step in range(tl.cdiv(wanted, OTHERS) * GROUP):
        nth = step // GROUP * OTHERS + tl.arange(0, OTHERS)
        index = tl.minimum(nth, wanted - 1)
        reader = readers + tl.where(index < near, first + index, count + index - near) * 3
        rows = tl.load(reader) * HEADS + head * GROUP + step % GROUP
        back = tl.load(reader + 1).to(tl.int32)[None, :] - position[:, None]
        reach = tl.where(nth < wanted, tl.load(reader + 2).to(tl.int32), 0)
        sees = (back >= 0) & (back < window) & (position[:, None] < reach[None, :])
        query, gradient = _load(queries, rows, SIZE, WIDTH), _load(upstream, rows, SIZE, WIDTH)
        scores, slope = _scores(key, query, scale, softcap, CAPPED)
        weights = tl.exp(tl.where(sees, scores - tl.load(totals + rows)[None, :], -1e30))
        to_value = tl.dot(weights.to(key.dtype), gradient, to_value, input_precision="ieee")
        to_weights = tl.dot(value, tl.trans(gradient), input_precision="ieee")
        to_products = weights * (to_weights - tl.load(means + rows)[None, :]) * slope
        to_key = tl.dot(to_products.to(key.dtype), query, to_key, input_precision="ieee")
    _store(to_keys, at, own < count, to_key, SIZE)
    _store(to_values, at, own < count, to_value, SIZE)
