"""What a report needs of a run folder. The run may be training, or have been killed."""

import collections
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.recipe.parsing import read_file
from meshloom.core.utils.console import log
from meshloom.core.utils.files import parse_line, read_lines

Series = dict[int, float]
"""Values by step."""


@dataclass
class Run:
    """The recipe, the metrics and the facts of one run folder."""

    name: str
    path: Path
    facts: Mapping[str, Any]
    recipe: Mapping[str, Any] = field(default_factory=dict)
    step: int = 0
    train: dict[str, Series] = field(default_factory=lambda: collections.defaultdict(dict))
    eval: dict[str, Series] = field(default_factory=lambda: collections.defaultdict(dict))
    samples: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    spikes: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    """Steps without an update."""
    faults: list[str] = field(default_factory=list)
    """What could not be read."""


def number(value: object) -> float | None:
    """None for anything else, such as null and NaN, and for sizes that arithmetic overflows."""
    if (type(value) is float or type(value) is int) and -1e100 < value < 1e100:
        return value
    return None


def section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return found if isinstance(found := values.get(key), dict) else {}


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each is named by its path below the folder that they have in common."""
    if not paths:
        raise api.UserError("A report needs at least one run folder.")
    whole = list(dict.fromkeys(path.resolve() for path in paths))
    common = os.path.commonpath([path.parent for path in whole])
    return [_read(path, str(path.relative_to(common))) for path in whole]


def _read(path: Path, name: str) -> Run:
    folder = RunFolder(path)
    try:
        if not folder.exists():
            raise api.UserError(
                f"{path} is not a run folder: it has no run.json. Name the folder that "
                "`meshloom train` printed."
            )
        run = Run(name, path, folder.facts(), spikes=read_lines(folder.spikes))
        if folder.metrics.exists():
            _read_metrics(run, folder.metrics)
    except OSError as error:
        raise api.UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    try:
        run.recipe = recipe if isinstance(recipe := read_file(folder.recipe), dict) else {}
    except api.UserError as error:
        run.faults.append(str(error))
    for fault in run.faults:
        log.warning("%s: %s", name, fault)
    return run


def _read_metrics(run: Run, path: Path) -> None:
    unread = []
    with path.open("rb") as file:
        for place, text in enumerate(file, 1):
            if (line := parse_line(text)) and number(line["step"]) is not None:
                _take(run, line)
            # A last line without its end is being written, or a kill cut it short.
            elif text.strip() and (text.endswith(b"\n") or place == 1):
                unread.append(str(place))
    if unread:
        run.faults.append(
            f"Lines of metrics.jsonl that are not JSON with a step were left out: "
            f"{api.listing(unread)}."
        )


def _take(run: Run, line: dict[str, Any]) -> None:
    step = line.pop("step")
    run.step = max(run.step, step)
    columns = run.train if "loss" in line else run.eval
    for key, value in line.items():
        if number(value) is not None:
            columns[key][step] = value
    if line.get("skipped"):
        run.skipped.append(step)
    if isinstance(samples := line.get("samples"), list):
        run.samples[step] = [sample for sample in samples if isinstance(sample, dict)]
