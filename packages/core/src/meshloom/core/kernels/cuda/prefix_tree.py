"""Which keys each query sees, and which queries see each key, as indices on the device."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from meshloom.core import api


@dataclass(frozen=True)
class PrefixTree:
    """The indices by which attention reads a shared prefix's keys where they lie."""

    spans: Tensor
    """[sequences, 6]: the first query's token, the number of queries, the prefix's length, the
    start in `key_rows`, the start in `readers`, and the number of readers."""
    key_rows: Tensor
    """The tokens that are each sequence's keys, one sequence after another."""
    readers: Tensor
    """[readers, 3]. A sequence's readers are its own queries, and then those of the sequences that
    share some of its tokens. Each has its token, its position, and the position up to which its own
    keys are that sequence's."""
    longest: int
    """The most queries in one sequence."""


_BUILT: WeakKeyDictionary[api.PackedSequences, PrefixTree] = WeakKeyDictionary()


def prefix_tree(sequences: api.PackedSequences) -> PrefixTree:
    """Built once for all layers."""
    if sequences not in _BUILT:
        _BUILT[sequences] = _build(sequences)
    return _BUILT[sequences]


def _build(sequences: api.PackedSequences) -> PrefixTree:
    queries, keys = np.array(sequences.queries), np.array(sequences.keys)
    starts, prefixes = queries.cumsum() - queries, keys - queries

    def reading(reader: int, reach: int) -> np.ndarray:
        own = np.arange(queries[reader])
        return np.stack([starts[reader] + own, prefixes[reader] + own, 0 * own + reach], axis=1)

    by_owner = [[reading(index, length)] for index, length in enumerate(keys)]
    for reader in np.flatnonzero(prefixes).tolist():
        owners = starts.searchsorted(sequences.key_rows[reader][: prefixes[reader]], "right") - 1
        for last in np.flatnonzero(np.diff(owners, append=-1)).tolist():
            by_owner[owners[last]].append(reading(reader, last + 1))
    counts = np.array([sum(map(len, runs)) for runs in by_owner])
    spans = starts, queries, prefixes, keys.cumsum() - keys, counts.cumsum() - counts, counts
    readers = np.concatenate([run for runs in by_owner for run in runs])
    tables = np.stack(spans, axis=1), np.concatenate(sequences.key_rows), readers
    spans_there, key_rows, readers_there = map(sequences.upload, tables)
    return PrefixTree(spans_there, key_rows, readers_there, int(queries.max()))
