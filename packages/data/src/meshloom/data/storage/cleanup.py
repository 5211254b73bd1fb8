"""Seeing what the cache holds, and removing what no running job needs."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from meshloom.data.errors import DataError
from meshloom.data.format.manifest import INDEX
from meshloom.data.sizes import parse_size
from meshloom.data.storage import holds
from meshloom.data.storage.cache import cache_home, download_folder

_PARTS = ("downloads", "rows", "tokenized", "uploads")
_DIGEST = "[0-9a-f]" * 32
"""Only what has such a name is removed: the cache may be set to a folder of the user's."""
_UNUSED_SECONDS = 30 * 24 * 3600


def tokenized_folder() -> Path:
    """Return where tokenized data is kept, an entry in each folder."""
    return cache_home() / "tokenized"


def build_lock(entry: Path, timeout: float = -1) -> FileLock:
    """Return the lock of whoever writes or removes an entry."""
    return FileLock(entry.with_suffix(".lock"), timeout=timeout)


def lock_for_reading(entry: Path) -> BinaryIO:
    """Keep `clear_cache` away from an entry until the result is closed, or this process ends."""
    index = (entry / INDEX).open("rb")
    with contextlib.suppress(OSError):  # Where it cannot be locked, it is not cleared either.
        _lock(index, exclusive=False)
    with contextlib.suppress(OSError):  # A cache that is only read is never pruned.
        os.utime(entry)
    return index


def cache_usage() -> dict[str, int]:
    """Return the bytes in each folder of the cache, by its path."""
    return {str(cache_home() / part): _size(cache_home() / part) for part in _PARTS}


def clear_cache() -> int:
    """Remove tokenized data and downloads that no job is using, and return the bytes freed."""
    before = sum(cache_usage().values())
    for entry in list(tokenized_folder().glob(_DIGEST)):
        try:
            _remove_tokenized(entry)
        except OSError as error:
            raise DataError(
                f"Cannot clear {entry.parent}: {error.strerror}. Check its permissions."
            ) from None
    downloads = download_folder(None)
    # Readers expect a shard to be evicted at any time.
    for shard in downloads.glob(f"{_DIGEST}.shard"):
        with contextlib.suppress(OSError):
            shard.unlink()
    holds.release(files := downloads / "files")
    if entries := list(files.glob(_DIGEST)):
        with contextlib.suppress(OSError), holds.removing(files) as remove:
            for entry in entries:
                remove(entry)
    return max(0, before - sum(cache_usage().values()))


def size_limit() -> int | None:
    """Return the user's limit on the bytes of tokenized data, and on those of downloaded files."""
    given = os.environ.get("MESHLOOM_CACHE_SIZE")
    return parse_size(given, "MESHLOOM_CACHE_SIZE") if given else None


def prune_tokenized(limit: int | None) -> None:
    """Bound the tokenized data. An entry that a job has open stays."""
    _prune(tokenized_folder(), limit, _remove_tokenized)


def prune_files(folder: Path) -> None:
    """Bound a folder of downloaded files. One that a running process has asked for stays."""
    with holds.removing(folder) as remove:
        _prune(folder, size_limit(), remove)


def _prune(folder: Path, limit: int | None, remove: Callable[[Path], None]) -> None:
    """Remove the entries that were opened longest ago, until the rest are few and recent enough.

    The default `limit` is half of the room that the entries could have.
    """
    opened = {}
    for entry in folder.glob(_DIGEST):
        with contextlib.suppress(OSError):  # Another job may remove it just now.
            opened[entry] = entry.stat().st_mtime
    sizes = {entry: _size(entry) for entry in sorted(opened, key=opened.__getitem__)}
    total = sum(sizes.values())
    limit = limit or (shutil.disk_usage(folder).free + total) // 2
    for entry, size in sizes.items():
        if total <= limit and time.time() - opened[entry] < _UNUSED_SECONDS:
            break
        with contextlib.suppress(OSError):
            remove(entry)
        total -= 0 if entry.exists() else size


def _remove_tokenized(entry: Path) -> None:
    """Remove an entry, unless a job is making it or has it open."""
    with (
        contextlib.suppress(Timeout),
        build_lock(entry, timeout=0),
        contextlib.suppress(OSError),
        (entry / INDEX).open("ab") as index,
    ):
        _lock(index, exclusive=True)
        (entry / INDEX).unlink()
        shutil.rmtree(entry, ignore_errors=True)


def _lock(file: BinaryIO, *, exclusive: bool) -> None:
    if sys.platform == "win32":
        raise OSError("Windows has no shared file locks.")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)


def _size(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # A job may remove it just now.
                size += Path(parent, name).lstat().st_size
    return size
