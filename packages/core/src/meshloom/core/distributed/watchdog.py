"""A thread on each rank that ends the job when another rank has failed, hangs or is gone."""

import collections
import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from meshloom.core.api import RunError, listing
from meshloom.core.distributed import torchrun
from meshloom.core.distributed.faults import RankLostError
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.distributed.store import poll_seconds

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 1.5
"""Time for the rank that failed to print first, and for the others to say where they are."""
SILENT_SECONDS = 20.0
"""After which an elastic job gives up on a host. One that loses power closes no connection."""

_TORCH = Path(torch.__file__).parent
_COLLECTIVES = tuple(str(_TORCH / name) for name in ("distributed", "autograd", "_ops.py"))


class Watchdog(threading.Thread):
    """Watches the other ranks through torch's store, which answers when collectives are stuck."""

    def __init__(self, store: dist.Store, rank_info: RankInfo, timeout: float) -> None:
        super().__init__(name="meshloom-watchdog", daemon=True)
        self._store, self._seat, self._timeout = store, rank_info, timeout
        self._poll = poll_seconds(_POLL_SECONDS, rank_info.world_size)
        self._lag = self._poll - _POLL_SECONDS
        """How much later news reaches all ranks of a large job, which poll less often."""
        self.grace = _GRACE_SECONDS + self._lag
        self._watched = threading.get_ident()
        self._last_progress = time.monotonic()
        self._finished = threading.Event()
        self._failure, self._is_transient = "", True
        # Silence is counted in polls, not by the clock: this process may have been the frozen one.
        self._unanswered = self._silent = self._pulse = 0

    def start(self) -> None:
        super().start()
        if torchrun.has_agent() or self._seat.world_size > self._seat.local_world_size:
            threading.Thread(target=self._watch_host, name="meshloom-agent", daemon=True).start()

    def heartbeat(self) -> None:
        self._last_progress = time.monotonic()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._last_progress = math.inf
        try:
            yield
        finally:
            self.heartbeat()

    def finish(self) -> None:
        self._finished.set()
        self.join()

    def claim_failure(self, message: str, is_transient: bool = True) -> bool:
        """Tell the other ranks to stop. False when one of them failed first."""
        try:
            if not self._is_first_to_fail():
                return False
            self._announce(message, is_transient)
        except dist.DistError:
            pass  # the store's host is gone, so no other report will reach this one's user
        return True

    def _is_first_to_fail(self) -> bool:
        if self._failure:  # read in time: the store may have gone with the rank that failed
            return False
        if not (is_first := self._store.add("failures", 1) == 1):
            self._note_failure()
        return is_first

    def _announce(self, message: str, is_transient: bool) -> None:
        self._store.set("failure", json.dumps([message, is_transient]))
        time.sleep(self._lag)  # the store may end with this rank

    def _note_failure(self) -> None:
        """Read the message at once: the store may be gone by the time that it is shown."""
        self._failure, self._is_transient = json.loads(self._store.get("failure"))

    def relay_failure(self) -> None:
        """Show another rank's failure once on this host, whose user may see no other."""
        if self._seat.local_rank == 0:
            kind = RankLostError if self._is_transient else RunError
            self._seat.report(kind(f"Stopped, because {self._failure}"))
        if not self._is_transient:
            torchrun.decline_restart()

    def run(self) -> None:
        try:
            while not self._finished.wait(self._poll):
                self._look()
                self._unanswered = 0
        except dist.DistError as error:
            if not self._finished.wait(self.grace):
                self._abort(f"Lost the connection to the job's first host: {error}")

    def _watch_host(self) -> None:
        """On a thread of its own, since a question to a store whose host is gone never returns."""
        limit = SILENT_SECONDS if self._seat.is_elastic else max(self._timeout, SILENT_SECONDS)
        while self.is_alive():
            self._unanswered += 1
            if torchrun.agent_is_gone():  # an agent that is killed leaves its ranks running
                self._abort("This host's torchrun agent has ended.")
            if self._unanswered * _POLL_SECONDS > limit:
                self._abort(f"The job's first host has not answered for {limit:g} s.")
            time.sleep(_POLL_SECONDS)

    def _take_pulse(self) -> None:
        """Each rank listens to its like on the next host."""
        seat = self._seat
        other = (seat.rank + seat.local_world_size) % seat.world_size
        self._store.add(f"pulse/{seat.rank}", 1)
        pulse = self._store.add(f"pulse/{other}", 0)
        self._silent, self._pulse = self._silent + 1 if pulse == self._pulse else 0, pulse
        message = f"rank {other} has not answered for {SILENT_SECONDS:g} s."
        if self._silent * self._poll > SILENT_SECONDS:
            self.claim_failure(message)

    def _look(self) -> None:
        if self._seat.is_elastic:
            self._take_pulse()
        if self._store.check(["failure"]):
            self._note_failure()
            if not self._finished.wait(self.grace):
                self.relay_failure()
                os._exit(1)
        if time.monotonic() - self._last_progress > self._timeout:
            self._store.set("stalled", "")
        if self._store.check(["stalled"]):
            self._store.set(f"place/{self._seat.rank}", json.dumps(self._place()))
            time.sleep(self.grace)
            if self._is_first_to_fail():  # only one rank reads every rank's place
                self._announce(message := self._diagnosis(), is_transient=True)
                self._abort(message[0].upper() + message[1:])

    def _place(self) -> tuple[str, bool]:
        """Where this rank is, and whether that is a wait for the others."""
        frame = sys._current_frames()[self._watched]
        file = frame.f_code.co_filename
        return f"{frame.f_code.co_name} ({file}:{frame.f_lineno})", file.startswith(_COLLECTIVES)

    def _diagnosis(self) -> str:
        keys = {rank: f"place/{rank}" for rank in range(self._seat.world_size)}
        places = {
            rank: json.loads(self._store.get(key)) if self._store.check([key]) else None
            for rank, key in keys.items()
        }
        return (
            f"the job made no progress for {self._timeout:g} s (parallel.timeout). "
            f"Missing: {name_missing(places)}."
        )

    def _abort(self, message: str) -> None:
        try:
            self._seat.report(RankLostError(message))
        finally:  # the agent's pipe may have gone with it
            os._exit(1)  # the main thread is inside a collective that will never return


def name_missing(places: dict[int, tuple[str, bool] | None]) -> str:
    """Pick the ranks that the others wait for."""
    if silent := [rank for rank, place in places.items() if place is None]:
        return listing(f"rank {rank}, which does not answer" for rank in silent)
    known = {rank: place for rank, place in places.items() if place}
    missing = [rank for rank, (_, waiting) in known.items() if not waiting]
    if len(missing) in (0, len(known)):
        # Devices that queue their work wait in ordinary code: take the rarest place.
        counts = collections.Counter(where for where, _ in known.values())
        missing = [r for r, (where, _) in known.items() if counts[where] == min(counts.values())]
    return listing(f"rank {rank}, which is in {known[rank][0]}" for rank in missing)
