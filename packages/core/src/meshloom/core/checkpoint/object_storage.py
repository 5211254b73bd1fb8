"""Checkpoints on S3, GCS or Azure. There is no rename, so the manifest is the commit."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import from_url

from meshloom.core.api import UserError
from meshloom.core.checkpoint import manifest
from meshloom.core.checkpoint.storage import Bytes

_PART_BYTES = 64 << 20
_LARGEST_COPY = 5 * 10**9
"""S3 copies no larger object in one request."""
_MARK = "written-by-meshloom"
"""Written first and removed last: it tells our unfinished saves from other tools' folders."""


class ObjectStorage:
    """Storage in a bucket. Credentials come from the provider's usual environment variables."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        # obstore's own limit is 30 s, which a part of 64 MiB needs a fast link to meet. Passed as
        # an argument, this would replace all of the client's other environment variables.
        for provider in ("AWS", "GOOGLE", "AZURE"):
            os.environ.setdefault(f"{provider}_TIMEOUT", "30m")
        try:
            self._store = from_url(self._url)
        except (BaseError, ValueError) as error:
            raise UserError(f"Cannot use {url} for checkpoints: {_first_line(error)}") from None

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except AlreadyExistsError as error:
            raise FileExistsError(self._url) from error
        except BaseError as error:
            # obstore repeats only the requests that may yet succeed.
            kind = ConnectionError if re.search(r"after \d+ retries", str(error)) else OSError
            raise kind(f"{self._url}: {_first_line(error)}") from error

    def _files(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        with self._errors():
            for entry in obstore.list(self._store).collect():
                checkpoint, _, name = entry["path"].partition("/")
                found.setdefault(checkpoint, []).append(name)
        return found

    def locate(self, checkpoint: str) -> str:
        return f"{self._url}/{checkpoint}"

    def committed(self) -> list[str]:
        return [checkpoint for checkpoint, names in self._files().items() if manifest.NAME in names]

    def write(self, checkpoint: str, name: str, chunks: Iterable[Bytes]) -> None:
        with self._errors():
            obstore.put(self._store, f"{checkpoint}/{_MARK}", b"")
            obstore.put(self._store, f"{checkpoint}/{name}", _parts(chunks), chunk_size=_PART_BYTES)

    def commit(self, checkpoint: str, content: bytes, files: Iterable[str]) -> None:
        with self._errors():
            obstore.put(self._store, f"{checkpoint}/{manifest.NAME}", content)

    def size(self, checkpoint: str, name: str) -> int:
        with self._errors():
            return obstore.head(self._store, f"{checkpoint}/{name}")["size"]

    def read(self, checkpoint: str, name: str, start: int, into: memoryview) -> None:
        path = f"{checkpoint}/{name}"
        for first in range(0, into.nbytes, _PART_BYTES):
            part = into[first : first + _PART_BYTES]
            with self._errors():
                data = obstore.get_range(self._store, path, start=start + first, length=len(part))
            part[:] = memoryview(data)

    def files(self, checkpoint: str) -> list[str]:
        return [name for name in self._files().get(checkpoint, []) if name != _MARK]

    def remove(self, checkpoint: str) -> None:
        # The manifest goes first, so that a half-removed checkpoint is not taken for a whole one.
        names = self._files().get(checkpoint, [])
        for name in sorted(names, key=lambda n: (n != manifest.NAME, n == _MARK)):
            with self._errors():
                obstore.delete(self._store, f"{checkpoint}/{name}")

    def set_aside(self, checkpoint: str) -> None:
        found, target = self._files(), f"damaged-{checkpoint}"
        while manifest.NAME in found.get(target, ()):
            target = f"damaged-{target}"
        for name in sorted(found.get(checkpoint, []), key=lambda n: n == manifest.NAME):
            self.move(f"{checkpoint}/{name}", f"{target}/{name}")

    def sweep(self) -> None:
        for checkpoint, names in self._files().items():
            if not re.fullmatch(r"step-\d+", checkpoint) or manifest.NAME in names:
                continue
            if _MARK not in names:
                raise UserError(
                    f"{self.locate(checkpoint)} was not written by meshloom. "
                    "Choose another checkpoint.url."
                )
            self.remove(checkpoint)

    def put(self, name: str, content: bytes, *, exclusive: bool = False) -> None:
        with self._errors():
            try:
                obstore.put(self._store, name, content, mode="create" if exclusive else "overwrite")
            except (BaseError, NotImplementedError) as error:
                if not exclusive or isinstance(error, AlreadyExistsError):
                    raise
                first, _, rest = name.partition("/")
                if rest in self._files().get(first, ()):  # some stores cannot write on a condition
                    raise FileExistsError(name) from error
                obstore.put(self._store, name, content)

    def upload(self, name: str, file: Path) -> None:
        with self._errors():
            obstore.put(self._store, name, file, chunk_size=_PART_BYTES)

    def get(self, name: str) -> bytes:
        with self._errors():
            return bytes(obstore.get(self._store, name).bytes())

    def move(self, name: str, new_name: str) -> None:
        with self._errors():
            if (size := obstore.head(self._store, name)["size"]) <= _LARGEST_COPY:
                obstore.rename(self._store, name, new_name)
                return
            with obstore.open_writer(self._store, new_name, buffer_size=_PART_BYTES) as copy:
                for start in range(0, size, _PART_BYTES):
                    end = min(start + _PART_BYTES, size)
                    copy.write(obstore.get_range(self._store, name, start=start, end=end))
            obstore.delete(self._store, name)

    def delete(self, name: str) -> None:
        with self._errors():
            obstore.delete(self._store, name)


def _parts(chunks: Iterable[Bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        for start in range(0, len(chunk), _PART_BYTES):
            yield bytes(chunk[start : start + _PART_BYTES])


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
