"""Memory maps of local files."""

import errno
import mmap
import os
from pathlib import Path

from meshloom.data.format.shardfile import Bytes
from meshloom.data.storage.store import file_error

SMALL = 1 << 20
"""Smaller files are read instead: a map costs a file descriptor for as long as it lives."""


def map_file(path: Path) -> Bytes:
    """Return a file's content, mapped if it is large."""
    try:
        try:
            return _map(path)
        except OSError as error:
            if error.errno != errno.EMFILE or not _allow_more_open_files():
                raise
            return _map(path)
    except OSError as error:
        raise file_error(path, error) from None


def _map(path: Path) -> Bytes:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < SMALL:
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _allow_more_open_files() -> bool:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * soft if hard == resource.RLIM_INFINITY else min(4 * soft, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted > soft
