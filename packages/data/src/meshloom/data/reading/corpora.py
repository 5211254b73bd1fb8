"""Finding the corpora that have no index.json: WebDataset's tar files, and files of token ids."""

import re
from pathlib import PurePosixPath

from meshloom.data.errors import DataError, NotFoundError, OptionError
from meshloom.data.format.manifest import SHARD_NAME
from meshloom.data.reading.source import ShardSource
from meshloom.data.reading.tars import TarSource
from meshloom.data.reading.token_files import TokenFileSource, open_token_file
from meshloom.data.storage.files import find_files
from meshloom.data.storage.store import FileInfo, Location, Options, Store, normalize
from meshloom.data.storage.suffixes import TARS

SUFFIXES = (*TARS, ".bin", ".idx")
_RANGE = re.compile(r"(.*/)([^/]*)\{(\d{1,9})\.\.(\d{1,9})\}([^/]*)")
_MAX_RANGE = 1_000_000
# LitData's chunks, transformers' weights and what a trainer saves beside them.
_OTHER_BIN = re.compile(r"(chunk-\d+-\d+|pytorch_model|adapter_model|training_args)\b.*")


def is_file_name(url: str) -> bool:
    """Whether `url` ends as these files do. In a bucket, a shard folder may have such a name."""
    return url.endswith(SUFFIXES) and ("://" not in url or url.startswith("http"))


def candidate_files(location: Location, options: Options) -> tuple[Store, list[FileInfo]] | None:
    """Return the files that `location` means, or None if there are none.

    Beside what `find_files` takes, it may be WebDataset's `name-{000..099}.tar`, or Megatron's
    path without its suffix.
    """
    text = normalize(location)
    if found := _RANGE.fullmatch(text):
        folder, before, first, last, after = found.groups()
        if not 0 <= int(last) - int(first) < _MAX_RANGE:
            raise OptionError(
                f"{{{first}..{last}}} must count up, to at most {_MAX_RANGE:,} files."
            )
        names = [f"{before}{n:0{len(first)}}{after}" for n in range(int(first), int(last) + 1)]
        store = find_files(folder + names[0], options)[0]
        return store, [store.stat(name)._replace(name=name) for name in names]
    for address in [f"{text[:-4]}.bin"] if text.endswith(".idx") else [text, f"{text}.bin"]:
        try:
            return find_files(address, options)
        except (NotFoundError, OptionError):
            continue
    return None


def corpus_files(files: list[FileInfo]) -> list[FileInfo]:
    """Return the tar files or the token files among `files`."""

    def is_own(name: str) -> bool:
        path = PurePosixPath(name)
        is_hidden = any(part.startswith((".", "_")) for part in path.parts)
        return not (is_hidden or SHARD_NAME.fullmatch(path.name) or _OTHER_BIN.fullmatch(path.name))

    own = [file for file in files if is_own(file.name)]
    tars, bins = ([f for f in own if f.name.endswith(ending)] for ending in (TARS, ".bin"))
    if tars and bins:
        raise DataError(
            f"{tars[0].name} and {bins[0].name} are of different formats. Select files of one "
            "kind with a glob."
        )
    if orphans := {f.name[:-4] for f in own if f.name.endswith(".idx") and bins} - {
        file.name[:-4] for file in bins
    }:
        raise NotFoundError(f"{min(orphans)}.idx has no {min(orphans)}.bin beside it. Restore it.")
    return tars or bins


def open_corpus(
    store: Store,
    files: list[FileInfo],
    options: Options,
    block_size: int | None,
    token_dtype: str | None,
    whole: bool = False,
) -> ShardSource:
    """Open what `corpus_files` returned. `whole` keeps the last, short block of a token file."""
    if files[0].name.endswith(TARS):
        return TarSource(store, files, block_size)
    opened = [open_token_file(store, file, options, token_dtype) for file in files]
    return TokenFileSource(store, opened, block_size, whole)
