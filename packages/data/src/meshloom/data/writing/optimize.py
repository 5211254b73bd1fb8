"""`optimize`: writing a data set from a function and its inputs, on several cores."""

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import numpy as np
import xxhash

from meshloom.data.errors import OptionError, WriteError
from meshloom.data.format.manifest import ShardManifest, as_json, digest
from meshloom.data.litdata_options import check_litdata_options, token_loader
from meshloom.data.progress import progress_bar
from meshloom.data.storage.store import Location, Options, is_url
from meshloom.data.writing.builder import ShardLimits
from meshloom.data.writing.destination import Destination, extend
from meshloom.data.writing.journal import Journal
from meshloom.data.writing.tasks import ShardProgress, Task, TaskRunner
from meshloom.data.writing.workers import run_tasks

_IGNORED = (
    *("compression_level", "compression_batch_size", "num_downloaders", "num_uploaders"),
    *("reorder_files", "keep_data_ordered", "optimize_dns", "broadcast_paths"),
)
_REFUSED = ("queue", "encryption", "num_nodes", "machine", "reader", "key_fn")


def optimize(
    fn: Callable[[Any], Any],
    inputs: Iterable[Any],
    output_dir: Location = "optimized_data",
    *,
    num_workers: int | None = None,
    chunk_size: int | None = None,
    chunk_bytes: int | str | None = None,
    compression: str | None = None,
    mode: str | None = None,
    align_chunking: bool = False,
    use_checkpoint: bool = False,
    item_loader: Any = None,
    weights: Sequence[float] | None = None,
    batch_size: int | None = None,
    fast_dev_run: bool | int = False,
    input_dir: Location | None = None,
    start_method: str | None = None,
    storage_options: Options = None,
    metadata: Mapping[str, Any] | None = None,
    verbose: bool = True,
    **litdata_options: Any,
) -> None:
    """Write a shard folder of what `fn` returns or yields for each input, in input order.

    Nothing is published unless all inputs succeed. The arguments for shards are those of
    `ShardWriter`.

    Args:
        fn: Returns or yields the samples of one input. None is left out.
        num_workers: The number of processes. With 0, this process does the work.
        align_chunking: Put `chunk_size` consecutive inputs in each shard, whatever the workers, and
            make shuffling keep each shard together.
        use_checkpoint: Let the same call, after a failure or a kill, keep the finished shards.
        weights: Each input's cost. Each worker takes a run of inputs of equal total weight.
    """
    check_litdata_options(litdata_options, _IGNORED, _REFUSED)
    limits = ShardLimits.parse(chunk_size, chunk_bytes, compression)
    _check_arguments(fn, limits, align_chunking, num_workers, input_dir)
    added_metadata, tokens = as_json(dict(metadata or {})), token_loader(item_loader) is not None
    items = _prepare_inputs(inputs, batch_size, fast_dev_run)
    workers = _core_count() if num_workers is None else num_workers
    if not hasattr(items, "__getitem__"):
        workers = 0
    weights = None if batch_size or fast_dev_run else weights
    cuts = _cut(len(items), max(workers, 1), weights, limits.rows if align_chunking else None)
    job = digest([_inputs_digest(items), cuts, vars(limits), tokens]) if use_checkpoint else ""
    target = Destination(output_dir, mode, storage_options, job)
    try:
        tasks = [
            Task(number, fn, items, start, stop, target.staging, limits, target.base.schema, tokens)
            for number, (start, stop) in enumerate(pairwise(cuts))
        ]
        manifest = _run(tasks, target, workers > 0, start_method, verbose)
        manifest.aligned = align_chunking and (target.base.aligned or not target.base.shards)
        manifest.metadata = {**manifest.metadata, **added_metadata}
        target.publish(manifest)
    except BaseException:
        target.close(keep=use_checkpoint)
        raise


def _run(
    tasks: list[Task], target: Destination, parallel: bool, start_method: str | None, verbose: bool
) -> ShardManifest:
    journal, total = Journal(target), tasks[-1].stop
    for entry in journal.entries:
        resumed = {"start": entry.index, "skip": entry.skip, "schema": entry.added.schema}
        tasks[entry.task] = replace(tasks[entry.task], **resumed)  # type: ignore[arg-type]
    with progress_bar("Writing", total, verbose) as advance:
        advance(total - sum(task.stop - task.start for task in tasks))

        def report(message: ShardProgress | int) -> None:
            if isinstance(message, ShardProgress):
                journal.add(message)
            else:
                advance(message)

        if parallel:
            run_tasks(tasks, report, start_method)
        else:
            TaskRunner(tasks[0], report).run()
    if not journal.entries:
        raise WriteError("fn gave no samples, so nothing was published. Return or yield them.")
    manifest = replace(target.base, shards=list(target.base.shards))
    for entry in sorted(journal.entries, key=lambda entry: entry.task):
        extend(manifest, entry.added, entry.label)
    return manifest


def _prepare_inputs(inputs: Iterable[Any], batch_size: int | None, fast_dev_run: int) -> Any:
    listable = isinstance(inputs, Iterable) or _indexable(inputs)
    if not listable or isinstance(inputs, str | bytes | Mapping):
        raise OptionError(f"inputs must be a sequence. Found {type(inputs).__name__}.")
    if hasattr(inputs, "iloc") and hasattr(inputs, "columns"):  # It iterates over their names.
        raise OptionError('inputs is a DataFrame. For its rows, pass inputs.to_dict("records").')
    items: Any = inputs
    torch_data = sys.modules.get("torch.utils.data")
    if fast_dev_run:
        items = list(islice(items, 10 if fast_dev_run is True else fast_dev_run))
    elif not _indexable(items) and not (torch_data and isinstance(items, torch_data.DataLoader)):
        items = list(items)
    if batch_size:
        flat = iter(items)
        items = list(iter(lambda: list(islice(flat, batch_size)), []))
    if not len(items):
        raise OptionError("inputs is empty, so there is nothing to write.")
    return items


def _indexable(inputs: Any) -> bool:
    # pandas indexes by label, not by position.
    by_position = hasattr(inputs, "__getitem__") and not hasattr(inputs, "iloc")
    return by_position and hasattr(inputs, "__len__")


def _cut(count: int, workers: int, weights: Sequence[float] | None, unit: int | None) -> list[int]:
    """Return the bounds of each worker's run of inputs."""
    inner = [count * worker // workers for worker in range(1, workers)]
    if weights is not None:
        if len(weights) != count:
            raise OptionError(f"Found {len(weights)} weights for {count} inputs.")
        totals = np.cumsum(weights)
        inner = np.searchsorted(
            totals, totals[-1] * np.arange(1, workers) / workers, "right"
        ).tolist()
    return sorted({0, count, *(cut - cut % (unit or 1) for cut in inner)})


def _inputs_digest(items: Any) -> str:
    if isinstance(items, list | tuple | range | np.ndarray):
        try:
            return xxhash.xxh3_128_hexdigest(pickle.dumps(items, protocol=5))
        except (pickle.PicklingError, TypeError, AttributeError):
            pass
    dataset = getattr(items, "dataset", items)
    if hasattr(dataset, "state_dict") and "fingerprint" in (state := dataset.state_dict()):
        return str(state["fingerprint"])
    raise OptionError("use_checkpoint must recognise the inputs: give a list that can be pickled.")


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _check_arguments(
    fn: Any, limits: ShardLimits, align: bool, workers: int | None, input_dir: Location | None
) -> None:
    if not callable(fn):
        raise OptionError(f"fn must be callable. Found {type(fn).__name__}.")
    if align and not limits.rows:
        raise OptionError("align_chunking needs chunk_size, not chunk_bytes.")
    if workers is not None and workers < 0:
        raise OptionError(f"num_workers={workers} must be 0 or more.")
    if input_dir is not None and is_url(input_dir):
        raise OptionError("A remote input_dir is not downloaded. Call fetch_file(url) inside fn.")
