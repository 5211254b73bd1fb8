"""Save checkpoints in the background, and remove old ones."""

import contextlib
import dataclasses
import datetime
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

from meshloom.core.api import RunError
from meshloom.core.checkpoint.reader import checkpoint_name, stored_steps
from meshloom.core.checkpoint.storage import Storage
from meshloom.core.checkpoint.writer import CheckpointContents, write_checkpoint
from meshloom.core.utils.console import log

# A rank that has written its part waits for the slowest one's upload.
_PATIENCE = datetime.timedelta(hours=12)


class Saver:
    """Writes checkpoints in a background thread, one at a time.

    Creating it and `save` are collective. Weights and optimizer state change only in the update, so
    they are copied to host memory while the next step computes. Training waits only if the update
    comes before the copy is done.
    """

    def __init__(
        self,
        storage: Storage,
        keep: int | None,
        rank: int,
        world_size: int,
        on_saved: Callable[[int], None] = lambda step: None,
    ) -> None:
        """On the main rank, `on_saved` is called with each step that has become durable."""
        self._storage, self._keep, self._is_main = storage, keep, rank == 0
        self._on_saved = on_saved
        # A group of its own: its collectives run beside those of training.
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE) if world_size > 1 else None
        self._thread = ThreadPoolExecutor(1, "meshloom-save")
        self._saving: Future[None] | None = None
        self._copied = threading.Event()
        self._copied.set()

    def save(self, contents: CheckpointContents) -> None:
        """Start saving views of live tensors. Call `before_update` before changing them."""
        self.wait()
        self._copied.clear()
        self._saving = self._thread.submit(self._save, contents)

    def before_update(self) -> None:
        """Wait until the save in progress has copied the live tensors."""
        self._copied.wait()
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Return when the last save is durable, or raise its error."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        """After a failure, finish the save that is under way, unless that needs other ranks."""
        self._thread.shutdown(wait=self._group is None)

    def _save(self, contents: CheckpointContents) -> None:
        try:
            pieces = [dataclasses.replace(p, values=_copy(p.values)) for p in contents.pieces]
        finally:
            self._copied.set()
        progress = contents.state.progress
        copied = dataclasses.replace(contents, pieces=pieces)
        try:
            write_checkpoint(self._storage, checkpoint_name(progress.step), copied, self._group)
        except RunError:
            with contextlib.suppress(OSError):
                self._storage.sweep()  # on a full disk, give the room back
            raise
        if self._is_main:
            self._on_saved(progress.step)
        if self._is_main and self._keep:
            self._prune(self._keep, progress.best_step)

    def _prune(self, keep: int, best: int | None) -> None:
        try:
            for step in stored_steps(self._storage)[keep:]:
                if step != best:
                    self._storage.remove(checkpoint_name(step))
        except (OSError, RunError) as error:
            log.warning("Could not remove an old checkpoint: %s", error)


def _copy(values: torch.Tensor) -> torch.Tensor:
    return torch.empty(values.shape, dtype=values.dtype).copy_(values)
