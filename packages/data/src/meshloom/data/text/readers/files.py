"""Turns a path, glob, folder or URL into the local files that it means."""

import difflib
import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from meshloom.data.errors import DataError
from meshloom.data.format.manifest import INDEX, SHARD_NAME
from meshloom.data.reading.detect import is_dataset
from meshloom.data.storage.data_files import data_files, is_visible
from meshloom.data.storage.paths import WILDCARD, expand_user, path_kind
from meshloom.data.storage.store import files_under
from meshloom.data.storage.suffixes import format_of_name
from meshloom.data.urls import public_url

Split = Literal["train", "eval"]

_SPLITS = {
    name: re.compile(rf"(^|[/._ -])({words})([/._ -]|\d|$)", re.IGNORECASE)
    for name, words in (
        ("train", "train|training"),
        ("validation", "validation|valid|val|dev|eval"),
        ("test", "test|testing"),
    )
}


class NoDataFilesError(DataError):
    """A folder has no file in one of the formats of rows and text."""


@dataclass(frozen=True)
class DataFile:
    """A data file on the local disk, downloaded if its source is remote."""

    name: str
    """As the user would write it, but for any password."""
    path: Path


def find_data_files(location: str, split: Split, notes: list[str]) -> list[DataFile]:
    """Return the files of `location`, in order. Files that are passed over go into `notes`."""
    if location.startswith("hf://"):
        from meshloom.data.text.readers.hub import hub_files

        return hub_files(location, split, notes)
    if "://" in location:
        return _remote(location, split, notes)
    path = expand_user(location)
    if path_kind(path) == "file":
        return [DataFile(location, path)]
    if path_kind(path) == "folder":
        chosen = files_of_split(location, files_under(path), split, notes)
        return [DataFile(str(Path(location, name)), path / name) for name in chosen]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (the pattern may be absolute)
    names = sorted(name for name in matches if Path(name).is_file())
    if files := [DataFile(name, Path(name)) for name in names if not _is_in_shard_folder(name)]:
        return files
    raise DataError(_why_missing(location, path, split))


def files_of_split(
    folder: str, names: Sequence[str], split: Split, notes: list[str], data: list[str] | None = None
) -> list[str]:
    """Return which of a folder's files, or of those in `data`, hold the data of `split`."""
    visible = [name for name in names if is_visible(name) and not (data and name.endswith(".idx"))]
    data = data or data_files(names)
    if not data:
        raise NoDataFilesError(
            f"{folder} has no data files. Name the files themselves, or a glob such as "
            f"{folder.rstrip('/')}/*.jsonl."
        )
    groups = {key: [n for n in data if pattern.search(n)] for key, pattern in _SPLITS.items()}
    held_out = groups["validation"] or groups["test"]
    if groups["train"] and held_out:
        data = groups["train"] if split == "train" else held_out
    elif split == "train" and 0 < len(held_out) < len(data):
        if rows := [name for name in held_out if format_of_name(name) != "text"]:
            raise DataError(
                f"{rows[0]} in {folder} is named as held-out data, and no file there as training "
                "data. Put `train` into the others' names, or name the files in data.train."
            )
        # Among documents, dev.md or test.txt is as likely to be one more of them.
        notes.append(
            f"{held_out[0]} in {folder} is named as held-out data, and is trained on with the "
            "rest. To leave it out, name the files to train on."
        )
    if others := sorted(set(visible) - set(data)):
        listed = ", ".join(others[:5]) + ", ..." * (len(others) > 5)
        notes.append(
            f"For data.{split}, {len(others)} of the files in {folder} were passed over, as "
            f"another split, unfinished, shards or no known format: {listed}."
        )
    return data


def _is_in_shard_folder(name: str) -> bool:
    path = Path(name)
    is_index = path.name == INDEX and is_dataset(path.parent)
    return is_index or bool(SHARD_NAME.fullmatch(path.name))


def _remote(url: str, split: Split, notes: list[str]) -> list[DataFile]:
    from meshloom.data.storage.files import fetch_files, list_files

    urls = list_files(url)
    if not urls:
        raise DataError(
            f"data.{split} is {public_url(url)}, where there are no files. Check the address."
        )
    folder = url.rstrip("/") + "/"
    if not WILDCARD.search(url) and all(name.startswith(folder) for name in urls):
        names = files_of_split(
            public_url(url), [name.removeprefix(folder) for name in urls], split, notes
        )
        urls = [folder + name for name in names]
    return list(map(DataFile, map(public_url, urls), fetch_files(urls)))


def _why_missing(location: str, path: Path, split: Split) -> str:
    start = f"data.{split} is {location[:300]!r}, which"
    if path_kind(path):
        return f"{start} is a pipe or a device. Save its content as a file."
    if WILDCARD.search(location):
        return f"{start} matches no file. Check the pattern; it starts from {Path.cwd()}."
    siblings = [file.name for file in path.parent.glob("*")] if len(location) < 300 else []
    if close := difflib.get_close_matches(path.name, siblings, n=1):
        return f"{start} does not exist. Did you mean {str(path.with_name(close[0]))!r}?"
    if re.fullmatch(r"\w[\w.-]*/\w[\w-]*", location) and not PurePosixPath(location).suffix:
        return f"{start} does not exist. For a data set on the Hub, write hf://datasets/{location}."
    return f"{start} does not exist. Check the path; it starts from {Path.cwd()}."
