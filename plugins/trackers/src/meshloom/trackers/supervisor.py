"""The trainer's side of a tracker: it starts the relay's process, and reports what goes wrong."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from meshloom.core import api
from meshloom.trackers.records import TrackedRun

log = logging.getLogger("meshloom")

_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S*=\S*")


class RelaySupervisor(api.Listener):
    """The listener that starts a tracker's relay process and warns of its faults.

    No step waits for the tracker, and nothing that its library does can reach the trainer.

    Args:
        tracker: "mlflow", "tensorboard" or "wandb".
        name: The run's name in the tracker; by default, its folder's.
        timeout: Seconds of silence before a warning, and the longest wait at the end.
        options: The callback's other recipe keys, for the sink.
    """

    def __init__(
        self, tracker: str, name: str | None, timeout: float, options: Mapping[str, Any]
    ) -> None:
        self._tracker, self._name, self._timeout, self._options = tracker, name, timeout, options
        self._run_id, self._log = "", Path()
        self._relay: subprocess.Popen[bytes] | None = None
        self._reader = threading.Thread(target=self._listen, name=tracker, daemon=True)
        self._heard, self._fault, self._is_complete = 0.0, "", False

    def on_start(self, run: api.RunView) -> None:
        self._run_id = self._run_id or run.run_id
        if run.recipe["train"].get("fast_dev_run"):
            return  # it stores nothing
        self._log, self._heard = run.folder / f"{self._tracker}.log", time.monotonic()
        try:
            self._relay = self._start()
        except OSError as error:
            self._warn(f"could not be started ({error})")
            return
        self._reader.start()
        self._send(dataclasses.asdict(self._describe(run)))

    def _start(self) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as output:
            return subprocess.Popen(
                # -P: a folder such as ./wandb must not be taken for the library.
                [sys.executable, "-P", "-m", "meshloom.trackers.relay"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=_NO_TELEMETRY | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the trainer, which still has lines to send
            )

    def _describe(self, run: api.RunView) -> TrackedRun:
        key = hashlib.sha256(f"{self._run_id} {self._name}".encode()).hexdigest()[:16]
        settings = dict(_flattened({k: v for k, v in run.recipe.items() if k != "callbacks"}))
        name, folder = self._name or run.folder.name, str(run.folder)
        return TrackedRun(self._tracker, self._options, folder, key, name, run.step, settings)

    def on_step(self, run: api.RunView) -> None:
        if not self._relay or self._fault:
            return
        if (status := self._relay.poll()) is not None:
            self._warn(f"has crashed with status {status}")
        elif time.monotonic() - self._heard > self._timeout:
            self._warn(f"has not answered for {self._timeout:g} s")

    def on_end(self, run: api.RunView) -> None:
        if not (relay := self._relay):
            return
        self._send(run.status)
        with contextlib.suppress(OSError), relay:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    relay.wait(self._timeout)
            finally:
                relay.kill()
                self._reader.join()
        if not self._is_complete:
            log.warning(
                "The tracker %s may lack some steps: see %s. The same command sends them, also "
                "when the run is finished. It waits callbacks.%s.timeout (%g s) for that.",
                *(self._tracker, self._log, self._tracker, self._timeout),
            )

    def _send(self, message: object) -> None:
        assert self._relay
        pipe: IO[bytes] | None = self._relay.stdin
        assert pipe
        with contextlib.suppress(OSError):  # a crash is reported at the next event
            pipe.write(json.dumps(message).encode() + b"\n")
            pipe.flush()

    def _listen(self) -> None:
        assert self._relay
        for report in map(json.loads, self._relay.stdout or ()):
            self._heard, self._is_complete = time.monotonic(), report.get("complete", False)
            if "error" in report:
                self._warn(f"failed ({report['error']})")
            elif self._fault and report.get("sent"):
                log.info("The tracker %s works again.", self._tracker)
                self._fault = ""

    def _warn(self, fault: str) -> None:
        if not self._fault:
            log.warning("The tracker %s %s. Training goes on.", self._tracker, fault)
        self._fault = fault

    def state_dict(self) -> Mapping[str, Any]:
        """Return the run's id: a checkpoint in object storage may outlive the run folder."""
        return {"run_id": self._run_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run_id = state["run_id"]


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, str | list):
            text = value if isinstance(value, str) else json.dumps(value)
            yield f"{prefix}{key}", _URL_SECRETS.sub("", text)
        elif value is not None:
            yield f"{prefix}{key}", value
