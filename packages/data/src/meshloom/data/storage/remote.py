"""S3, GCS, Azure and HTTP, through obstore."""

import io
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from meshloom.data.errors import DataError, NotFoundError, UnreachableError, WriteError
from meshloom.data.storage.client import cause, connect
from meshloom.data.storage.store import FileInfo, Options, Store
from meshloom.data.urls import public_url

T = TypeVar("T")
Span = tuple[int, int] | None

_BROKEN_DOWNLOADS = 4
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = _forked or "obstore" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class RemoteStore(Store):
    """A prefix in an object store, or a folder on a web server."""

    def __init__(self, url: str, options: Options = None) -> None:
        self.address, self.url, self._options = url, public_url(url), dict(options or {})
        self._client: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self.address, self._options)

    def read(self, name: str, span: Span = None) -> bytes:
        return self._call(_read, name, span)

    def stat(self, name: str) -> FileInfo:
        return self._call(_stat, name)

    def entries(self) -> list[FileInfo]:
        return [] if self.url.startswith("http") else self._call(_entries, "")

    def download(self, name: str, path: Path, span: Span = None) -> None:
        """Write a file, or a part of it, over the existing file at `path`."""
        self._call(_download, name, path, span)

    def upload(self, name: str, path: Path) -> None:
        """Store a local file."""
        self._call(_upload, name, path)

    def swap(self, name: str, old: bytes | None, new: bytes) -> None:
        """Store a file only if it still holds `old` (None: only if it does not exist)."""
        self._call(_swap, name, old, new)

    def delete(self, name: str) -> None:
        """Remove a file."""
        self._call(_delete, name)

    def _call(self, operation: Callable[..., T], name: str, *arguments: Any) -> T:
        if _forked:
            return _in_fresh_process(self, operation, name, *arguments)
        from obstore.exceptions import BaseError

        if self._client is None:
            self._client = connect(self.address, self._options)
        try:
            return operation(self._client, name, *arguments)
        except DataError:
            raise
        except FileNotFoundError:
            raise NotFoundError(f"{self.url}/{name} does not exist.") from None
        except (BaseError, OSError, NotImplementedError) as error:
            # obstore repeats only the requests that may yet succeed.
            is_outage = isinstance(error, ConnectionError) or re.search(r"\d retries", str(error))
            raise (UnreachableError if is_outage else DataError)(
                f"Cannot access {self.url}/{name}: {cause(error)}\n"
                "Check the address, the network, and the credentials in storage_options."
            ) from None


def _copy(client: Any, name: str, file: BinaryIO, span: Span) -> None:
    """obstore retries a request, but gives up on a body that breaks off without an ETag."""
    from obstore.exceptions import BaseError

    for attempt in range(1, _BROKEN_DOWNLOADS + 1):
        response = client.get(name, options={"range": span} if span else None)
        file.seek(0)
        try:
            for chunk in response.stream(min_chunk_size=1 << 22):
                file.write(chunk)
        except BaseError as error:
            if attempt == _BROKEN_DOWNLOADS:
                raise ConnectionError(cause(error)) from None
            time.sleep(0.1 * attempt)
        else:
            file.truncate()
            return


def _read(client: Any, name: str, span: Span) -> bytes:
    buffer = io.BytesIO()
    _copy(client, name, buffer, span)
    return buffer.getvalue()


def _download(client: Any, name: str, path: Path, span: Span) -> None:
    with path.open("r+b") as file:
        _copy(client, name, file, span)


def _entry(meta: Any) -> FileInfo:
    return FileInfo(meta["path"], meta["size"], meta["e_tag"] or str(meta["last_modified"]))


def _stat(client: Any, name: str) -> FileInfo:
    return _entry(client.head(name))


def _entries(client: Any, _: str) -> list[FileInfo]:
    return sorted(map(_entry, client.list().collect()))


def _upload(client: Any, name: str, path: Path) -> None:
    client.put(name, path)


def _delete(client: Any, name: str) -> None:
    client.delete(name)


def _swap(client: Any, name: str, old: bytes | None, new: bytes) -> None:
    from obstore.exceptions import AlreadyExistsError, PreconditionError

    try:
        if old is None:
            client.put(name, new, mode="create")
            return
        response = client.get(name)
        version = {key: response.meta[key] for key in ("e_tag", "version") if response.meta[key]}
        if response.bytes() == old:
            client.put(name, new, mode=version)
            return
    except (AlreadyExistsError, PreconditionError):
        pass
    # A retry of a request that had in fact succeeded fails its condition too.
    if _read(client, name, None) != new:
        raise WriteError("Another job published there during this write. Run this one again.")


def _in_fresh_process(store: RemoteStore, operation: Callable[..., T], *arguments: Any) -> T:
    """obstore's threads do not survive a fork, and a forked child that calls it hangs."""
    request = pickle.dumps((store, operation, arguments))
    command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
    reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    result: T | DataError = pickle.loads(reply)
    if isinstance(result, DataError):
        raise result
    return result


def _serve() -> None:
    store, operation, arguments = pickle.load(sys.stdin.buffer)
    try:
        result = store._call(operation, *arguments)
    except DataError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
