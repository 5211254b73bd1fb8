"""Which downloaded files the running processes use.

A process lists its files in one note, and keeps that note locked until it ends. A lock on each file
would take as many descriptors as a data set has files.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout


class _Note(NamedTuple):
    path: Path
    lock: BaseFileLock


_notes: dict[tuple[Path, int], _Note] = {}
"""By the folder of downloads and the process, which a fork changes."""


def hold(entry: Path) -> None:
    """Make the folder `entry`, and keep it from being removed until this process ends."""
    folder, key = entry.parent, (entry.parent, os.getpid())
    with _guard(folder):
        if key not in _notes or not _notes[key].path.exists():
            _read_notes(folder)
            path = folder / "holds" / os.urandom(8).hex()
            _notes[key] = _Note(path, _lock_of(path))
            _notes[key].lock.acquire()
        with _notes[key].path.open("a", encoding="ascii") as note:
            print(entry.name, file=note)
        entry.mkdir(exist_ok=True)
    with contextlib.suppress(PermissionError):  # Another user downloaded it.
        os.utime(entry)


def release(folder: Path) -> None:
    """End this process's holds in a folder of downloads."""
    if note := _notes.pop((folder, os.getpid()), None):
        note.lock.release()


@contextlib.contextmanager
def removing(folder: Path) -> Iterator[Callable[[Path], None]]:
    """Yield a function that removes an entry unless it is held. New holds wait meanwhile."""
    with _guard(folder):
        held = _read_notes(folder)

        def remove(entry: Path) -> None:
            if entry.name not in held:
                shutil.rmtree(entry, ignore_errors=True)

        yield remove


def _read_notes(folder: Path) -> set[str]:
    """Return the names that are held, and delete the notes of processes that have ended."""
    held: set[str] = set()
    for path in list(folder.glob("holds/" + "[0-9a-f]" * 16)):
        try:
            with _lock_of(path):
                path.unlink()
            path.with_suffix(".lock").unlink(missing_ok=True)
        except (Timeout, PermissionError):
            held.update(path.read_text("ascii").split())
    return held


def _guard(folder: Path) -> BaseFileLock:
    return FileLock(folder / ".lock")


def _lock_of(note: Path) -> BaseFileLock:
    return FileLock(note.with_suffix(".lock"), timeout=0, thread_local=False)
