"""The seekable order, the mixture, and how steps are dealt to ranks."""

import itertools
from collections import Counter

import numpy as np
import pytest

from meshloom.data import DataError
from meshloom.data.order.mixture import Mixture
from meshloom.data.order.sampler import RankSampler
from meshloom.data.order.shuffle import ShuffleOrder
from meshloom.data.order.topology import Topology


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_is_a_permutation_and_can_be_entered_anywhere(seed):
    rng = np.random.default_rng(seed)
    sizes = [1, *rng.integers(0, 60, rng.integers(0, 12))]
    order = ShuffleOrder(sizes, seed, window=int(rng.integers(1, 6)), aligned=seed % 3 == 0)
    whole = order.indices(3, range(len(order)))
    assert sorted(whole) == list(range(sum(sizes)))
    picks = rng.integers(0, len(order), 9)
    assert order.cycled(picks + 3 * len(order)).tolist() == whole[picks].tolist()


def test_orders_never_change():
    """Saved positions mean these samples, in every release."""
    assert ShuffleOrder(10**12, seed=1).indices(2, [0, 10**9]).tolist() == [
        756768964551,
        274748642003,
    ]
    assert ShuffleOrder([3, 4, 2, 3], seed=1, window=2).indices(0, range(12)).tolist() == [
        3,
        2,
        5,
        6,
        1,
        0,
        4,
        7,
        11,
        8,
        9,
        10,
    ]
    located = Mixture([3, 2, 1], seed=1).locate(range(10**9, 10**9 + 4))
    assert [part.tolist() for part in located] == [
        [1, 1, 2, 1],
        [333333332, 333333333, 166666661, 333333334],
    ]


def test_all_small_permutations_are_about_equally_likely():
    order = ShuffleOrder(4)
    counts = Counter(tuple(order.indices(epoch, range(4))) for epoch in range(1200))
    chi_squared = sum((count - 50) ** 2 / 50 for count in counts.values())
    assert len(counts) == 24
    assert chi_squared < 49.7  # The 99.9th percentile with 23 degrees of freedom.


def test_a_large_shuffle_has_no_structure():
    size = 100_000
    first, second = (ShuffleOrder(size).indices(epoch, range(size)) for epoch in (0, 1))
    for a, b in [(first, np.arange(size)), (first, second), (first[1:], first[:-1])]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.015
    assert len(np.unique(np.diff(first) % size)) > 0.62 * size  # 1 - 1/e if random


def test_a_window_finishes_its_shards_before_the_next_begins():
    order = ShuffleOrder([10] * 12, window=4)
    shards = (order.indices(0, range(120)) // 10).reshape(3, 40)
    assert [len(set(window)) for window in shards] == [4, 4, 4]
    assert set(order.shards_after(0, 39)[:4]) == set(shards[1])
    assert ShuffleOrder([10] * 3, shuffle=False).shards_after(0, 10).tolist() == [2]
    with pytest.raises(IndexError):
        order.indices(0, [120])


@pytest.mark.parametrize("seed", range(12))
def test_a_mixture_draws_each_source_in_order(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 2500, rng.integers(1, 6))
    changes = {int(rng.integers(1, 3000)): list(rng.random(len(sizes)))}
    weights = [1, *rng.integers(0, 4, len(sizes) - 1)]
    endless = Mixture(weights, seed, changes)
    for exhausted in ("stop", "drop"):
        mixture = Mixture(weights, seed, changes, list(sizes), exhausted)
        sources, offsets = mixture.locate(range(mixture.length))
        counts = np.bincount(sources, minlength=len(sizes))
        for source, count in enumerate(counts):
            assert offsets[sources == source].tolist() == list(range(count))
        middle = mixture.length // 2
        expected = np.bincount(sources[:middle], minlength=len(sizes))
        assert mixture.counts(middle).tolist() == expected.tolist()
        if exhausted == "drop":
            assert counts.tolist() == sizes.tolist()
        else:
            (ended,), (offset,) = endless.locate([mixture.length])
            assert offset == sizes[ended]
            assert (counts <= sizes).all()
        with pytest.raises(IndexError):
            mixture.locate([mixture.length])


def test_a_mixture_keeps_its_weights_at_any_distance():
    mixture = Mixture([0.7, 0.3, 0], changes={10**9: [0, 1, 1]})
    assert np.abs(mixture.counts(10**9) - [7e8, 3e8, 0]).max() < 50
    assert np.abs(mixture.counts(3 * 10**9) - [7e8, 13e8, 1e9]).max() < 100
    assert mixture.length is None


@pytest.mark.parametrize(
    "changes", [{5: [1]}, {5: [0, 0]}, {5: [-1, 2]}, {5: [float("nan"), 1]}, {-1: [1, 1]}]
)
def test_bad_weights(changes):
    with pytest.raises(DataError, match=r"[Ww]eights"):
        Mixture([1, 1], changes=changes)


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_take_as_many_steps_and_share_out_every_position(drop_last):
    for ranks, batch, length in itertools.product(range(1, 5), range(1, 5), range(40)):
        dealers = [RankSampler(Topology(rank, ranks), batch, drop_last) for rank in range(ranks)]
        steps = [list(d.steps(0, lambda p, n=length: min(p, n))) for d in dealers]
        order = [p for step in zip(*steps, strict=True) for s in step for p in range(*s[:2])]
        assert order == list(range(length - drop_last * (length % (ranks * batch))))
        for sampler, own in zip(dealers, steps, strict=True):
            sizes = [step.stop - step.start for step in own]
            assert sampler.count(length) == (len(own), sum(sizes))
            assert all(size <= max(batch, 2) and (size or length < ranks) for size in sizes)
            assert [step.last for step in own] == [step is own[-1] for step in own]
