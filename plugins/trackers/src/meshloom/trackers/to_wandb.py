"""A run in Weights & Biases."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from meshloom.trackers.records import MetricsRecord, TrackedRun

_COLUMNS = ("row", "prompt", "expected", "reply")


class WandbSink:
    """The sink for Weights & Biases.

    Online, W&B says where the run left off. Offline it cannot, so the run is written anew.
    """

    def __init__(self, run: TrackedRun) -> None:
        options, folder = run.options, Path(run.folder)
        earlier = list(folder.glob(f"wandb/offline-run-*-{run.key}"))
        self._run = wandb.init(
            project=options["project"] or os.environ.get("WANDB_PROJECT", "meshloom"),
            entity=options["entity"],
            mode=options["mode"],
            dir=folder,
            id=run.key,
            name=run.name,
            config=dict(run.settings),
            allow_val_change=True,
            resume="allow",
            reinit="finish_previous",
            # The console and the code would be the relay's, and not the trainer's.
            settings=wandb.Settings(console="off", save_code=False),
        )
        for path in earlier if self._run.offline else ():
            if path != Path(self._run.dir).parent:
                shutil.rmtree(path)
        self.last_steps = dict.fromkeys(("train", "eval"), self._run.step - 1)
        self._step = 0
        self._row: dict[str, Any] = {}

    def write(self, records: Sequence[MetricsRecord]) -> None:
        for record in records:
            # W&B takes a step only once, and its evaluation may still come.
            if record.step != self._step:
                self._send()
            self._step = record.step
            self._row |= record.numbers
            if record.samples:
                rows = [[sample.get(key, "") for key in _COLUMNS] for sample in record.samples]
                self._row[f"{record.kind}/samples"] = wandb.Table(list(_COLUMNS), rows)

    def _send(self) -> None:
        if self._row:
            self._run.log(self._row, step=self._step, commit=True)
        self._row = {}

    def close(self, status: str) -> None:
        self._send()
        self._run.finish(exit_code=int(status == "failed"))
