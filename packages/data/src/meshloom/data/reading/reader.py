"""Random access to a data set."""

from collections.abc import Iterator
from operator import index as as_index, methodcaller
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from meshloom.data.errors import OptionError
from meshloom.data.format.large_cells import LARGE
from meshloom.data.format.rows import SampleColumns
from meshloom.data.format.values import pickle_refusal
from meshloom.data.order.shuffle import boundaries, run_of
from meshloom.data.reading.detect import open_source
from meshloom.data.reading.pool import ShardPool
from meshloom.data.reading.source import ShardSource
from meshloom.data.storage.cache import DownloadCache
from meshloom.data.storage.store import LocalStore, Location, Options, Store
from meshloom.data.storage.suffixes import TokenDtype

_WINDOW_BYTES = 1 << 30
_WINDOW_SHARDS = 256
_READ_BYTES = 1 << 26
_READ_ROWS = 1 << 14


class ShardReader:
    """Random access to the samples of a shard folder, or of another library's data set.

    Args:
        input_dir: A path or a URL.
        cache_dir: The folder for downloaded shards.
        max_cache_size: That folder's limit, as a size or as a fraction of the free disk space.
        storage_options: Settings for the object store, in obstore's or boto3's spelling.
        block_size: If given, each sample is a block of tokens, `[block_size]`.
        allow_pickle: Whether to load pickled values, which can run code.
        token_dtype: The type of the ids in a flat .bin file. By default the ids show it.
    """

    def __init__(
        self,
        input_dir: Location,
        cache_dir: Location | None = None,
        max_cache_size: int | float | str | None = None,
        storage_options: Options = None,
        *,
        block_size: int | None = None,
        allow_pickle: bool = False,
        token_dtype: TokenDtype | None = None,
    ) -> None:
        if block_size is not None and block_size < 1:
            raise OptionError(f"block_size={block_size} must be at least 1.")
        if token_dtype not in (None, *get_args(TokenDtype)):
            raise OptionError(f"token_dtype={token_dtype!r} is none of {get_args(TokenDtype)}.")
        store, source = open_source(
            input_dir, storage_options, block_size, allow_pickle, token_dtype
        )
        if source.pickled and not allow_pickle:
            raise pickle_refusal(store.url)
        self._attach(store, source, cache_dir, max_cache_size)

    @classmethod
    def _of(cls, store: Store, source: ShardSource) -> Self:
        """Return the reader of a source that is open already."""
        reader = cls.__new__(cls)
        reader._attach(store, source, None, None)
        return reader

    def _attach(
        self,
        store: Store,
        source: ShardSource,
        cache_dir: Location | None,
        max_cache_size: int | float | str | None,
    ) -> None:
        self._source = source
        self.url, self.shard_rows, self.aligned = store.url, source.rows, source.aligned
        self._name = store.url
        """For a row's origin: the files that were named, where `url` is only their folder."""
        self.kind = source.kind
        """The format: "meshloom", "litdata", "parquet", "mds", "webdataset" or "tokens"."""
        self.fingerprint = source.fingerprint
        """Identifies the content, wherever it is stored."""
        self.metadata = source.metadata
        self._starts = boundaries(source.rows)
        fitting = _WINDOW_BYTES * len(source.rows) // max(source.raw_bytes, 1)
        self.window = 1 if source.aligned else min(max(fitting, 2), _WINDOW_SHARDS)
        """How many shards are shuffled together: about 1 GB of them."""
        # Our own large cells are not held in memory between a read and their batch.
        large = source.kind == "meshloom" and source.raw_bytes >= LARGE * len(self)
        read_bytes = _READ_BYTES * (4 if large else 1)
        self.rows_per_read = min(read_bytes * len(self) // (source.raw_bytes + 1) + 1, _READ_ROWS)
        """How many rows to read at once, to spread a read's fixed cost for each shard."""
        cache = None if isinstance(store, LocalStore) else DownloadCache(cache_dir, max_cache_size)
        self.pool = ShardPool(store, source, cache, self.window + 1)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        index = as_index(index)
        return self.read([index + len(self) if -len(self) <= index < 0 else index])[0]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), self.rows_per_read):
            yield from self.read(np.arange(start, min(start + self.rows_per_read, len(self))))

    def read(self, indices: ArrayLike) -> list[Any]:
        """Return the samples at these indices. One large read is far faster than many small."""
        return self._read_columns(indices).samples()

    def _read_columns(self, indices: ArrayLike) -> SampleColumns:
        """Like `read`, but leave the samples as undecoded columns."""
        wanted = np.asarray(indices, np.int64).reshape(-1)
        if not wanted.size:
            return SampleColumns.of([])
        if wanted.min() < 0 or wanted.max() >= len(self):
            outside = wanted.min() if wanted.min() < 0 else wanted.max()
            raise IndexError(f"Index {outside} is out of range for {len(self)} samples.")
        shards = run_of(self._starts, wanted)
        rows = wanted - self._starts[shards]
        # NumPy sorts 16-bit keys in linear time.
        keys = shards.astype(np.uint16) if len(self.shard_rows) <= 2**16 else shards
        grouped = np.argsort(keys, kind="stable")
        groups = np.split(grouped, np.flatnonzero(np.diff(shards[grouped])) + 1)
        # Open shards go first, and then the order of need, so that none is closed before its turn.
        groups.sort(key=lambda group: (not self.pool.is_open(shards[group[0]]), group[0]))
        numbers = [int(shards[group[0]]) for group in groups]
        self.pool.prepare(numbers)
        parts: list[SampleColumns] = [
            self.pool.use(number, methodcaller("take", rows[group]))
            for number, group in zip(numbers, groups, strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        places = np.empty_like(grouped)
        places[np.concatenate(groups)] = np.arange(len(wanted))
        return SampleColumns.join(parts, places)
