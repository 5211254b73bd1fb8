"""The data that goes to a tracker, and the contract of a sink that takes it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class TrackedRun:
    """The description of a run that a sink needs to open it in its tracker."""

    tracker: str
    options: Mapping[str, Any]
    folder: str
    key: str
    """Finds the run in the tracker again."""
    name: str
    step: int
    """Where this attempt starts. What an earlier one logged after it will be run again."""
    settings: Mapping[str, Any]
    """The recipe, under dotted keys."""


@dataclass(frozen=True)
class MetricsRecord:
    """A line of metrics.jsonl."""

    step: int
    kind: str
    """Either "train" or "eval". A step has at most one record of each kind."""
    numbers: Mapping[str, float]
    """Under names that start with the kind, such as "eval/loss"."""
    samples: Sequence[Mapping[str, str]]


class Sink(Protocol):
    """A connection to one run in a tracker, built from a `TrackedRun` and again after a fault."""

    last_steps: dict[str, int]
    """By kind of record, the last step that the tracker had when it was opened."""

    def write(self, records: Sequence[MetricsRecord]) -> None:
        """Store the records in order."""

    def close(self, status: str) -> None:
        """End with a value of `api.RunView.status`."""


class MetricsReader:
    """Reads metrics.jsonl from its start, as it grows."""

    def __init__(self, folder: str) -> None:
        self._path, self._offset = Path(folder, "metrics.jsonl"), 0

    def __iter__(self) -> Iterator[MetricsRecord]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return  # it is being written
                self._offset += len(line)
                yield _record(json.loads(line))


def _record(line: dict[str, Any]) -> MetricsRecord:
    step, kind = line.pop("step"), "train" if "loss" in line else "eval"
    numbers = {
        f"{kind}/{key.removeprefix(f'{kind}_')}": float(value)
        for key, value in line.items()
        if isinstance(value, int | float)
    }
    return MetricsRecord(step, kind, numbers, line.get("samples", ()))
