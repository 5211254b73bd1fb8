"""Reading, checking and writing users' files, with errors that name the file and the field."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import chardet
import yaml
from pydantic import TypeAdapter, ValidationError

from meshloom.planner.errors import PlanError

MAX_FILE_BYTES = 64 << 20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
T = TypeVar("T")


def read_text(path: str | Path) -> str:
    """Return a file's text, as editors and spreadsheets save it: UTF-8, UTF-16 or Windows-1252."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PlanError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise PlanError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Is it the right file?")
    found = chardet.detect(data, max_bytes=MAX_FILE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    return data.decode(found or "utf-8", errors="replace")


def read_mapping(path: str | Path) -> dict[str, Any]:
    """Return the top-level mapping of a `.json` file, or of a YAML file under any other name."""
    text = read_text(path)
    is_json = Path(path).suffix.lower() == ".json"
    try:
        data = json.loads(text) if is_json else yaml.safe_load(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise PlanError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {reason}") from None
    if not isinstance(data, dict):
        raise PlanError(f"{path} must hold a mapping of keys to values at its top level.")
    return data


def validate(kind: type[T], data: object, where: object) -> T:
    """Build a `kind` from plain data, or list what is wrong with the data from `where`."""
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'value'}: {fault['msg']}"
            for fault in error.errors()[:5]
        ]
        raise PlanError(f"{where}: {'; '.join(faults)}.") from None


def check_version(data: dict[str, Any], newest: int, where: object) -> None:
    """Refuse a file that a later release wrote."""
    version = data.get("version", newest)
    if isinstance(version, int) and version > newest:
        raise PlanError(
            f"{where} has format version {version}, and this release reads up to {newest}. "
            "Upgrade meshloom-planner."
        )


@contextmanager
def writing(path: str | Path) -> Iterator[Path]:
    """Create the folder of `path`, and report a failure to write there as the user's mistake."""
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        yield Path(path)
    except OSError as error:
        raise PlanError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
