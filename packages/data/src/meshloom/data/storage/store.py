"""A folder of files, on a disk or behind a URL."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urlsplit

from meshloom.data.errors import DataError, NotFoundError, OptionError
from meshloom.data.urls import public_url

Location: TypeAlias = str | os.PathLike[str]
Options: TypeAlias = Mapping[str, Any] | None

_URL = re.compile(r"([a-z][a-z0-9]+):/+(.*)", re.DOTALL)
_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl", "http", "https")


class FileInfo(NamedTuple):
    """A file in a store."""

    name: str
    size: int
    version: str
    """Changes when the file is written again."""


class Store(ABC):
    """Files by relative name. A file that does not exist raises `NotFoundError`."""

    url: str
    """Without any password or signature: the one to show and to store."""
    address: str
    """As it was given: the one to open."""

    @abstractmethod
    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        """Return a file, or its bytes from one offset up to another."""

    @abstractmethod
    def stat(self, name: str) -> FileInfo:
        """Describe a file."""

    @abstractmethod
    def entries(self) -> list[FileInfo]:
        """Describe all files, at any depth, sorted by name."""

    def read_if_present(self, name: str) -> bytes | None:
        """Return a file, or None if there is none."""
        try:
            return self.read(name)
        except NotFoundError:
            return None


class LocalStore(Store):
    """A folder on a mounted file system."""

    def __init__(self, path: Path) -> None:
        self.path, self.url, self.address = path, str(path), str(path)

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        try:
            with (self.path / name).open("rb") as file:
                if span is None:
                    return file.read()
                file.seek(span[0])
                return file.read(span[1] - span[0])
        except OSError as error:
            raise file_error(self.path / name, error) from None

    def stat(self, name: str) -> FileInfo:
        try:
            status = (self.path / name).stat()
        except OSError as error:
            raise file_error(self.path / name, error) from None
        return FileInfo(name, status.st_size, str(status.st_mtime_ns))

    def entries(self) -> list[FileInfo]:
        # A link to nothing counts as an empty file, so that it is not passed over in silence.
        return [
            self.stat(name) if (self.path / name).exists() else FileInfo(name, 0, "")
            for name in files_under(self.path)
        ]


def files_under(folder: Path) -> list[str]:
    """Return the sorted relative names of a folder's files, also of those behind links."""

    def refuse(error: OSError) -> None:
        name = Path(error.filename).name
        if isinstance(error, PermissionError) and name[:1] != "." and name != "lost+found":
            raise file_error(Path(error.filename), error)

    names, seen = list[str](), {folder.resolve()}
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        # Of several names for one folder its own counts, since a link's may be a hidden one.
        ranked = sorted(((Path(parent, name).is_symlink(), name) for name in folders), reverse=True)
        places = {Path(parent, name).resolve(): name for _, name in ranked}
        folders[:] = sorted(name for place, name in places.items() if place not in seen)
        seen.update(places)
        paths = (Path(parent, name) for name in files)
        regular = (path for path in paths if path.is_file() or not path.exists())
        names += (path.relative_to(folder).as_posix() for path in regular)
    return sorted(names)


def file_error(path: Path, error: OSError) -> DataError:
    """Put an error of the operating system in the user's terms."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{path} does not exist.")
    return DataError(f"Cannot read {path}: {error.strerror}.")


def normalize(location: Location) -> str:
    """Return a URL or an absolute path, without a final slash."""
    try:
        text = os.fsdecode(location)
    except TypeError:
        raise OptionError(f"Expected a path or a URL. Found {location!r}.") from None
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    # LitData marks a network drive this way.
    text = text.removeprefix("local:")
    # pathlib turns "s3://bucket" into "s3:/bucket".
    if (match := _URL.fullmatch(text)) and match[1] in _SCHEMES:
        return f"{match[1]}://{match[2].rstrip('/')}"
    if match and "://" in text:
        raise OptionError(
            f"Cannot open {public_url(text)}: use a folder, or s3://, gs://, az:// or https://."
        )
    return str(Path(text).expanduser().absolute())


def is_same_place(one: Location, other: Location) -> bool:
    """Whether two locations are one, also through links."""
    places = (public_url(normalize(location)) for location in (one, other))
    return len({place if "://" in place else os.path.realpath(place) for place in places}) == 1


def is_url(location: Location) -> bool:
    """Whether the location is remote."""
    return "://" in normalize(location)


def open_store(location: Location, options: Options = None) -> Store:
    """Return the store for a folder or a URL, without touching it."""
    if not is_url(location):
        return LocalStore(Path(normalize(location)))
    from meshloom.data.storage.remote import RemoteStore

    return RemoteStore(normalize(location), options)
