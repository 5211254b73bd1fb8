"""Finding out what a location holds."""

from pathlib import Path

from meshloom.data.errors import DataError, NotFoundError, OptionError
from meshloom.data.format.manifest import FORMAT, INDEX, parse_index, read_manifest
from meshloom.data.reading import corpora
from meshloom.data.reading.litdata import LitDataSource
from meshloom.data.reading.mds import MdsSource, is_mds_index
from meshloom.data.reading.native import NativeSource
from meshloom.data.reading.source import ShardSource
from meshloom.data.storage.store import FileInfo, LocalStore, Location, Options, Store, open_store
from meshloom.data.urls import public_url


def is_dataset(location: Location, storage_options: Options = None) -> bool:
    """Whether a folder or URL holds a published data set: ours, LitData's or Mosaic's."""
    store = open_store(location, storage_options)
    try:
        data = store.read_if_present(INDEX)
    except DataError:
        if Path(store.url).is_dir() or "://" in store.url:
            raise
        return False
    return data is not None and (is_index(data) or is_mds_index(data))


def is_index(data: bytes) -> bool:
    """Whether an index.json is ours or LitData's, even if damaged, and no file of the user's."""
    return FORMAT.encode() in data or b'"chunk_bytes"' in data


def open_source(
    location: Location,
    options: Options,
    block_size: int | None,
    allow_pickle: bool,
    token_dtype: str | None = None,
) -> tuple[Store, ShardSource]:
    """Read the list of a data set's shards."""
    store = open_store(location, options)
    names_files = store.url.lower().endswith((".parquet", "*")) or corpora.is_file_name(store.url)
    names_files = names_files and not Path(store.url).is_dir()
    data = None if names_files else store.read_if_present(INDEX)
    if data is None:
        return _without_index(store.address, options, block_size, token_dtype)
    if is_mds_index(data) and not is_index(data):
        return store, MdsSource(parse_index(data, store.url), store, block_size)
    index, data = parse_index(data, store.url), None
    if "chunks" not in index:
        if not {"format", "checksum"} & index.keys():
            raise DataError(
                f"{store.url}/{INDEX} was not written by meshloom, LitData or MDSWriter."
            )
        folder = store.path if isinstance(store, LocalStore) else None
        return store, NativeSource(
            *read_manifest(index, store.url), folder, block_size, allow_pickle
        )
    config = index.get("config")
    if isinstance(config, dict) and config.get("item_loader") == "ParquetLoader":
        return _parquet(store, [store.stat(c["filename"]) for c in index["chunks"]], block_size)
    return store, LitDataSource(index, store.url, block_size, allow_pickle)


def _without_index(
    url: str, options: Options, block_size: int | None, token_dtype: str | None
) -> tuple[Store, ShardSource]:
    if found := corpora.candidate_files(url, options):
        store, files = found
        if tables := [file for file in files if _is_parquet(file.name)]:
            return _parquet(store, tables, block_size)
        if own := corpora.corpus_files(files):
            return store, corpora.open_corpus(store, own, options, block_size, token_dtype)
    raise NotFoundError(
        f"Found no data set at {public_url(url)}: no {INDEX} and no Parquet, tar or token files. "
        "Check the path, and that the write has finished."
    )


def _is_parquet(name: str) -> bool:
    """Spark and others keep unfinished work under names that start with a dot or an underscore."""
    hidden = any(part.startswith((".", "_")) for part in name.split("/"))
    return name.lower().endswith((".parquet", ".pq")) and not hidden


def _parquet(
    store: Store, files: list[FileInfo], block_size: int | None
) -> tuple[Store, ShardSource]:
    from meshloom.data.reading.parquet import ParquetSource

    if block_size:
        raise OptionError(f"block_size needs token shards, and {store.url} holds Parquet files.")
    return store, ParquetSource(store, files)
