"""The process that copies metrics.jsonl to one tracker.

The file is the only queue. Whenever a tracker is opened it says what it has and gets the rest, so
a resume, a kill and an outage are all one case.

Standard input brings the order and, at the end, the run's status. Standard output takes news.
Each is a line of JSON.
"""

import importlib
import itertools
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from meshloom.trackers.records import Order, Sink, Tail

_POLL_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0
_RECORDS_AT_ONCE = 500

Tell = Callable[[dict[str, Any]], None]


def relay(order: Order, status: Future[str], tell: Tell) -> None:
    """Try until all is sent, and a last time once the run has ended."""
    pause = _POLL_SECONDS
    while True:
        is_last = status.done()
        try:
            _copy(order, status, tell)
        except Exception as error:
            traceback.print_exc()
            tell({"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]})
            if is_last:
                return
            wait([status], pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
        else:
            tell({"complete": True})
            return


def _copy(order: Order, status: Future[str], tell: Tell) -> None:
    sink: Sink = importlib.import_module(f"meshloom.trackers.to_{order.tracker}").Sink(order)
    tail = Tail(order.folder)
    while True:
        has_ended = status.done()  # before reading, or the last lines could be missed
        new = (record for record in tail if record.step > sink.held.get(record.kind, -1))
        while records := list(itertools.islice(new, _RECORDS_AT_ONCE)):
            sink.write(records)
            tell({"sent": True})
        if has_ended:
            sink.close(status.result())
            return
        tell({})
        wait([status], _POLL_SECONDS)


def _await_end(status: Future[str]) -> None:
    """When the trainer is killed this process goes too, before a new attempt can meet it."""
    for line in sys.stdin:
        status.set_result(json.loads(line))
    os._exit(1)


def _main() -> None:
    # A scheduler signals every process of a job. The trainer then saves, and ends this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    news = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the libraries print goes to the log
    order, status = Order(**json.loads(sys.stdin.readline())), Future[str]()
    threading.Thread(target=_await_end, args=(status,), daemon=True).start()
    relay(order, status, lambda message: print(json.dumps(message), file=news))
    sys.stdout.flush()
    os._exit(0)  # without waiting for a library's threads


if __name__ == "__main__":
    _main()
