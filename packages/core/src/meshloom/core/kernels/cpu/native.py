"""The bindings to the C files in this folder."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshloom.core.kernels.cpu import compiler

_WIDEST_VECTOR = 16
HEAD_SIZE_MULTIPLE = 2 * _WIDEST_VECTOR
_LEAST_WIDTH = 128
"""A narrower model has nothing to gain, and need not wait for the compiler."""
_LEAST_PRODUCT_SIDE = {torch.float32: 384, torch.bfloat16: _LEAST_WIDTH}
_MOST_THIN_ROWS = 96
_PLAIN = Tensor, torch.nn.Parameter
_DTYPES = torch.float32, torch.bfloat16
_TASKS_PER_THREAD = 4

_TENSORS = "query key value upstream output totals to_query to_key to_value scratch spans"
_COUNTS = "sequences heads kv_heads heads_per_task size window threads scratch_per_thread"


class VarlenArgs(NamedTuple):
    """How many queries and keys each sequence has. Its last query is at its last key."""

    queries: Sequence[int]
    keys: Sequence[int]
    scale: float | None
    window: int | None


class _AttentionCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _TENSORS.split()),
        *((name, ctypes.c_int64) for name in _COUNTS.split()),
        ("scale", ctypes.c_double),
    )


class _Array(ctypes.Structure):
    _fields_ = ("values", ctypes.c_void_p), ("is_bf16", ctypes.c_int64)


def _array(tensor: Tensor) -> _Array:
    return _Array(tensor.data_ptr(), tensor.dtype == torch.bfloat16)


def can_read(*tensors: Tensor, dtypes: Sequence[torch.dtype] = _DTYPES) -> bool:
    """Whether these are plain floats in the host's memory."""
    return all(type(x) in _PLAIN and x.is_cpu and x.dtype in dtypes for x in tensors)


def takes_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    (_, heads, size), (_, kv_heads, key_size) = query.shape, key.shape
    return (
        size % HEAD_SIZE_MULTIPLE == heads % kv_heads == 0
        and (size, key.shape) == (key_size, value.shape)
        and can_read(query, key, value)
        and compiler.load() is not None
    )


def fits_attention(query: Tensor, key: Tensor, value: Tensor, args: VarlenArgs) -> bool:
    """C checks nothing, so whatever does not fit exactly is left to torch."""
    return (
        takes_attention(query, key, value)
        and (len(query), len(key)) == (sum(args.queries), sum(args.keys))
        and all(0 <= own <= every for own, every in zip(args.queries, args.keys, strict=True))
        and (args.window or 0) >= 0
    )


def attention_forward(
    query: Tensor, key: Tensor, value: Tensor, args: VarlenArgs
) -> tuple[Tensor, Tensor]:
    """The output has the query's dtype. The log-sum-exp, like all that C works on, is fp32."""
    output, totals = _floats(*query.shape), _floats(*query.shape[:2], 1)
    _call_attention(args, 1, query=query, key=key, value=value, output=output, totals=totals)
    return output.to(query.dtype), totals


def attention_backward(
    upstream: Tensor, saved: Sequence[Tensor], args: VarlenArgs
) -> tuple[Tensor, ...]:
    given = dict(zip(("query", "key", "value", "output", "totals"), saved, strict=True))
    (keys, kv_heads, size), heads = given["key"].shape, upstream.shape[1]
    # Heads that share keys are one task, and sum in place, unless threads would then be idle.
    is_busy = len(args.keys) * kv_heads >= _TASKS_PER_THREAD * torch.get_num_threads()
    parts = kv_heads if is_busy else heads
    to_query = _floats(*upstream.shape)
    to_key, to_value = (_floats(keys, parts, size) for _ in range(2))
    wanted = {"to_query": to_query, "to_key": to_key, "to_value": to_value}
    _call_attention(args, heads // parts, upstream=upstream, **given, **wanted)
    if parts > kv_heads:
        to_key, to_value = (x.unflatten(1, (kv_heads, -1)).sum(2) for x in (to_key, to_value))
    return tuple(x.to(upstream.dtype) for x in (to_query, to_key, to_value))


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _call_attention(args: VarlenArgs, heads_per_task: int, **tensors: Tensor) -> None:
    kernels = compiler.load()
    assert kernels
    _, heads, size = tensors["query"].shape
    rows, keys = (itertools.accumulate(side, initial=0) for side in (args.queries, args.keys))
    spans = list(zip(rows, args.queries, keys, args.keys, strict=False))
    spans.sort(key=lambda span: span[1] * span[3], reverse=True)  # so that threads end together
    threads = torch.get_num_threads()
    each = kernels.scratch_floats(*map(ctypes.c_int64, (max(args.keys, default=0), size)))
    held = {name: tensor.float().contiguous() for name, tensor in tensors.items()}
    held["scratch"] = held["query"].new_empty(threads, each)
    held["spans"] = held["query"].new_tensor(spans, dtype=torch.int64)
    call = _AttentionCall(
        **{name: tensor.data_ptr() for name, tensor in held.items()},
        sequences=len(spans),
        heads=heads,
        kv_heads=tensors["key"].shape[1],
        heads_per_task=heads_per_task,
        size=size,
        window=args.window or 0,
        threads=threads,
        scratch_per_thread=each,
        scale=size**-0.5 if args.scale is None else args.scale,
    )
    kernels.attention(ctypes.byref(call))


def cached_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor | None:
    if softcap or sinks is not None or not takes_attention(query, keys, values):
        return None
    (count, heads, size), longest = query.shape, table.shape[1]
    output, scratch = query.new_empty(query.shape), _floats(count, heads, longest + _WIDEST_VECTOR)
    held = [one.contiguous() for one in (query, keys, values, output, table, lengths, scratch)]
    sizes = count, heads, keys.shape[1], size, longest, window or 0, torch.get_num_threads()
    kernels: Any = compiler.load()
    kernels.cached_attention(
        *map(ctypes.c_int64, sizes),
        *map(_array, held[:4]),
        *(ctypes.c_void_p(one.data_ptr()) for one in held[4:]),
        ctypes.c_double(size**-0.5 if scale is None else scale),
    )
    return output


def _takes(rows: Tensor, *others: Tensor) -> bool:
    """Whether the pointwise kernels can read these, of which the first has a row for each token."""
    is_wide = math.prod(rows.shape[1:]) >= _LEAST_WIDTH and rows.shape[-1] % _WIDEST_VECTOR == 0
    return is_wide and can_read(rows, *others) and compiler.load() is not None


def _call(name: str, tensors: Sequence[Tensor], *settings: object) -> None:
    held, width = [tensor.contiguous() for tensor in tensors], tensors[0].shape[-1]
    sizes = map(ctypes.c_int64, (tensors[0].numel() // width, width, torch.get_num_threads()))
    getattr(compiler.load(), name)(*sizes, *map(_array, held), *settings)


def gate(gate: Tensor, up: Tensor) -> Tensor | None:
    if gate.shape != up.shape or not _takes(gate, up):
        return None
    _call("gate", (gate, up, result := gate.new_empty(gate.shape)))
    return result


def gate_backward(upstream: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor] | None:
    if not (upstream.shape == gate.shape == up.shape and _takes(upstream, gate, up)):
        return None
    gradients = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    _call("gate_backward", (upstream, gate, up, *gradients))
    return gradients


def norm(rows: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor] | None:
    if weight.shape != rows.shape[1:] or not _takes(rows, weight):
        return None
    dtype = torch.promote_types(rows.dtype, weight.dtype)
    results = rows.new_empty(rows.shape, dtype=dtype), _floats(len(rows), 1)
    _call("norm", (rows, weight, *results), ctypes.c_double(eps))
    return results


def norm_backward(
    upstream: Tensor, rows: Tensor, inverse: Tensor, weight: Tensor, is_trained: bool
) -> tuple[Tensor, Tensor | None] | None:
    if weight.shape != rows.shape[1:] or not _takes(upstream, rows, inverse, weight):
        return None
    inverse = inverse.float()
    to_weight = (inverse.T @ (upstream.float() * rows))[0] if is_trained else None
    _call("norm_backward", (upstream, rows, inverse, weight, to_rows := rows.new_empty(rows.shape)))
    return to_rows, to_weight


def rotary(states: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor | None:
    if states.shape[-1] % HEAD_SIZE_MULTIPLE or not _takes(states, cos, sin):
        return None
    settings = map(ctypes.c_int64, (states.shape[1], transposed))
    _call("rotary", (states, cos, sin, result := states.new_empty(states.shape)), *settings)
    return result


def product(total: Tensor | None, rows: Tensor, matrix: Tensor, scale: float) -> Tensor | None:
    (count, depth), columns, dtype = rows.shape, matrix.shape[1], rows.dtype
    if (
        dtype not in _DTYPES
        or not can_read(rows, matrix, dtypes=[dtype])
        or max(depth, columns) < _LEAST_PRODUCT_SIDE[dtype]
        or compiler.load() is None
    ):
        return None
    kernels: Any = compiler.load()
    if dtype == torch.bfloat16:
        if depth > kernels.most_bf16_depth() or columns % _WIDEST_VECTOR:
            return None
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
    elif rows.stride(1) != 1 or columns % kernels.panel():
        return None
    if not depth or depth != matrix.shape[0]:
        return None
    result = rows.new_empty(count, columns) if total is None else total
    is_plain = can_read(result, dtypes=[dtype]) and result.is_contiguous()
    if result.shape != (count, columns) or not is_plain:
        return None
    kernel, tensors, strides = kernels.product, [rows, matrix, result], matrix.stride()
    if dtype == torch.bfloat16:
        kernel = kernels.bf16_product
    elif count <= _MOST_THIN_ROWS and strides[0] == 1:
        kernel, strides = kernels.thin_product, strides[1:]
        tensors.append(rows.new_empty(count + _WIDEST_VECTOR, depth))
    sizes = count, depth, columns, torch.get_num_threads(), rows.stride(0), *strides
    addresses = (ctypes.c_void_p(x.data_ptr()) for x in tensors)
    kernel(*map(ctypes.c_int64, (*sizes, total is not None)), *addresses, ctypes.c_double(scale))
    return result
