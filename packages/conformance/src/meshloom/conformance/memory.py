"""Measure memory with torch's profiler, which shares no code with any prediction."""

import gc
import itertools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


def allocator_peak(work: Callable[[], object]) -> int:
    """The most bytes that torch's CPU allocator has handed out to `work` at one time."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces its start and its end
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # kernels take a buffer for each, and the profiler watches one
    gc.collect()
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            work()
            gc.collect()
    finally:
        torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory(prefix="meshloom-") as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    return _peak([event for event in events if event["name"] == "[memory]"])


def _peak(events: list[dict[str, Any]]) -> int:
    """Pair allocations with frees. The profiler sees no free of gloo's own short-lived copies."""
    live: dict[int, float] = {}
    changes: list[tuple[float, int]] = []
    for event in sorted(events, key=lambda event: event["ts"]):
        address, size = event["args"]["Addr"], event["args"]["Bytes"]
        if size > 0:
            live[address] = event["ts"]
        elif address in live:
            changes += [(live.pop(address), -size), (event["ts"], size)]
    return max(itertools.accumulate(size for _, size in sorted(changes)))
