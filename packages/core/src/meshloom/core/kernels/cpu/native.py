"""Calls `attention.c`. It takes and returns what `bands` does."""

import ctypes
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from meshloom.core.kernels.cpu import attention as bands
from meshloom.core.kernels.cpu import compiler
from meshloom.core.kernels.cpu.attention import Reach

_SIZE_MULTIPLE = 32
"""Two of the widest vectors."""
_TASKS_PER_THREAD = 4

_TENSORS = "query key value upstream output totals to_query to_key to_value scratch spans"
_COUNTS = "sequences heads kv_heads heads_per_task size window threads scratch_per_thread"


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _TENSORS.split()),
        *((name, ctypes.c_int64) for name in _COUNTS.split()),
        ("scale", ctypes.c_double),
    )


def takes(query: Tensor, key: Tensor, value: Tensor, reach: Reach) -> bool:
    """C checks nothing, so whatever does not fit exactly is left to torch."""
    (rows, heads, size), (keys, kv_heads, key_size) = query.shape, key.shape
    return (
        size % _SIZE_MULTIPLE == heads % kv_heads == 0
        and (size, key.shape) == (key_size, value.shape)
        and (rows, keys) == (sum(reach.queries), sum(reach.keys))
        and all(0 <= own <= every for own, every in zip(reach.queries, reach.keys, strict=True))
        and (reach.window or 0) >= 0
        and compiler.can_read(query, key, value)
        and compiler.load() is not None
        and _works()
    )


@functools.cache
def _works() -> bool:
    rows, reach = 50, Reach([43, 7], [43, 20], None, 30)
    queries, keys = compiler.probe_values(63, 6, _SIZE_MULTIPLE).split([4, 2], dim=1)
    (query, upstream), (key, value) = queries[:rows].chunk(2, dim=1), keys.chunk(2, dim=1)
    ours, theirs = forward(query, key, value, reach), bands.forward(query, key, value, reach)
    saved = query, key, value, *theirs
    found = *ours, *backward(upstream, saved, reach)
    return compiler.agrees("attention", found, (*theirs, *bands.backward(upstream, saved, reach)))


def forward(query: Tensor, key: Tensor, value: Tensor, reach: Reach) -> tuple[Tensor, Tensor]:
    output, totals = query.new_empty(query.shape), query.new_empty(*query.shape[:2], 1)
    _call(reach, 1, query=query, key=key, value=value, output=output, totals=totals)
    return output, totals


def backward(upstream: Tensor, saved: Sequence[Tensor], reach: Reach) -> tuple[Tensor, ...]:
    given = dict(zip(("query", "key", "value", "output", "totals"), saved, strict=True))
    (keys, kv_heads, size), heads = given["key"].shape, upstream.shape[1]
    # Heads that share keys are one task, and sum in place, unless threads would then be idle.
    is_busy = len(reach.keys) * kv_heads >= _TASKS_PER_THREAD * torch.get_num_threads()
    parts = kv_heads if is_busy else heads
    to_query = upstream.new_empty(upstream.shape)
    to_key, to_value = (upstream.new_empty(keys, parts, size) for _ in range(2))
    wanted = {"to_query": to_query, "to_key": to_key, "to_value": to_value}
    _call(reach, heads // parts, upstream=upstream, **given, **wanted)
    if parts > kv_heads:
        to_key, to_value = (x.unflatten(1, (kv_heads, -1)).sum(2) for x in (to_key, to_value))
    return to_query, to_key, to_value


def _call(reach: Reach, heads_per_task: int, **tensors: Tensor) -> None:
    kernels = compiler.load()
    assert kernels
    _, heads, size = tensors["query"].shape
    rows, keys = (itertools.accumulate(side, initial=0) for side in (reach.queries, reach.keys))
    spans = list(zip(rows, reach.queries, keys, reach.keys, strict=False))
    spans.sort(key=lambda span: span[1] * span[3], reverse=True)  # so that threads end together
    threads = torch.get_num_threads()
    each = kernels.scratch_floats(*map(ctypes.c_int64, (max(reach.keys, default=0), size)))
    held = {name: tensor.contiguous() for name, tensor in tensors.items()}
    held["scratch"] = held["query"].new_empty(threads, each)
    held["spans"] = held["query"].new_tensor(spans, dtype=torch.int64)
    call = _Job(
        **{name: tensor.data_ptr() for name, tensor in held.items()},
        sequences=len(spans),
        heads=heads,
        kv_heads=tensors["key"].shape[1],
        heads_per_task=heads_per_task,
        size=size,
        window=reach.window or 0,
        threads=threads,
        scratch_per_thread=each,
        scale=size**-0.5 if reach.scale is None else reach.scale,
    )
    kernels.attention(ctypes.byref(call))
