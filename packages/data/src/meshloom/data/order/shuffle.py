"""The global order of one data set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from meshloom.data.order.permutation import Indices, derive_key, permute, shuffled_range, subkeys


def boundaries(counts: ArrayLike) -> Indices:
    """Return where each run of `counts` items starts, followed by the total."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def run_of(starts: Indices, positions: Indices) -> Indices:
    """Return the run that holds each position, given the runs' `boundaries`."""
    return np.searchsorted(starts, positions, side="right") - 1


class _EpochShuffle(NamedTuple):
    epoch: int
    shards: Indices
    shard_starts: Indices
    window_starts: Indices


class ShuffleOrder:
    """Maps (epoch, position) to an index, in time that does not grow with the position.

    `sizes` is the number of samples, or of each shard's samples. An epoch shuffles the shards, cuts
    them into windows of at most `window` shards (default: all), and shuffles each window's samples.
    With `aligned`, shards shorter than the longest come last, so that the others start at
    multiples of its length.
    """

    def __init__(
        self,
        sizes: int | Sequence[int] | Indices,
        seed: int = 0,
        shuffle: bool = True,
        window: int | None = None,
        aligned: bool = False,
    ) -> None:
        self._sizes = np.atleast_1d(np.asarray(sizes, np.int64))
        self._starts = boundaries(self._sizes)
        self._seed, self._shuffle, self._aligned = seed, shuffle, aligned
        count = len(self._sizes)
        windows = max(1, -(-count // window)) if window else 1
        self._cuts = np.arange(windows + 1) * count // windows
        self._last: _EpochShuffle | None = None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def indices(self, epoch: int, positions: ArrayLike) -> Indices:
        """Return the samples at these positions of an epoch."""
        wanted = np.asarray(positions, np.int64).reshape(-1)
        if wanted.size and not 0 <= wanted.min() <= wanted.max() < len(self):
            raise IndexError(f"Positions must be in range({len(self)}).")
        if not self._shuffle:
            return wanted
        shuffle = self._epoch_shuffle(epoch)
        window = run_of(shuffle.window_starts, wanted)
        start = shuffle.window_starts[window]
        keys = subkeys(derive_key("rows", self._seed, epoch), window)
        moved = start + permute(wanted - start, shuffle.window_starts[window + 1] - start, keys)
        slot = run_of(shuffle.shard_starts, moved)
        return self._starts[shuffle.shards[slot]] + moved - shuffle.shard_starts[slot]

    def cycled(self, positions: ArrayLike, first_epoch: int = 0) -> Indices:
        """Return the samples at these positions of one epoch after another."""
        epochs, offsets = np.divmod(np.asarray(positions, np.int64).reshape(-1), len(self))
        result = np.empty_like(offsets)
        for epoch in np.unique(epochs).tolist():
            chosen = epochs == epoch
            result[chosen] = self.indices(first_epoch + epoch, offsets[chosen])
        return result

    def shards_after(self, epoch: int, position: int) -> Indices:
        """Return the shards that the epoch first needs after `position`, soonest first."""
        if not self._shuffle:
            return np.arange(np.searchsorted(self._starts, position, "right"), len(self._sizes))
        shuffle = self._epoch_shuffle(epoch)
        window = int(np.searchsorted(shuffle.window_starts, position, "right"))
        return shuffle.shards[self._cuts[min(window, len(self._cuts) - 1)] :]

    def _epoch_shuffle(self, epoch: int) -> _EpochShuffle:
        shuffle = self._last
        if shuffle is None or shuffle.epoch != epoch:
            shards = shuffled_range(len(self._sizes), derive_key("shards", self._seed, epoch))
            if self._aligned:
                short = self._sizes[shards] < self._sizes.max(initial=0)
                shards = shards[np.argsort(short, kind="stable")]
            starts = boundaries(self._sizes[shards])
            shuffle = self._last = _EpochShuffle(epoch, shards, starts, starts[self._cuts])
        return shuffle
