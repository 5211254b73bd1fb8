"""The relay: a process that copies a run's metrics.jsonl to one tracker.

The file is the only queue. A sink says which steps its tracker has and is sent the rest, so a
resume, a kill and an outage are all one case.

Standard input brings the `TrackedRun` and, at the end, the run's status. Standard output takes
reports for the `RelaySupervisor`. Each is a line of JSON.
"""

import itertools
import json
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from meshloom.trackers.records import MetricsReader, Sink, TrackedRun

_POLL_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0
_RECORDS_AT_ONCE = 500

Report = Callable[[dict[str, Any]], None]


def relay(run: TrackedRun, status: Future[str], report: Report) -> None:
    """Copy the run's metrics, retrying after faults, and a last time once the run has ended.

    Args:
        run: What to copy, and where to.
        status: Resolves to the run's final status when the trainer ends.
        report: Takes each message for the trainer: progress, an error or completion.
    """
    pause = _POLL_SECONDS
    while True:
        is_last = status.done()
        try:
            _copy(run, status, report)
        except Exception as error:
            traceback.print_exc()
            report({"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]})
            if is_last:
                return
            wait([status], pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
        else:
            report({"complete": True})
            return


def _copy(run: TrackedRun, status: Future[str], report: Report) -> None:
    name, reader = run.tracker, MetricsReader(run.folder)
    sink: Sink = pkgutil.resolve_name(f"meshloom.trackers.to_{name}:{name.title()}Sink")(run)
    while True:
        has_ended = status.done()  # before reading, or the last lines could be missed
        new = (record for record in reader if record.step > sink.last_steps.get(record.kind, -1))
        while records := list(itertools.islice(new, _RECORDS_AT_ONCE)):
            sink.write(records)
            report({"sent": True})
        if has_ended:
            sink.close(status.result())
            return
        report({})
        wait([status], _POLL_SECONDS)


def _await_end(status: Future[str]) -> None:
    """Read the final status. Exit when the trainer is gone, before a new attempt can start."""
    for line in sys.stdin:
        status.set_result(json.loads(line))
    os._exit(1)


def _main() -> None:
    # A scheduler signals every process of a job. The trainer then saves, and ends this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the libraries print goes to the log
    run, status = TrackedRun(**json.loads(sys.stdin.readline())), Future[str]()
    threading.Thread(target=_await_end, args=(status,), daemon=True).start()
    relay(run, status, lambda message: print(json.dumps(message), file=reports))
    sys.stdout.flush()
    os._exit(0)  # without waiting for a library's threads


if __name__ == "__main__":
    _main()
