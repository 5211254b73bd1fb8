"""Memory maps of local files."""

import errno
import mmap
import os
from pathlib import Path
from typing import cast

from meshloom.data.format.shardfile import Bytes
from meshloom.data.storage.store import file_error

SMALL = 1 << 20
"""Smaller files are read instead: a map costs a file descriptor for as long as it lives."""


def map_file(path: Path, span: tuple[int, int] | None = None) -> Bytes:
    """Return a file's content, or that between two offsets, mapped if it is large."""
    try:
        try:
            return _map(path, span)
        except OSError as error:
            if error.errno != errno.EMFILE or not _allow_more_open_files():
                raise
            return _map(path, span)
    except OSError as error:
        raise file_error(path, error) from None


def _map(path: Path, span: tuple[int, int] | None) -> Bytes:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        start, stop = (min(offset, size) for offset in span or (0, size))
        if stop - start < SMALL:
            file.seek(start)
            return file.read(stop - start if span else -1)
        first = start - start % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(file.fileno(), stop - first, access=mmap.ACCESS_READ, offset=first)
        return cast(Bytes, memoryview(mapped)[start - first :]) if span else mapped


def _allow_more_open_files() -> bool:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * soft if hard == resource.RLIM_INFINITY else min(4 * soft, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted > soft
