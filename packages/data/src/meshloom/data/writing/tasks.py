"""One worker's share of `optimize`: calling the user's function and building shards."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from multiprocessing import connection, parent_process
from pathlib import Path
from typing import Any, NamedTuple

from meshloom.data.errors import DataError, WriteError
from meshloom.data.format.manifest import ShardInfo, ShardManifest
from meshloom.data.format.schema import Field
from meshloom.data.writing.builder import ShardBuilder, ShardLimits

_REPORT_SECONDS = 0.1


class ShardProgress(NamedTuple):
    """A worker's report of finished shards. A restart goes on `skip` samples into input `index`."""

    task: int
    index: int  # type: ignore[assignment]
    skip: int
    added: ShardManifest
    label: str
    """Names the first sample of `added`."""


ProgressCallback = Callable[[ShardProgress | int], None]
"""Takes a `ShardProgress`, or a number of inputs that were consumed."""


@dataclass(frozen=True)
class Task:
    """Inputs `start` to `stop`, less the first `skip` samples of the first."""

    number: int
    fn: Callable[[Any], Any]
    inputs: Sequence[Any] | Iterable[Any]
    start: int
    stop: int
    folder: Path
    limits: ShardLimits
    schema: Field | None
    count_tokens: bool
    skip: int = 0

    def items(self) -> Iterator[tuple[int, Any]]:
        """Yield this task's inputs with their indices."""
        inputs: Any = self.inputs
        if hasattr(inputs, "__getitem__"):
            return ((index, inputs[index]) for index in range(self.start, self.stop))
        return islice(enumerate(inputs), self.start, None)


class TaskRunner:
    """Runs a task, and reports each shard with the point from which a restart would go on."""

    def __init__(self, task: Task, report: ProgressCallback) -> None:
        self._task, self._report = task, report
        self._builder = ShardBuilder(
            task.folder, task.limits, task.schema, self._finished, task.count_tokens
        )
        self._next, self._label = (task.start, task.skip), ""

    def run(self) -> None:
        """Process every input."""
        task, unreported, reported_at = self._task, 0, time.monotonic()
        for index, item in task.items():
            try:
                self._process(index, task.fn(item))
            except DataError:
                raise
            except Exception as error:
                raise WriteError(
                    f"Input {index} failed, and nothing was published:\n{traceback.format_exc()}"
                ) from error
            unreported += 1
            if time.monotonic() - reported_at > _REPORT_SECONDS:
                self._report(unreported)
                unreported, reported_at = 0, time.monotonic()
        self._builder.flush()
        self._report(unreported)

    def _process(self, index: int, result: Any) -> None:
        if not isinstance(result, Iterator):
            self._add(result, f"{index}", (index + 1, 0))
            return
        skip = self._task.skip if index == self._task.start else 0
        for number, sample in islice(enumerate(result), skip, None):
            self._add(sample, f"{number} of input {index}", (index, number + 1))
        self._next = index + 1, 0

    def _add(self, sample: Any, label: str, after: tuple[int, int]) -> None:
        # As in LitData, a function filters its inputs by returning None.
        if sample is not None:
            self._builder.add(sample, label)
            self._label = self._label or label
        self._next = after
        if self._builder.full:
            self._builder.flush()

    def _finished(self, shard: ShardInfo) -> None:
        added = replace(self._builder.manifest(), shards=[shard])
        self._report(ShardProgress(self._task.number, *self._next, added, self._label))
        self._label = ""


def run_in_worker(task: Task, pipe: connection.Connection) -> None:
    """The body of a worker process. Its last word is None, or the error."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if torch := sys.modules.get("torch"):
        # The cores are shared out by process, and OpenMP's threads hang after a fork.
        torch.set_num_threads(1)
    os.environ["DATA_OPTIMIZER_GLOBAL_RANK"] = str(task.number)
    try:
        TaskRunner(task, pipe.send).run()
    except DataError as error:
        pipe.send(error)
    except Exception:
        pipe.send(WriteError(f"A worker failed; nothing was published:\n{traceback.format_exc()}"))
    except KeyboardInterrupt:
        sys.exit(130)
    else:
        pipe.send(None)


def _exit_with_parent() -> None:
    if parent := parent_process():
        connection.wait([parent.sentinel])
        os._exit(1)
