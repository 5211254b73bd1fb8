"""Sharing prefixes, against each sequence alone."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.batching.packing import assign_micro_batches, sequences_of
from meshloom.core.builtin.cpu import Cpu
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.distributed.parallel_dims import ParallelDims
from meshloom.core.kernels.cpu import attention as bands
from meshloom.core.kernels.table import REFERENCES, DeviceKernels

CPU = torch.device("cpu")
SIZE = api.Dimensions(64, 4, 1, 50)


def _related(rng, count):
    """Each continues a start of an earlier one. Some are equal, and some have two documents."""
    sequences = [rng.choices(range(50), k=40)]
    for _ in range(count):
        start = rng.choice(sequences)[: rng.randint(0, 45)]
        sequences.append(start + rng.choices(range(50), k=rng.choice([not start, 3, 30])))
    examples = []
    while sequences:
        parts = [sequences.pop() for _ in range(min(rng.randint(1, 2), len(sequences)))]
        ids = np.concatenate(parts)
        examples.append(api.Example(ids, ids, [len(part) for part in parts]))
    return examples


def _batch(examples, kernels=REFERENCES):
    return PackedBatch(
        examples, Meshes(ParallelDims(), 0, "cpu"), CPU, sharing=True, kernels=kernels
    )


def _alone(states, window):
    q, k, v = (part.transpose(0, 1) for part in states.split([4, 2, 2], dim=1))
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril().triu(1 - (window or 999))
    return scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("seed", range(30))
def test_attention_and_its_gradients_are_those_of_each_sequence_alone(seed, monkeypatch):
    monkeypatch.setattr(bands, "_ROWS", 7)
    rng = random.Random(seed)
    examples, window = _related(rng, 7), rng.choice([None, 4, 20])
    batch = _batch(
        examples, DeviceKernels(Cpu().kernels(CPU), check=False) if seed % 2 else REFERENCES
    )
    generator = torch.Generator().manual_seed(seed)
    table = torch.randn(50, 8, 3, generator=generator, dtype=torch.float64, requires_grad=True)

    def states(ids, positions):
        return table[ids] * (1 + positions[:, None, None] / 9)

    split = states(batch.input_ids[0], batch.position_ids[0]).split([4, 2, 2], dim=1)
    attended = batch.attend(*(part.transpose(0, 1)[None] for part in split), None, 0.0, window)
    found = attended[0, batch.labelled] * batch.targets[:, None, None]
    expected = torch.cat(
        [
            _alone(states(ids, torch.arange(len(ids))), window)[:-1] * ids[1:, None, None]
            for ids in map(torch.tensor, sequences_of(examples))
        ]
    )
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(x.sin().sum(), table) for x in (found, expected))
    torch.testing.assert_close(*gradients)


def test_each_distinct_start_is_computed_once():
    common, other = list(range(20)), list(range(30, 40))
    rows = [[*common, 1], [*common, *other, 2], other, [*common, *other, 3], common[:7]]
    batch = _batch([api.Example(np.array(row), np.array(row)) for row in rows])
    assert batch.input_ids.shape[1] == batch.computed_tokens == 20 + 1 + 11 + 10 + 1 + 7
    with pytest.raises(api.RunError, match="must not declare shared_prefixes"):
        _ = batch.lengths


@pytest.mark.parametrize("seed", range(20))
def test_dealing_loses_nothing_and_keeps_the_budget(seed):
    rng = random.Random(seed)
    examples = _related(rng, rng.randint(1, 40))
    layout = ParallelDims(dp_shard=rng.randint(1, 4), pp=rng.choice([1, 3]))
    dealt = assign_micro_batches(examples, layout, 200, SIZE, sharing=True)
    groups = [group for rank in dealt for group in rank]
    assert sorted(id(e) for group in groups for e in group) == sorted(map(id, examples))
    assert len({len(rank) for rank in dealt}) == 1
    assert max(_batch(group).computed_tokens for group in groups) <= 200


def test_examples_with_one_prefix_are_dealt_together():
    rng = random.Random(0)
    starts = [rng.choices(range(50), k=100) for _ in range(4)]
    rows = [np.array([*starts[index % 4], index]) for index in range(16)]
    dealt = assign_micro_batches(
        [api.Example(row, row) for row in rows], ParallelDims(dp_shard=2), 150, SIZE, True
    )
    assert [[_batch(group).computed_tokens for group in rank] for rank in dealt] == [[104] * 2] * 2
