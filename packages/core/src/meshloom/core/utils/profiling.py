"""`train.profile`: a trace of one step, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from meshloom.core.utils.console import log


@contextmanager
def traced(path: Path) -> Iterator[None]:
    """Record the block on the host and on whatever device the profiler knows."""
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        yield
    try:
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        log.warning("Could not write the trace %s: %s", path, error)
    else:
        log.info("Wrote the trace %s", path)
