"""Ring attention gives one process's gradients, with even work and bounded memory."""

import functools
import json
import math
import os
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import rings
import torch
from rings import Case, of_lengths

import support
from meshloom.core.distributed import launcher
from meshloom.core.distributed.parallel_dims import ParallelDims
from meshloom.core.kernels.attention import Sequences
from meshloom.core.kernels.ring.stripes import Stripes
from support import LORA, SGD

distributed, exhaustive = pytest.mark.distributed, pytest.mark.exhaustive
slow = functools.partial(pytest.param, marks=exhaustive)


def on_ranks(count, function, *arguments):
    launcher.preload(support.PRELOAD)
    return launcher.run_ranks(count, function, *arguments)


# In the first three, some ranks hold no token or have no key in a turn.
EDGES = [Case([]), Case(of_lengths(1, 1, 2), sinks=True), Case(of_lengths(3, 1, 4), size=32)]


@distributed
@pytest.mark.parametrize(
    ("ranks", "seeds"), [(4, range(16)), *(slow(n, range(16, 166)) for n in (2, 3, 4, 6))]
)
def test_attention_over_random_trees(ranks, seeds):
    cases = [*EDGES, *map(rings.random_case, seeds)]
    errors = on_ranks(ranks, rings.worst_errors, cases)[0]
    assert [case for case, error in zip(cases, errors, strict=True) if not error < 1e-5] == []


@distributed
@exhaustive
def test_long_documents_and_16_bits():
    long = [Case(of_lengths(5000, 3), size=size) for size in (8, 32)]
    narrow = [Case(of_lengths(400), kernels=k, dtype=torch.bfloat16) for k in ("cpu", "none")]
    errors = on_ranks(2, rings.worst_errors, long + narrow)[0]
    assert max(errors[:2]) < 1e-5
    assert max(errors[2:]) < 2**-7


@distributed
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton is not interpreted")
@pytest.mark.parametrize(("ranks", "more"), [(2, 0), slow(3, 4)])
def test_the_kernels_of_a_gpu(ranks, more):
    pytest.importorskip("triton")
    branches = [[*range(9), *[n] * n] for n in (1, 6)]
    exact = [Case(branches, 1, window=5, softcap=2.0, sinks=True, kernels="gpu")]
    exact += [rings.random_case(seed, kernels="gpu") for seed in range(more)]
    halves = [
        Case(of_lengths(21, 1, 9), window=window, kernels="gpu", dtype=torch.float16)
        for window in (None, 6)
    ]
    errors, ran, warnings = on_ranks(ranks, rings.worst_errors_on_a_gpu, halves + exact)[0]
    assert max(errors[:2]) < 2**-10
    assert max(errors[2:]) < 1e-5
    programs = [f"attention.{name}" for name in ("backward_by_key", "backward_by_query", "forward")]
    assert ran == ["aten::_flash_attention_backward", "aten::_flash_attention_forward", *programs]
    assert warnings == "[]"


@distributed
@exhaustive
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton is not interpreted")
def test_triton_takes_the_backward_pass_of_many_short_documents():
    pytest.importorskip("triton")
    case = Case(of_lengths(*[5] * 70), kernels="gpu", dtype=torch.float16)
    (error,), ran, _ = on_ranks(2, rings.worst_errors_on_a_gpu, [case])[0]
    assert error < 2**-10
    assert "attention.backward_by_key" in ran


@distributed
def test_dropout_has_the_same_mask_in_both_passes():
    slope, difference, without_dropout = on_ranks(2, rings.slopes_under_dropout)[0]
    assert slope == pytest.approx(difference, rel=1e-6)
    assert slope != pytest.approx(without_dropout, rel=1e-2)


@distributed
def test_a_kernel_runs_during_each_transfer_but_the_last_gradients():
    assert on_ranks(3, rings.order_of_events) == ["sKwsKwK sKwsKswKwsw"] * 3


@pytest.mark.parametrize("window", [None, 1024])
def test_all_ranks_have_the_same_work_in_each_turn(window):
    lengths, count = [50_000, 700, 9_000, 4_100], 8
    places = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    sequences = Sequences(places, [0] * len(lengths), torch.from_numpy)

    def pairs(lengths, window):
        return sum(np.minimum(np.arange(1, n + 1), window or n).sum() for n in lengths)

    work = np.zeros((count, count))
    for rank in range(count):
        stripes = Stripes(sequences, count, rank)
        for turn in stripes.turns:
            unused = 0 if turn.keyless is None else turn.keyless.sum()
            seen = pairs(turn.sequences.keys, stripes.window_in(turn, window))
            work[turn.distance, rank] = seen - unused
    assert work.sum() == pairs(lengths, window)
    assert work.max(1).sum() < 1.001 * work.sum() / count


@pytest.mark.parametrize(
    ("method", "cp", "shares"),
    [("auto", 16, 16), ("auto", 64, 8), ("auto", 3, 1), ("hybrid", 16, 8), ("ring", 8, 1)],
)
def test_how_llamas_heads_are_divided(method, cp, shares):
    assert ParallelDims(cp=cp, cp_method=method).head_shares(32, 8) == shares


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    rng = random.Random(0)
    start = rng.choices(range(257), k=17)
    rows = [
        {"input_ids": start * (n % 2) + r["input_ids"]}
        for n, r in enumerate(support.token_rows(21))
    ]
    data = support.write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)

    @functools.cache
    def run(family, *keys, nproc=1):
        folder = tmp_path_factory.mktemp("run")
        common = *SGD, f"data.train={data}", f"data.eval={folder / 'eval.jsonl'}"
        keys = *common, "train.micro_batch_tokens=90", *keys
        return support.train(support.tiny_recipe(folder, *keys, family=family), nproc)

    def compare(family, sizes, *keys, method="ring"):
        nproc = math.prod(size for name, size in sizes.items() if name not in ("ep", "schedule"))
        layout = f"parallel={json.dumps(sizes | {'cp_method': method})}"
        plain = run(family, *keys, "train.fuse=false", "train.share_prefixes=false")
        support.assert_same_run(run(family, *keys, layout, nproc=nproc), plain)

    return compare


ONE_HEAD = "model.config.num_key_value_heads=1"


@distributed
@pytest.mark.parametrize(
    ("sizes", "method"),
    [
        slow({"cp": 2}, "ring"),
        ({"cp": 3}, "auto"),
        slow({"cp": 4}, "ring"),
        slow({"cp": 2, "pp": 2}, "ring"),
        slow({"cp": 2, "dp_shard": 2}, "ring"),
        slow({"cp": 2, "dp_replicate": 2}, "ring"),
    ],
    ids=str,
)
def test_with_one_key_value_head(check, sizes, method):
    check("llama", sizes, ONE_HEAD, method=method)


@exhaustive
@distributed
@pytest.mark.parametrize(
    ("family", "sizes", "keys", "method"),
    [
        ("llama", {"cp": 2, "tp": 2}, ("train.recompute=full",), "ring"),
        ("llama", {"cp": 4}, (), "hybrid"),
        ("llama", {"cp": 6}, LORA, "auto"),
        ("llama", {"cp": 2, "tp": 2, "pp": 2}, (), "ring"),
        ("llama", {"cp": 2, "tp": 2, "dp_shard": 2}, (), "ring"),
        ("llama", {"cp": 2, "pp": 2, "schedule": "zbv"}, (), "ring"),
        ("llama", {"cp": 3}, (*LORA, "train.offload_activations=true"), "ring"),
        ("mistral", {"cp": 3}, ("model.config.head_dim=32",), "ring"),
        ("qwen3_moe", {"cp": 2, "ep": 2}, (), "ring"),
        *((name, {"cp": 3}, (), "ring") for name in ("gemma3_text", "deepseek_v3", "phi3")),
        ("gpt2", {"cp": 3}, (), "ring"),
    ],
    ids=str,
)
def test_with_other_models_and_layouts(check, family, sizes, keys, method):
    check(family, sizes, *keys, method=method)


def _dry_run(layers, *keys):
    """Of the 8B shape, on one of 64 GPUs."""
    benchmark = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/ring_attention.py"))
    return benchmark["memory"](layers, keys)


@pytest.mark.parametrize(
    "keys", [(), slow(("train.accelerator=cpu",)), slow(("train.fuse=false",))]
)
def test_memory_follows_the_tokens_of_a_rank_and_not_the_context(keys):
    keys = *keys, "model.config.vocab_size=64", "parallel.cp_method=hybrid", "train.recompute=none"
    shorter = _dry_run(
        1, *keys, "parallel.cp=16", f"data.max_length={1 << 18}", "train.batch_size=4"
    )
    assert _dry_run(1, *keys).peak_memory_mb == pytest.approx(shorter.peak_memory_mb, rel=0.02)


@exhaustive
def test_a_million_tokens_fit_in_80_gb():
    report = _dry_run(32)
    assert (report.micro_batch_tokens, report.recompute) == (1 << 20, "none")
    assert report.peak_memory_mb * 2**20 < 80e9
