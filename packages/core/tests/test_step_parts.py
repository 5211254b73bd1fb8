"""The pure parts of a step: dealing, placement, random weights, schedules and the loss."""

import itertools
import math
import random
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from meshloom.core import api
from meshloom.core.batching.packing import assign_micro_batches
from meshloom.core.builtin import malloc
from meshloom.core.checkpoint.manifest import TrainProgress
from meshloom.core.distributed import placement
from meshloom.core.distributed.parallel_dims import ParallelDims
from meshloom.core.distributed.watchdog import name_missing
from meshloom.core.kernels.cross_entropy import Head, LinearCrossEntropy
from meshloom.core.kernels.table import REFERENCES
from meshloom.core.model.random_init import RandomTensor
from meshloom.core.recipe.sections import ScheduleSection, TrainSection
from meshloom.core.training import schedule
from meshloom.core.training.loss_scale import LossScale
from meshloom.core.training.prefetch import Prefetcher
from meshloom.core.utils.console import printable
from meshloom.core.utils.tensor_memory import TensorMemory


@pytest.mark.parametrize("seed", range(40))
def test_dealing_loses_nothing_keeps_the_budget_and_balances(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 120) for _ in range(rng.randint(1, 60))]
    examples = [api.Example(np.zeros(n), np.zeros(n), origin=str(i)) for i, n in enumerate(lengths)]
    name = rng.choice(["1f1b", "interleaved", "dualpipev"])
    layout = ParallelDims(pp=rng.choice([1, 3]), dp_shard=rng.randint(1, 5), schedule=name)
    dealt = assign_micro_batches(examples, layout, 100, api.Dimensions(10**9, 1, 1, 1))
    batches = [batch for rank in dealt for batch in rank]
    assert sorted(int(e.origin) for batch in batches for e in batch) == list(range(len(lengths)))
    assert all(len(b) < 2 or sum(len(e.input_ids) for e in b) <= 100 for b in batches)
    (count,) = {len(rank) for rank in dealt}
    assert count == layout.micro_batches(count)
    loads = [sum(len(e.input_ids) for batch in rank for e in batch) for rank in dealt]
    assert max(loads) - min(loads) <= max(lengths)


@pytest.mark.parametrize("seed", range(40))
def test_the_ranks_hold_each_value_exactly_as_often_as_stated(seed):
    rng = random.Random(seed)
    sizes = {name: rng.randint(1, 3) for name in ("dp_replicate", "dp_shard", "cp", "tp")}
    data_ranks = math.prod(sizes.values()) // sizes["tp"]
    ep = rng.choice([n for n in (1, 2, 3, 6) if data_ranks % n == 0])
    layout = ParallelDims(**sizes, ep=ep, zero_stage=rng.choice([0, 3]))
    rule = rng.choice(
        [
            placement.ShardingRule((6, 14, 5), api.Split(1, fused=2), of_experts=True),
            placement.ShardingRule((21, 4), api.Split(0, fused=3)),
            placement.ShardingRule((5, 7), api.Split(1)),
            placement.ShardingRule((2,)),
        ]
    )
    held = torch.zeros(rule.shape)
    for rank in range(layout.world_size):
        where = placement.place(rule, layout, layout.coordinates(rank))
        local = torch.zeros(where.local_shape)
        for whole_box, local_box in where.boxes():
            held[whole_box] += 1
            local[local_box] += 1
        assert (local == 1).all()
    assert (held == placement.copies(rule, layout)).all()


@pytest.mark.parametrize(("kind", "deviation"), [("normal", 0.5), ("uniform", 0.5 / math.sqrt(3))])
def test_any_part_of_a_random_tensor_is_that_part_of_the_whole(kind, deviation):
    tensor = RandomTensor((1500, 400), api.Init(kind, 0.5), seed=1)
    whole = tensor.whole()
    box = slice(600, 1400), slice(7, 90)
    assert tensor.read(box).equal(whole[box])
    assert whole.std() == pytest.approx(deviation, rel=0.01)
    assert len(whole.unique(dim=0)) == len(whole)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("cosine", [0.5, 1, 1, 0.88284, 0.6, 0.31716, 0.2, 0.2]),
        ("warmup_stable_decay", [0.5, 1, 1, 1, 1, 0.6, 0.2, 0.2]),
    ],
)
def test_learning_rate_schedules(kind, expected):
    section = ScheduleSection(
        type=kind, warmup_steps=2, decay_steps=6, min_lr_ratio=0.2, decay_fraction=0.5
    )
    found = [schedule.multiplier(section, step) for step in range(1, 9)]
    assert found == pytest.approx(expected, abs=1e-5)


class _Numbers:
    def __len__(self):
        return 10

    def read(self, epoch, start, stop):
        return [(epoch, position) for position in range(start, stop)]


@pytest.mark.parametrize(("epochs", "steps"), [(1, 3), (0.3, 1), (2, 6), (2.5, 8)])
def test_the_last_step_is_the_same_from_wherever_a_run_resumes(epochs, steps):
    train, progress, seen = TrainSection(epochs=epochs, batch_size=4), TrainProgress(), []
    while progress.step < schedule.last_step(train, 10, progress):
        assert schedule.last_step(train, 10, progress) == steps
        seen += Prefetcher(_Numbers(), 4, last_step=0).advance(progress)
    assert seen == list(itertools.product(range(3), range(10)))[: len(seen)]
    assert 0 <= len(seen) - epochs * 10 < 4


def _head(vocabulary, width, **options):
    layer = torch.nn.Linear(width, vocabulary, **options)
    return Head(layer, api.Dimensions(width, 1, 1, vocabulary), None, REFERENCES)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 13])
def test_the_sliced_loss_is_torchs_cross_entropy(bias, rows):
    torch.manual_seed(0)
    head, hidden = _head(11, 5, bias=bias), torch.randn(rows, 5, requires_grad=True)
    targets, inputs = torch.randint(11, (rows,)), (hidden, *head.layer.parameters())
    ours = head.cross_entropy(hidden, targets, logits_per_slice=40)
    theirs = torch.nn.functional.cross_entropy(head.layer(hidden), targets, reduction="sum")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, inputs) for loss in (ours, theirs)))


def test_the_fused_loss_passes_gradcheck():
    head = _head(7, 3, bias=False, dtype=torch.float64)
    hidden = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    targets = torch.tensor([0, 6, 2, 2, 1])
    arguments = hidden, head.layer.weight, targets, head, 2, False, torch.float64
    assert torch.autograd.gradcheck(LinearCrossEntropy.apply, arguments)


@pytest.mark.parametrize("bias", [False, True])
def test_the_logits_are_never_whole_in_memory(bias):
    head, hidden = _head(2000, 4, bias=bias), torch.randn(1000, 4, requires_grad=True)
    memory = TensorMemory()
    with memory.counting():
        head.cross_entropy(hidden, torch.zeros(1000, dtype=torch.long), 40_000).backward()
    assert 40_000 * 4 <= memory.peak < 2000 * 1000 * 4 / 5


def test_the_loss_scale_grows_and_has_a_floor():
    scale = LossScale(1.0)
    assert not scale.back_off()
    for _ in range(2000):
        scale.succeeded()
    assert (scale.value, scale.back_off(), scale.value) == (2.0, True, 1.0)


def test_the_missing_rank_among_devices_that_wait_in_ordinary_code():
    places = {0: ("totals", False), 1: ("totals", False), 2: ("read", False)}
    assert name_missing(places) == "rank 2, which is in read"


def test_control_codes_are_spelled_out():
    assert printable("a\x1b[2J\tb\n\u202e") == "a\\x1b[2J\tb\n\\u202e"


def test_the_fp16_loss_keeps_small_probabilities_and_does_not_overflow():
    head, hidden = _head(3, 2, bias=False), torch.full((4000, 2), 40.0)
    head.layer.weight.data = torch.tensor([[0.0, 0.0], [0.1, 0.1], [-0.11, -0.11]])
    targets, weight = torch.zeros(4000, dtype=torch.long), head.layer.weight
    with torch.autocast("cpu", torch.float16):
        ours = head.cross_entropy(hidden, targets, logits_per_slice=10**6)
    theirs = torch.nn.functional.cross_entropy(head.layer(hidden), targets, reduction="sum")
    found, expected = (torch.autograd.grad(loss, weight)[0] for loss in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


def test_the_heap_asks_for_huge_pages_unless_addresses_are_limited():
    program = """
import resource, sys
from meshloom.core.builtin import malloc
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]),) * 2)
malloc.prepare(1 << 26)
print(sum("hg" in line.split() for line in open("/proc/self/smaps")))
"""
    if not Path("/sys/kernel/mm/transparent_hugepage").exists() or not malloc._addresses_are_free():
        pytest.skip("this system has no huge pages, or limits addresses")

    def advised(limit):
        return int(subprocess.check_output([sys.executable, "-c", program, str(limit)]))

    assert advised(resource.RLIM_INFINITY) > advised(1 << 40)
