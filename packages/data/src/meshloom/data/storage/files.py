"""Single files behind URLs: finding and downloading them."""

import functools
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock

from meshloom.data.errors import DataError, OptionError
from meshloom.data.format.manifest import digest
from meshloom.data.storage.cache import download_folder
from meshloom.data.storage.cleanup import prune_files
from meshloom.data.storage.holds import hold
from meshloom.data.storage.paths import WILDCARD
from meshloom.data.storage.remote import RemoteStore
from meshloom.data.storage.store import FileInfo, Location, Options, Store, normalize, open_store
from meshloom.data.urls import public_url


def find_files(location: Location, options: Options) -> tuple[Store, list[FileInfo]]:
    """Return the files of a folder, the matches of a glob, or one file, with their store."""
    text = normalize(location)
    if text.startswith("http"):
        return _single(text, options)
    if (wildcard := WILDCARD.search(text)) and not Path(text).exists():
        cut = text.rindex("/", 0, wildcard.start())
        store, pattern = open_store(text[:cut] or "/", options), text[cut + 1 :].split("/")
        return store, [e for e in store.entries() if _matches(e.name.split("/"), pattern)]
    store = open_store(text, options)
    entries = [entry for entry in store.entries() if entry.name]
    if entries or Path(text).is_dir() or ("://" in text and text.count("/") == 2):
        return store, entries
    return _single(text, options)


def list_files(location: Location, storage_options: Options = None) -> list[str]:
    """Return the sorted addresses of a folder's files, a glob's matches or one file."""
    store, entries = find_files(location, storage_options)
    return [f"{store.address}/{entry.name}" for entry in entries]


def fetch_file(
    url: Location, cache_dir: Location | None = None, storage_options: Options = None
) -> Path:
    """Return a local copy of a file under its own name, downloading it only if it has changed.

    The copy stays until this process ends. After that, other downloads may take its room.
    """
    return fetch_files([url], cache_dir, storage_options)[0]


def fetch_files(
    urls: Iterable[Location], cache_dir: Location | None = None, storage_options: Options = None
) -> list[Path]:
    """As `fetch_file`. None of the files has to make room for another of them."""
    root, found = download_folder(cache_dir) / "files", []
    stores: dict[str, Store] = {}  # One client for each folder: an idle one keeps its connection.
    try:
        for url in urls:
            store, (entry,) = _single(normalize(url), storage_options)
            store = stores.setdefault(store.address, store)
            found.append((store, entry.name, folder := root / digest([store.url, entry])))
            if isinstance(store, RemoteStore):
                hold(folder)
        return [_local_copy(*file) for file in found]
    except DataError:
        raise
    except OSError as error:
        raise DataError(
            f"Cannot keep downloads in {root}: {error.strerror or error}. "
            "Set MESHLOOM_CACHE, or cache_dir, to a folder that can be written and has room."
        ) from None


def _local_copy(store: Store, name: str, folder: Path) -> Path:
    if not isinstance(store, RemoteStore):
        return Path(store.url, name)
    path, partial = folder / Path(name).name, folder / ".partial"
    with FileLock(folder / ".lock"):
        if not path.exists():
            _prune_once(folder.parent)
            partial.touch()
            store.download(name, partial)
            partial.replace(path)
    return path


@functools.cache
def _prune_once(folder: Path) -> None:
    """Pruning lists every file, which is too slow for each of a data set's thousands."""
    prune_files(folder)


def _single(text: str, options: Options) -> tuple[Store, list[FileInfo]]:
    if "://" in text and text.count("/") == 2:
        raise OptionError(f"{public_url(text)} names no file.")
    address, mark, query = text.partition("?") if text.startswith("http") else (text, "", "")
    if mark and query:
        raise OptionError(
            f"{public_url(text)} has a query string, which is not supported. Download it."
        )
    folder, _, name = address.rpartition("/")
    store = open_store(folder or "/", options)
    name = unquote(name) if text.startswith("http") else name
    return store, [store.stat(name)._replace(name=name)]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        deeper = len(parts) == len(pattern) == 1 or _matches(parts[1:], pattern)
        return deeper or _matches(parts, pattern[1:])
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
