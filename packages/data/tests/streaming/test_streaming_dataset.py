"""`StreamingDataset` on its own."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch

from meshloom.data import (
    DataError,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
    train_test_split,
)
from meshloom.data.order.sampler import RankSampler
from meshloom.data.order.topology import Topology
from meshloom.data.streaming import base


def test_length_indexing_and_path_likes(write):
    folder = write(range(25))

    class PathLike:
        def __fspath__(self):
            return str(folder)

    for path in (folder, f"{folder}/", PathLike(), folder.as_uri(), f"local:{folder}"):
        dataset = StreamingDataset(path, cache_dir=folder / "cache", shuffle=True)
        assert (len(dataset), dataset[3], dataset[np.int64(-1)]) == (25, 3, 24)
    assert dataset[8:14:2] == [8, 10, 12]
    with pytest.raises(IndexError, match="25"):
        dataset[25]


def test_epochs_and_seeds(write):
    folder = write(range(50))
    dataset = StreamingDataset(folder, shuffle=True)
    assert {dataset.current_epoch for _ in dataset} == {1}
    assert dataset.current_epoch == 2
    second = list(dataset)
    first = list(StreamingDataset(folder, shuffle=True))
    assert sorted(first) == sorted(second) == list(StreamingDataset(folder)) == list(range(50))
    assert second != first != list(StreamingDataset(folder, shuffle=True, seed=1))
    dataset.set_epoch(1)
    assert [next(iter(dataset)), next(dataset)] == first[:2]
    assert list(pickle.loads(pickle.dumps(dataset))) == list(copy.deepcopy(dataset)) == first


def test_the_default_shuffle_is_a_real_one(write):
    loader = StreamingDataLoader(StreamingDataset(write(range(20_000), 1000), shuffle=True), 32)
    batches = torch.stack(list(loader))
    assert (batches.amax(1) - batches.amin(1)).min() > 10_000
    assert np.mean([len(set(batch)) for batch in (batches // 1000).tolist()]) > 15.5  # 16.1 ideally


class WithMethod(StreamingDataset):
    def transform(self, sample):
        return 2 * sample + 1


class WithGetitem(StreamingDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) + index + 1


class WithNext(StreamingDataset):
    def __next__(self):
        return 2 * super().__next__() + 1


def set_later(folder):
    dataset = StreamingDataset(folder)
    dataset.transform = lambda x: 2 * x + 1
    return dataset


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: StreamingDataset(folder, transform=lambda x: 2 * x + 1),
        lambda folder: StreamingDataset(folder, transform=[lambda x: 2 * x, lambda x: x + 1]),
        set_later,
        WithMethod,
        WithGetitem,
        WithNext,
    ],
)
def test_transforms(make, write, flat):
    dataset, expected = make(write(range(25))), list(range(1, 50, 2))
    assert list(iter(dataset)) == expected
    assert dataset[4] == 9 or make is WithNext
    for workers in (0, 2):
        assert flat(StreamingDataLoader(dataset, batch_size=4, num_workers=workers)) == expected


def test_a_subclass_may_filter_in_its_own_iter(write, flat):
    class Even(StreamingDataset):
        def __iter__(self):
            return (sample for sample in super().__iter__() if sample % 2 == 0)

    folder = write(range(48))
    whole = flat(StreamingDataLoader(Even(folder, shuffle=True), 3))
    assert sorted(whole) == list(range(0, 48, 2))
    loader = StreamingDataLoader(Even(folder, shuffle=True), 3, data_parallel=(0, 2))
    assert flat(itertools.islice(loader, 2)) == whole[:3] + whole[6:9]
    resumed = StreamingDataLoader(Even(folder, shuffle=True), 5)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == whole[12:]


def test_subsample(write):
    folder = write(range(100))
    assert list(StreamingDataset(folder, subsample=0.29)) == list(range(29))
    dataset = StreamingDataset(folder, subsample=0.3, shuffle=True)
    first, second = list(dataset), list(dataset)
    assert first != second
    assert sorted(first) == sorted(set(second)) == sorted(dataset[:])
    assert len({sample // 10 for sample in first}) == 10
    repeated = StreamingDataset(folder, subsample=2.5, shuffle=True)
    samples = list(repeated)
    assert (len(repeated), len(samples), repeated[249]) == (250, 250, 49)
    assert set(np.bincount(samples)) == {2, 3}
    assert samples[:100] != samples[100:200]


@pytest.mark.parametrize("window", [None, 1, 3])
def test_splits_are_disjoint_and_can_be_split_again(window, write):
    dataset = StreamingDataset(write(range(103), 7), shuffle_window=window, transform=float)
    parts = train_test_split(dataset, splits=[0.7, 0.2, 0.0, 0.1])
    assert [len(part) for part in parts] == [72, 20, 0, 10]
    assert len({sample for part in parts for sample in part}) == 102
    assert sorted(parts[1]) != list(range(72, 92))
    assert list(parts[1]) == parts[1][:] == list(dataset.train_test_split([0.7, 0.2])[1])
    assert set(parts[1]) != set(dataset.train_test_split([0.7, 0.2], seed=1)[1])
    halves = train_test_split(parts[0], [0.5, 0.5])
    halves[0].set_shuffle(True)
    assert sorted([*halves[0], *halves[1]]) == sorted(parts[0])
    assert list(train_test_split(dataset, [0.5, 0.1], shuffle=False)[1]) == list(range(51, 61))
    assert len(dataset) == 103
    with pytest.raises(ValueError, match="add up to 1"):
        train_test_split(dataset, [0.7, 0.7])


def test_ranks_from_the_environment(write, monkeypatch):
    folder, shares = write(range(11)), {None: [], False: []}
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, drop_last in itertools.product(range(3), shares):
        monkeypatch.setenv("RANK", str(rank))
        dataset = StreamingDataset(folder, drop_last=drop_last)
        shares[drop_last].append(list(dataset))
        assert len(dataset) == len(shares[drop_last][-1])
    assert shares[None] == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    assert sorted(itertools.chain(*shares[False])) == list(range(11))


def test_under_torchs_own_loader(write, flat):
    dataset = StreamingDataset(write(range(25), 25), shuffle=True)
    loader = torch.utils.data.DataLoader(dataset, batch_size=4, num_workers=2)
    assert sorted(flat(loader)) == list(range(25))


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("workers", [0, 2])
def test_under_torchdatas_own_loader(workers, write, flat):
    from torchdata.stateful_dataloader import StatefulDataLoader

    folder = write(range(25))
    whole, first, second = (
        StatefulDataLoader(StreamingDataset(folder, shuffle=True), 4, num_workers=workers)
        for _ in range(3)
    )
    head = flat(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert head + flat(second) == flat(whole)


def test_the_state_of_direct_iteration(write):
    folder = write(range(25))
    whole, first, second = (StreamingDataset(folder, shuffle=True) for _ in range(3))
    head = list(itertools.islice(first, 7))
    assert first.state_dict() == whole.state_dict(7, num_workers=1, batch_size=1)
    second.load_state_dict(first.state_dict())
    assert head + list(second) == list(whole)
    first.load_state_dict(second.state_dict())
    assert list(first) == list(whole)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": "yes"},
        {"subsample": 0},
        {"shuffle_window": 0},
        {"transform": [abs, 3]},
        {"serializers": {"a": 1}},
        {"item_loader": TokensLoader(4)},
    ],
)
def test_bad_arguments(options, write):
    with pytest.raises(DataError, match=f"{next(iter(options))}|block_size"):
        StreamingDataset(write([1]), **options)


def test_a_misspelt_argument(write):
    with pytest.raises(TypeError, match="shufle"):
        StreamingDataset(write([1]), shufle=True)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (1, 3), (3, 1), (3, 2)])
def test_direct_iteration_takes_the_samplers_steps(ranks, workers, write, monkeypatch):
    folder = write(range(47))
    for rank, worker, start in itertools.product(range(ranks), range(workers), (0, 4, 43)):
        place = Topology(rank, ranks)
        monkeypatch.setattr(base, "detect_topology", lambda place=place: place)
        monkeypatch.setattr(base, "worker_topology", lambda w=worker: Topology(w, workers))
        dataset = StreamingDataset(folder, drop_last=False)
        dataset.load_state_dict(dataset.state_dict(0) | {"position": start})
        steps = RankSampler(place, 1, False).steps(start, lambda position: min(position, 47))
        steps = [step for step in steps if step.start // ranks % workers == worker]
        reached = {sample: dataset.state_dict()["position"] for sample in dataset}
        assert list(reached) == [n for step in steps for n in range(step.start, step.stop)]
        assert [reached[step.stop - 1] for step in steps] == [step.end for step in steps]
