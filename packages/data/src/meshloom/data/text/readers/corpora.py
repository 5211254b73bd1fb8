"""Opens the tar files or the token files that a source of the recipe means."""

from meshloom.data.errors import DataError
from meshloom.data.reading import corpora
from meshloom.data.reading.reader import ShardReader
from meshloom.data.reading.token_files import is_token_file
from meshloom.data.storage.paths import path_kind
from meshloom.data.storage.suffixes import TARS
from meshloom.data.text.options import TextOptions
from meshloom.data.text.readers.files import Split, files_of_split
from meshloom.data.urls import public_url


def names_corpus(location: str) -> bool:
    """Whether a source names tar or token files, with their suffix or as Megatron's bare path."""
    is_bare = "://" not in location and not path_kind(location) and path_kind(f"{location}.idx")
    return bool(is_bare) or public_url(location).endswith(corpora.SUFFIXES)


def corpus_reader(
    location: str, options: TextOptions, split: Split, notes: list[str]
) -> ShardReader | None:
    """Open the files that `names_corpus` accepts, or a folder's. None if they are no corpus."""
    url = public_url(location)
    if options.format or url.startswith("hf://"):
        return None
    store, found = corpora.candidate_files(location, None) or (None, [])
    names = [file.name for file in found]
    if not store or not (files := corpora.corpus_files(found)):
        return None
    if not names_corpus(location):
        chosen = set(files_of_split(url, names, split, notes, [file.name for file in files]))
        files = [file for file in files if file.name in chosen]
    if files[0].name.endswith(TARS):
        reader = ShardReader._of(store, corpora.open_corpus(store, files, None, None, None))
        reader._name = url
        return reader
    if not (options.token_dtype or is_token_file(store, files[0])):
        return None
    if options.pairs:
        raise DataError(f"{url} holds a stream of token ids, and the objective needs pairs.")
    length, dtype = options.max_length, options.token_dtype
    return ShardReader._of(
        store, corpora.open_corpus(store, files, None, length, dtype, whole=True)
    )
