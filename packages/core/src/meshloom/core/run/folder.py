"""The run folder."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import yaml

from meshloom.core import api
from meshloom.core.recipe.schema import Recipe
from meshloom.core.resume import manifest
from meshloom.core.resume.storage import Storage, open_storage

FORMAT = "meshloom-run"
VERSION = 1

_OUR_NAMES = ("recipe.yaml", "metrics.jsonl", "spikes.jsonl", "export", "tokenizer")


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` if the block succeeds."""
    partial, old = (folder.with_name(f".{folder.name}.{end}") for end in ("partial", "old"))
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        shutil.rmtree(old, ignore_errors=True)
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise api.RunError(f"Could not write {folder}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@dataclass(frozen=True)
class RunFolder:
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
    def export(self) -> Path:
        return self.path / "export"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def _facts(self) -> Path:
        return self.path / "run.json"

    def exists(self) -> bool:
        return self._facts.is_file()

    def checkpoints(self, url: str | None) -> Storage:
        return open_storage(url or str(self.path / "checkpoints"))

    def facts(self) -> dict[str, Any]:
        """The content of run.json; empty for a new run."""
        if not self.exists():
            return {}
        try:
            facts = json.loads(self._facts.read_bytes())
        except (ValueError, RecursionError):
            facts = None
        if not isinstance(facts, dict) or facts.get("format") != FORMAT:
            raise api.UserError(f"{self._facts} is not the run.json of a meshloom run.")
        if facts.get("version") != VERSION:
            raise api.UserError(
                f"The run {self.path} has format version {facts.get('version')!r}, and this "
                f"release reads version {VERSION}. Upgrade meshloom."
            )
        return facts

    def note(self, **facts: Any) -> None:
        content = {"format": FORMAT, "version": VERSION, **self.facts(), **facts}
        write_atomically(self._facts, json.dumps(content, indent=2) + "\n")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only job that writes here. The lock goes with the process, however it ends."""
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
            lock.acquire(timeout=2)  # the ranks of a job that was just killed take a moment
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

    @property
    def references(self) -> Path:
        return self.path / "references.safetensors"

    def begin(
        self, recipe: Recipe, data: api.PreparedData, step: int, processor: Mapping[str, Any]
    ) -> None:
        """Record the run that is about to go on from `step`, and forget what came after it.

        `processor` has JSON files, by name, that go wherever the tokenizer goes.
        """
        self.note(chat=data.chat, data=data.report, checkpoints=recipe.checkpoint.url)
        if self.facts().get("exported_step", 0) > step:
            self.note(exported_step=0)
        write_atomically(self.recipe, yaml.safe_dump(recipe.as_dict(), sort_keys=False))
        with replacing(self.tokenizer) as folder:
            data.tokenizer.save(folder)
            for name, content in processor.items():
                (folder / name).write_text(json.dumps(content, indent=2), "utf-8")
        for path in (self.metrics, *filter(Path.exists, [self.spikes])):
            kept = [line for line in read_lines(path) if step and line["step"] <= step]
            write_atomically(path, "".join(json.dumps(line) + "\n" for line in kept))

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.metrics)

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        append_line(self.metrics, line)

    def sync_metrics(self) -> None:
        """Make the lines durable, so that no checkpoint is ahead of them."""
        with self.metrics.open("a") as file:
            os.fsync(file.fileno())


def append_line(path: Path, line: Mapping[str, Any]) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
    except OSError as error:
        raise api.RunError(f"Could not write {path}: {error.strerror}.") from error


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The lines of a file such as metrics.jsonl, without one that a kill cut short."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [entry for entry in map(parse_line, lines) if entry]


def parse_line(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("step"), int) else None
