"""`StreamingDataset`: one data set on a disk or in a bucket."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import index as as_index
from typing import Any, Self, TypeVar

import numpy as np

from meshloom.data.errors import OptionError
from meshloom.data.format.rows import SampleColumns
from meshloom.data.litdata_options import check_litdata_options, token_loader
from meshloom.data.order.permutation import Indices
from meshloom.data.order.selection import Selection
from meshloom.data.order.shuffle import ShuffleOrder
from meshloom.data.reading.reader import ShardReader
from meshloom.data.storage.store import Location, Options
from meshloom.data.storage.suffixes import TokenDtype
from meshloom.data.streaming.base import Stream
from meshloom.data.streaming.cursor import Cursor
from meshloom.data.streaming.epoch_reader import EpochReader

Transform = Callable[[Any], Any]
D = TypeVar("D", bound="StreamingDataset")

_DENSE = 8
"""A rank that reads at least one sample in this many checks whole shards in the background."""
_IGNORED = ("index_path", "num_canonical_nodes", "batch_decode", "item_shuffle_window")
_REFUSED = ("serializers", "encryption", "window_direct_io")


class StreamingDataset(Stream):
    """An iterable data set over a shard folder, or over LitData, Parquet, MDS, tar or token files.

    The order depends only on the data, `seed`, `shuffle_window` and the epoch. The arguments for
    storage are those of `ShardReader`.

    Args:
        input_dir: A path or a URL.
        item_loader: `TokensLoader(n)` reads 1-D samples as blocks of `n` tokens.
        shuffle: Whether each epoch shuffles the shards, and the samples in each window of shards.
        drop_last: Whether to leave out the last, partial step. By default only with several ranks.
        subsample: The fraction of the samples to keep. Above 1, samples repeat.
        transform: A function of a sample, or a list of them. It may also be set later, or be a
            subclass's method.
        shuffle_window: The number of shards shuffled together, by default about 1 GB of them.
    """

    def __init__(
        self,
        input_dir: Location,
        cache_dir: Location | None = None,
        item_loader: Any = None,
        shuffle: bool = False,
        drop_last: bool | None = None,
        seed: int = 42,
        *,
        max_cache_size: int | float | str | None = None,
        subsample: float = 1.0,
        transform: Transform | Sequence[Transform] | None = None,
        storage_options: Options = None,
        session_options: Options = None,
        max_pre_download: int = 2,
        force_override_state_dict: bool = False,
        shuffle_window: int | None = None,
        allow_pickle: bool = False,
        token_dtype: TokenDtype | None = None,
        **litdata_options: Any,
    ) -> None:
        check_litdata_options(litdata_options, _IGNORED, _REFUSED)
        _check_arguments(shuffle, subsample, shuffle_window, transform)
        super().__init__(drop_last, force_override_state_dict)
        tokens = token_loader(item_loader)
        self._reader = ShardReader(
            input_dir,
            cache_dir,
            max_cache_size,
            {**(session_options or {}), **(storage_options or {})},
            block_size=tokens.block_size if tokens else None,
            allow_pickle=allow_pickle,
            token_dtype=token_dtype,
        )
        self.input_dir, self.shuffle, self.seed = self._reader.url, shuffle, seed
        self.max_pre_download = max_pre_download
        self.shuffle_window = shuffle_window or self._reader.window
        if transform is not None:
            self.transform = transform
        self._repeats = max(float(subsample), 1.0)
        self._selection = Selection.whole(self._reader.shard_rows)
        if subsample < 1:
            (self._selection,) = self._split([subsample], seed if shuffle else None)
        self._decoded: tuple[int, Any] | None = None

    def set_shuffle(self, shuffle: bool) -> None:
        self.shuffle = shuffle

    def __getitem__(self, index: int | slice) -> Any:
        """Return a transformed sample by its unshuffled index, or a list of them for a slice."""
        if self._decoded is not None and self._decoded[0] == index:
            (_, sample), self._decoded = self._decoded, None
            return self._transformed([sample])[0]
        everything = range(self._size)
        if isinstance(index, slice):
            return self._transformed(self._read(np.array(everything[index], np.int64)).samples())
        if not -self._size <= as_index(index) < self._size:
            raise IndexError(f"Index {index} is out of range for {self._size} samples.")
        return self._transformed(self._read(np.array([everything[index]])).samples())[0]

    def train_test_split(
        self, splits: Sequence[float], seed: int = 42, shuffle: bool = True
    ) -> list[Self]:
        """Return disjoint data sets with these fractions of the samples, each rounded down."""
        if not all(0 <= split <= 1 for split in splits) or sum(splits) > 1 + 1e-9:
            raise OptionError(f"Splits must be fractions that add up to 1 or less. Found {splits}.")
        parts = []
        for selection in self._split(splits, seed if shuffle else None):
            part = copy.copy(self)
            part._reader = copy.copy(self._reader)
            part._reader.pool = copy.copy(self._reader.pool)
            part._selection, part._cursor, part._resuming = selection, Cursor(), False
            part.current_epoch = 1
            parts.append(part)
        return parts

    @property
    def _size(self) -> int:
        return _share(len(self._selection), self._repeats)

    def _split(self, fractions: Sequence[float], seed: int | None) -> list[Selection]:
        counts = [_share(len(self._selection), fraction) for fraction in fractions]
        return self._selection.split(counts, seed, self.shuffle_window)

    def _read(self, indices: Indices) -> SampleColumns:
        within = indices % max(len(self._selection), 1)
        return self._reader._read_columns(self._selection.locate(within))

    def _transforms(self) -> Sequence[Transform]:
        transform = getattr(self, "transform", None)
        if transform is None:
            return ()
        return transform if isinstance(transform, list | tuple) else [transform]

    def _transformed(self, samples: list[Any]) -> list[Any]:
        transforms, results = self._transforms(), []
        if not transforms:
            return samples
        for sample in samples:
            for transform in transforms:
                sample = transform(sample)
            results.append(sample)
        return results

    @property
    def _custom_getitem(self) -> bool:
        return type(self).__getitem__ is not StreamingDataset.__getitem__

    def _epoch_reader(self, cursor: Cursor, cycle: bool = False) -> EpochReader:
        return _ShardEpochReader(self, cursor.epoch, cycle)

    def _plain_rows(self, fetched: _Fetched) -> SampleColumns | None:
        return None if self._custom_getitem or self._transforms() else fetched.rows

    def _decode(self, fetched: _Fetched) -> list[Any]:
        samples = fetched.rows.samples()
        if not self._custom_getitem:
            return self._transformed(samples)
        # The subclass calls super().__getitem__, which then finds the sample already read.
        results = []
        for index, sample in zip(fetched.indices.tolist(), samples, strict=True):
            self._decoded = index, sample
            results.append(self[index])
        self._decoded = None
        return results

    def _identity(self) -> Any:
        order = [int(self.seed), self.shuffle_window] if self.shuffle else None
        return [self._reader.fingerprint, self._selection.recipe, self._repeats, order]


def train_test_split(
    streaming_dataset: D, splits: Sequence[float], seed: int = 42, shuffle: bool = True
) -> list[D]:
    """Return disjoint data sets with these fractions of the samples, each rounded down."""
    return streaming_dataset.train_test_split(splits, seed, shuffle)


@dataclass(slots=True)
class _Fetched:
    indices: Indices
    rows: SampleColumns

    def __getitem__(self, span: slice) -> _Fetched:
        return _Fetched(self.indices[span], self.rows[span])


class _ShardEpochReader(EpochReader):
    def __init__(self, dataset: StreamingDataset, epoch: int, cycle: bool) -> None:
        reader, window = dataset._reader, dataset.shuffle_window
        self._dataset, self._pool, self._shards = dataset, reader.pool, dataset._selection.shards
        sizes = dataset._selection.sizes
        self._order = ShuffleOrder(sizes, dataset.seed, dataset.shuffle, window, reader.aligned)
        # An epoch that repeats the samples shuffles them anew for each repeat.
        self._first_pass = (epoch - 1) * math.ceil(dataset._repeats)
        self._needed, self._reads = window if dataset.shuffle else 1, 0
        self._closed = False
        self.length = None if cycle else dataset._size
        self.rows_per_read = min(reader.rows_per_read, 4 * dataset._size + 1)

    def fetch(self, positions: Indices) -> _Fetched:
        if not positions.size:
            return _Fetched(positions, SampleColumns.of([]))
        indices = self._order.cycled(positions, self._first_pass)
        if not self._reads:
            self._pool.focus(self._needed)
        fetched = _Fetched(indices, self._dataset._read(indices))
        if not self._closed:
            self._look_ahead(positions)
        return fetched

    def _look_ahead(self, positions: Indices) -> None:
        passes, position = divmod(int(positions[-1]), len(self._order))
        upcoming = self._order.shards_after(self._first_pass + passes, position)
        ahead = max(self._needed, self._dataset.max_pre_download)
        # Not before a few reads, so that a peek or a resume stays cheap; nor among many ranks.
        self._reads += 1
        dense = _DENSE * len(positions) > positions[-1] - positions[0]
        self._pool.prefetch(self._shards[upcoming[:ahead]].tolist(), dense and self._reads > 2)

    def close(self) -> None:
        self._closed = True
        self._pool.focus(None)


def _share(count: int, fraction: float) -> int:
    """Round down, but not because 0.29 is stored as 0.28999..."""
    return int(count * fraction * (1 + 1e-15))


def _check_arguments(shuffle: Any, subsample: Any, window: int | None, transform: Any) -> None:
    if not isinstance(shuffle, bool | np.bool_):
        raise OptionError(f"shuffle must be True or False. Found {shuffle!r}.")
    if not isinstance(subsample, int | float) or not 0 < subsample < math.inf:
        raise OptionError(f"subsample must be a number above 0. Found {subsample!r}.")
    if window is not None and (not isinstance(window, int) or window < 1):
        raise OptionError(f"shuffle_window must be a number of shards. Found {window!r}.")
    for item in transform if isinstance(transform, list | tuple) else [transform]:
        if transform is not None and not callable(item):
            raise OptionError(f"A transform must be callable. Found {item!r}.")
