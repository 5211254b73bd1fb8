"""A size-bounded folder of downloads that any number of processes may share.

The folder itself is the only record, and its locks die with their process, so a killed job leaves
nothing to clean up.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from meshloom.data.errors import DataError
from meshloom.data.sizes import parse_size
from meshloom.data.storage.store import Location, normalize

# The user's cache_dir may hold other things, which are never counted or removed.
_OURS = re.compile(r"[0-9a-f]{32}\.(shard|partial)")


def cache_home() -> Path:
    """Return the folder under which meshloom keeps things. The trainer finds the same one."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "meshloom")
    return Path(os.environ.get("MESHLOOM_CACHE") or usual).expanduser().absolute()


def download_folder(cache_dir: Location | None) -> Path:
    """Return the folder for downloads."""
    return cache_home() / "downloads" if cache_dir is None else Path(normalize(cache_dir))


class DownloadCache:
    """Keeps downloads by key (32 hex digits) and removes the least recently opened first.

    `max_size` is a size, or a fraction of the disk space that is free. The default is half.
    """

    def __init__(self, cache_dir: Location | None, max_size: int | float | str | None) -> None:
        self.folder = download_folder(cache_dir)
        try:
            (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(
                f"Cannot use {self.folder} as a cache: {error.strerror}. Choose another cache_dir."
            ) from None
        if max_size is None or (isinstance(max_size, float) and 0 < max_size <= 1):
            room = shutil.disk_usage(self.folder).free + sum(s.st_size for _, s in self._files())
            self.max_size = int(room * (max_size or 0.5))
        else:
            self.max_size = parse_size(max_size, "max_cache_size")

    def get(self, key: str, size: int, download: Callable[[Path], None]) -> Path | None:
        """Return the cached file, downloading it if need be, or None if there is no room.

        Another process may remove the file before the caller opens it.
        """
        path, partial = self.folder / f"{key}.shard", self.folder / f"{key}.partial"
        with self._lock(key[:2]):
            with contextlib.suppress(FileNotFoundError):
                with contextlib.suppress(PermissionError):
                    os.utime(path)
                return path
            try:
                if not self._reserve(partial, size):
                    return None
                download(partial)
                return partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def discard(self, key: str) -> None:
        """Forget a download that proved damaged."""
        (self.folder / f"{key}.shard").unlink(missing_ok=True)

    def _reserve(self, partial: Path, size: int) -> bool:
        """Make room, and claim it with a file of the final size for other processes to count."""
        if size > self.max_size:
            return False
        with self._lock("folder"):
            partial.unlink(missing_ok=True)
            files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)
            used = sum(status.st_size for _, status in files)
            for path, status in files:
                if (path.suffix == ".partial" or used + size > self.max_size) and self._evict(path):
                    used -= status.st_size
            if used + size > self.max_size:
                return False
            with partial.open("wb") as file:
                file.truncate(size)
            return True

    def _evict(self, path: Path) -> bool:
        # A partial file whose lock is free belongs to a process that died.
        in_flight = path.suffix == ".partial"
        try:
            with self._lock(path.name[:2], 0) if in_flight else contextlib.nullcontext():
                path.unlink(missing_ok=not in_flight)
        except (Timeout, OSError):
            return False
        return True

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        found = {}
        for path in self.folder.iterdir():
            if _OURS.fullmatch(path.name):
                # A download that ends just now changes its name, but must still be counted.
                for candidate in (path, path.with_suffix(".shard")):
                    with contextlib.suppress(FileNotFoundError):
                        found[candidate] = candidate.stat()
                        break
        return list(found.items())

    def _lock(self, name: str, timeout: float = -1) -> BaseFileLock:
        return FileLock(self.folder / "locks" / name, timeout=timeout)
