"""The lock on a `checkpoint.url`, for jobs that share no disk on which to lock the run folder.

Storage cannot tell when a process has died. So the lock is a lease: a file that its holder writes
again every few seconds, and that is free once that has stopped.
"""

import contextlib
import json
import socket
import threading
import time
import uuid
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint.mirror import MIRROR
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.storage import open_storage
from meshloom.core.utils.files import writing

LEASE = f"{MIRROR}/.lease.json"
LEASE_SECONDS = 15.0
_RENEWALS = 3
"""Within the time for which a lease holds."""


class Lease:
    """One job's hold on a `checkpoint.url`. Only its main rank has one, and locks `folder` first.

    A job that was only slow may lose the lease. It finds that out in `check`, before it writes.
    """

    def __init__(self, folder: RunFolder, url: str) -> None:
        self._folder, self._url, self._storage = folder, url, open_storage(url)
        self._token, self._found = uuid.uuid4().hex, dict[str, Any]()
        self._ended = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="meshloom-lease", daemon=True)

    @property
    def was_given_up(self) -> bool:
        """Whether an earlier job held the lease, and `wait_until_free` has seen that it ended."""
        return bool(self._found)

    def wait_until_free(self, *, is_elastic: bool) -> None:
        """Refuse a live job's lease. An elastic job may meet its own last start's, and waits."""
        first = self._found = self._read()
        began = changed = time.monotonic()
        # The time on the lease is another host's, so it only ever shortens the wait.
        while self._may_be_held() and time.monotonic() - changed < LEASE_SECONDS:
            time.sleep(LEASE_SECONDS / 30)
            if (now := self._read()) != self._found:
                self._found, changed = now, time.monotonic()
            is_alive = self._found != first and self._may_be_held()
            if is_alive and changed - began > is_elastic * 4 * LEASE_SECONDS:
                raise self._refusal(self._found)

    def check_still_free(self) -> None:
        """Refuse if any job has written the lease since `wait_until_free`: it may have saved."""
        if (now := self._read()) != self._found:
            raise self._refusal(now)

    def take(self, *, by_force: bool) -> None:
        """Hold the lease until `close`."""
        with writing(self._url):
            try:
                self._write(exclusive=not (by_force or self._found))
            except FileExistsError:
                if now := self._read():
                    raise self._refusal(now) from None
                self._write()  # over one that a kill has cut short
        self._renewing.start()

    def check(self) -> None:
        if (now := self._read()).get("token", self._token) != self._token:
            raise api.RunError(
                f"A job on {now.get('host')} has taken over {self._url}, so this one cannot save "
                "there."
            )

    def close(self) -> None:
        self._ended.set()
        if self._renewing.ident:
            self._renewing.join()
            with contextlib.suppress(OSError, api.RunError):  # then it runs out by itself
                self.check()
                self._write(is_released=True)

    def _renew(self) -> None:
        while not self._ended.wait(LEASE_SECONDS / _RENEWALS):
            with contextlib.suppress(OSError, api.RunError):  # the next save reports either
                self.check()
                self._write()

    def _may_be_held(self) -> bool:
        renewed = self._found.get("renewed")
        if not isinstance(renewed, float) or time.time() - renewed > LEASE_SECONDS:
            return False
        # This job has that folder's lock, so the job that had it before is dead.
        return any(self._found.get(key) != value for key, value in self._place().items())

    def _place(self) -> dict[str, Any]:
        path = self._folder.path
        return {"host": socket.gethostname(), "folder": str(path), "inode": path.stat().st_ino}

    def _write(self, *, exclusive: bool = False, is_released: bool = False) -> None:
        renewed = None if is_released else time.time()
        content = json.dumps({"token": self._token, "renewed": renewed, **self._place()})
        self._storage.put(LEASE, content.encode(), exclusive=exclusive)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._storage.get(LEASE)))
        except (FileNotFoundError, ValueError, TypeError):
            return {}
        except OSError as error:
            raise api.RunError(f"Cannot read {self._storage.locate(LEASE)}: {error}") from error

    def _refusal(self, lease: dict[str, Any]) -> api.UserError:
        return api.UserError(
            f"Another job is writing to {self._url}: the run {lease.get('folder')} on "
            f"{lease.get('host')}. Wait for it, or give this run a checkpoint.url of its own."
        )
