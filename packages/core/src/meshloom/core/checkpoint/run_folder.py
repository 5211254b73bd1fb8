"""The run folder."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock
import yaml

from meshloom.core import api
from meshloom.core.checkpoint import manifest, own_files
from meshloom.core.checkpoint.storage import Storage, open_storage
from meshloom.core.recipe.schema import Recipe
from meshloom.core.utils.files import (
    read_lines,
    write_atomically,
    write_processor_files,
    writing,
)

FORMAT = "meshloom-run"
VERSION = 1

_KILLED_JOB_SECONDS = 2
"""The ranks of a job that was just killed take a moment to let go of its lock."""
_LOST_HOST_SECONDS = 180
"""A network file system keeps a lost host's lock until its lease ends: 90 s by default in NFS."""

_OUR_NAMES = (
    *("recipe.yaml", "metrics.jsonl", "spikes.jsonl", "rollouts.jsonl"),
    *("export", "tokenizer", "pinned", "classification.json"),
)


def parse_facts(content: bytes, where: Path | str) -> dict[str, Any]:
    try:
        facts = json.loads(content)
    except (ValueError, RecursionError):
        facts = None
    if not isinstance(facts, dict) or facts.get("format") != FORMAT:
        raise api.UserError(f"{where} is not the run.json of a meshloom run.")
    if facts.get("version") != VERSION:
        raise api.UserError(
            f"The run {str(where).removesuffix('/run.json')} has format version "
            f"{facts.get('version')!r}, and this release reads version {VERSION}. Upgrade meshloom."
        )
    return facts


@dataclass(frozen=True)
class RunFolder:
    """A run's `output`: its recipe, metrics, checkpoints, tokenizer, export and run.json."""

    path: Path

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def spikes(self) -> Path:
        return self.path / "spikes.jsonl"

    @property
    def rollouts(self) -> Path:
        return self.path / "rollouts.jsonl"

    @property
    def classification(self) -> Path:
        return self.path / "classification.json"

    def write_classification(self, details: Mapping[str, Any]) -> None:
        with writing(self.classification):
            write_atomically(self.classification, json.dumps(details, allow_nan=False) + "\n")

    @property
    def export(self) -> Path:
        return self.path / "export"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def references(self) -> Path:
        return self.path / "references.safetensors"

    def pinned(self, key: str) -> Path:
        """The run's own copy of the model that a recipe key names."""
        return self.path / "pinned" / key

    @property
    def _facts(self) -> Path:
        return self.path / "run.json"

    def exists(self) -> bool:
        return self._facts.is_file()

    @classmethod
    def around(cls, location: str | Path) -> Self | None:
        """The run at `location`, or the one that has a checkpoint or an export there."""
        path = Path(location).expanduser().absolute()
        places = [path]
        if path.parent.name == "checkpoints":
            places.append(path.parent.parent)
        elif path.name.startswith("export") or path.name == "tokenizer":
            places.append(path.parent)
        return next((folder for folder in map(cls, places) if folder.exists()), None)

    def checkpoints(self, url: str | None) -> Storage:
        return open_storage(url or str(self.path / "checkpoints"))

    def facts(self) -> dict[str, Any]:
        """The content of run.json; empty for a new run."""
        return parse_facts(self._facts.read_bytes(), self._facts) if self.exists() else {}

    def note(self, **facts: Any) -> None:
        content = {"format": FORMAT, "version": VERSION, **self.facts(), **facts}
        with writing(self._facts):
            write_atomically(self._facts, json.dumps(content, indent=2) + "\n")

    @contextmanager
    def claimed(self, *, is_elastic: bool = False) -> Iterator[None]:
        """Lock the folder against other jobs. The lock ends with the process, however that ends."""
        theirs = [name for name in _OUR_NAMES if (self.path / name).exists()]
        is_ours = self.facts() or any(self.path.glob(f"checkpoints/step-*/{manifest.NAME}"))
        if theirs and not is_ours:
            raise api.UserError(
                f"{self.path} is not a run folder, and a run would overwrite its "
                f"{api.listing(theirs)}. Choose another output."
            )
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOST_HOST_SECONDS if is_elastic else _KILLED_JOB_SECONDS)
        except filelock.Timeout:
            raise api.UserError(
                f"Another job is writing to {self.path}. Wait for it, or choose another output."
            ) from None
        except OSError as error:
            raise api.UserError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    def is_idle(self) -> bool:
        """Whether there is a run here, and no job is writing to it."""
        if not self.exists():
            return False
        try:
            with filelock.FileLock(self.path / ".lock", timeout=0):
                return True
        except OSError:  # as which filelock's Timeout counts
            return False

    def begin(
        self, recipe: Recipe, data: api.PreparedData, step: int, processor: Mapping[str, Any]
    ) -> None:
        """Record the run that is about to go on from `step`, and forget what came after it.

        `processor` has JSON files, by name, that go wherever the tokenizer goes.
        """
        facts = self.facts()
        self.note(chat=data.chat, data=data.report, checkpoints=recipe.checkpoint.url)
        self.note(saved_step=step, result_step=None, output=str(self.path))
        if (exported := facts.get("exported_step", 0)) > step:
            self.note(exported_step=0, lost_step=exported)
        written = facts.get("recipe")
        if written and self.recipe.is_file() and written != own_files.digest(self.recipe):
            own_files.keep_aside(self.recipe)  # the user has edited it
        write_atomically(self.recipe, yaml.safe_dump(recipe.as_stored(), sort_keys=False))
        self.note(recipe=own_files.digest(self.recipe))
        with own_files.replacing_own(self.tokenizer) as folder:
            data.tokenizer.save(folder)
            write_processor_files(folder, processor)
        for path in (self.metrics, *filter(Path.exists, [self.spikes, self.rollouts])):
            kept = [line for line in read_lines(path) if step and line["step"] <= step]
            write_atomically(path, "".join(json.dumps(line) + "\n" for line in kept))

    def keep_earlier_run(self) -> None:
        """Set aside the record of a run without a checkpoint, before another takes its place."""
        if any("loss" in line for line in self.read_metrics()):
            records = self.recipe, self.metrics, self.spikes, self.rollouts, self.classification
            for path in filter(Path.exists, records):
                own_files.keep_aside(path)

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.metrics)

    def forget_evaluation(self, step: int) -> None:
        kept = (line for line in self.read_metrics() if line["step"] != step or "loss" in line)
        with writing(self.metrics):
            write_atomically(self.metrics, "".join(json.dumps(line) + "\n" for line in kept))

    def sync_metrics(self) -> None:
        """Flush metrics.jsonl and rollouts.jsonl, so that no checkpoint is ahead of them."""
        for path in (self.metrics, *filter(Path.exists, [self.rollouts])):
            with writing(path), path.open("a") as file:
                os.fsync(file.fileno())
