"""Find the tokens that a sequence has in common, from its start, with another."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEAST_PREFIX = 8
LEAST_SAVING = 0.03
"""Below this share of the tokens, gathering the keys would cost more than it saves."""

Tokens = NDArray[np.integer]


@dataclass(frozen=True)
class SharedPrefix:
    """A sequence takes its first `length` tokens from another."""

    source: int
    length: int


def sort_key(tokens: Tokens) -> bytes:
    """Sorted by this, each sequence is next to the one with which it has most in common."""
    return np.asarray(tokens, np.int32).tobytes()


def find_shared_prefixes(sequences: Sequence[Tokens]) -> dict[int, SharedPrefix]:
    """By the borrower's index. A lender that also borrows comes before its borrower."""
    keys = list(map(sort_key, sequences))
    order, found = sorted(range(len(keys)), key=keys.__getitem__), dict[int, SharedPrefix]()
    for source, index in itertools.pairwise(order):
        if keys[source][: 4 * LEAST_PREFIX] == keys[index][: 4 * LEAST_PREFIX]:
            length = _common(sequences[source], sequences[index])
            found |= {index: SharedPrefix(source, length)} if length >= LEAST_PREFIX else {}
    return found


def is_worth_it(found: dict[int, SharedPrefix], tokens: int) -> bool:
    return bool(found) and sum(one.length for one in found.values()) >= LEAST_SAVING * tokens


def _common(first: Tokens, second: Tokens) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


def token_positions(
    lengths: Sequence[int], found: dict[int, SharedPrefix]
) -> list[NDArray[np.int64]]:
    """For each token of each sequence, its position when only the unborrowed ones are laid out."""
    places, start = [], 0
    for index, length in enumerate(lengths):
        skipped = found[index].length if index in found else 0
        places.append(np.arange(start - skipped, start := start + length - skipped))
    for index, borrowed in found.items():
        places[index][: borrowed.length] = places[borrowed.source][: borrowed.length]
    return places
