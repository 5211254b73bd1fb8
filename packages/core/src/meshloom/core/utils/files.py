"""Write files and folders so that a kill leaves none half done, and read files of JSON lines."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from meshloom.core import api


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Report a full disk, say, as one message."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: Path | str, error: OSError) -> api.RunError:
    return api.RunError(f"Could not write {path}: {error.strerror or error}.")


def write_atomically(path: Path, content: str | bytes | BinaryIO) -> None:
    with _beside(path, ".partial") as file:
        if isinstance(content, str | bytes):
            file.write(content.encode() if isinstance(content, str) else content)
        else:
            shutil.copyfileobj(content, file)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of the user's `path` if the block succeeds.

    No lock guards such a file, so each job writes its own.
    """
    with writing(path):
        (path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with _beside(path, f".{os.urandom(4).hex()}.partial") as file:
            if path.exists():
                shutil.copymode(path, file.name)
            yield file


@contextmanager
def _beside(path: Path, ending: str) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}{ending}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a new hidden folder beside `folder`. It is removed unless the block renames it."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        with writing(folder):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def creating(folder: Path) -> Iterator[Path]:
    """Yield a folder that becomes `folder`, which is absent or empty, if the block succeeds."""
    with staging(folder) as partial:
        yield partial
        share_like_folder(partial)
        partial.rename(folder)


def share_like_folder(folder: Path) -> None:
    """Let whoever may read `folder` read its files. safetensors writes them for the owner alone."""
    for path in filter(Path.is_file, folder.rglob("*")):
        path.chmod(folder.stat().st_mode & 0o666)


def write_processor_files(folder: Path, files: Mapping[str, Mapping[str, Any]]) -> None:
    """Write a processor's settings. A file of the source's that has them all stays as it is."""
    for name, settings in files.items():
        _update_settings(folder / name, settings)
    whole = folder / "processor_config.json"  # Its part outranks the image processor's own file.
    if whole.exists() and "image_processor" in json.loads(whole.read_bytes()):
        _update_settings(whole, files.get("preprocessor_config.json", {}), "image_processor")


def _update_settings(path: Path, settings: Mapping[str, Any], part: str | None = None) -> None:
    content = json.loads(path.read_bytes()) if path.exists() else {}
    stored = content[part] if part else content
    new = {key: value for key, value in settings.items() if stored.get(key) != value}
    if new and (not stored or new.keys() - {"image_processor_type", "processor_class"}):
        stored.update(new)
        path.write_text(json.dumps(content, indent=2), "utf-8")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The lines of a file such as metrics.jsonl, without one that a kill cut short."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [entry for entry in map(parse_line, lines) if entry]


def parse_line(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("step"), int) else None
