"""TensorBoard's event files."""

import os
import struct
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from meshloom.trackers.records import MetricsRecord, TrackedRun

_HEADER = struct.Struct("<QI")
"""A TFRecord's length and that number's checksum. The data and its own checksum follow."""
_CHECKSUM_BYTES = 4


class TensorboardSink:
    """The sink for TensorBoard.

    Each attempt writes an event file, and cuts the steps that it repeats from the earlier files.
    """

    def __init__(self, run: TrackedRun) -> None:
        folder = Path(run.folder, "tensorboard")
        if shared := run.options["dir"]:
            folder = Path(shared).expanduser() / f"{run.name}-{run.key[:8]}"
        folder.mkdir(parents=True, exist_ok=True)
        self.last_steps: dict[str, int] = {}
        first = run.step + 1 if run.step else 0
        for path in sorted(folder.glob("events.out.tfevents.*.meshloom")):
            self._cut(path, first)
        seconds, fraction = divmod(time.time_ns(), 10**9)
        path = folder / f"events.out.tfevents.{seconds}.{fraction:09}.meshloom"
        # Not the library's EventFileWriter, whose thread would hide a full disk.
        self._writer = RecordWriter(path.open("wb"))
        self._add(0, file_version="brain.Event:2")
        # A TensorBoard that is running has read the repeated steps. This makes it forget them.
        self._add(first, session_log=SessionLog(status=SessionLog.START))
        self._add(run.step, summary=text_pb("recipe", _verbatim(run.settings)))
        self._writer.flush()

    def _cut(self, path: Path, first: int) -> None:
        kept = 0
        for event, end in _events(path):
            if event.summary.value and event.step >= first:
                break
            for value in event.summary.value[:1]:
                self.last_steps[value.tag.partition("/")[0]] = event.step
            kept = end
        os.truncate(path, kept)

    def write(self, records: Sequence[MetricsRecord]) -> None:
        for record in records:
            values = [Summary.Value(tag=tag, simple_value=n) for tag, n in record.numbers.items()]
            for index, sample in enumerate(record.samples, 1):
                values += text_pb(f"{record.kind}/sample_{index}", _verbatim(sample)).value
            self._add(record.step, summary=Summary(value=values))
        self._writer.flush()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def close(self, status: str) -> None:
        self._writer.close()


def _events(path: Path) -> Iterator[tuple[Any, int]]:
    """Each whole event, and where it ends. The library's readers do not tell that."""
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length = _HEADER.unpack(header)[0]
            if len(data := file.read(length + _CHECKSUM_BYTES)) < length + _CHECKSUM_BYTES:
                return
            yield Event.FromString(data[:length]), file.tell()


def _verbatim(fields: Mapping[str, Any]) -> str:
    """TensorBoard reads text as Markdown, except in an indented block."""
    text = "\n".join(f"{key}: {value}" for key, value in fields.items())
    return textwrap.indent(text, "    ")
