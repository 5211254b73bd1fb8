"""A GPU's kernels, as far as a CPU can prove them: under Triton's interpreter."""

import dataclasses
import functools
import logging
import os
import random

import numpy as np
import pytest
import torch
from interpreted_gpu import InterpretedGpu
from torch import nn
from torch.utils.checkpoint import checkpoint

import support
from meshloom.conformance.autograd.function_checker import examine
from meshloom.core import api
from meshloom.core.batching import packing
from meshloom.core.builtin import autograd_kernels, autograd_loss
from meshloom.core.kernels import attention, table
from meshloom.core.kernels.cross_entropy import Head
from meshloom.core.kernels.cuda import attention as tree_attention, launch
from meshloom.core.kernels.cuda.autograd import AttentionOnGpu
from meshloom.core.kernels.pointwise import plain_norm, plain_norm_backward
from meshloom.core.kernels.table import DeviceKernels
from support import LORA, SGD

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="the accelerator tests run them on the GPU"
)
CPU = torch.device("cpu")


@pytest.fixture
def launched(monkeypatch):
    """The names of the programs that ran."""
    names, find = set(), launch.find
    monkeypatch.setattr(launch, "find", lambda name: names.add(name) or find(name))
    monkeypatch.setattr(logging.getLogger("meshloom"), "propagate", True)
    table.kernels_of.cache_clear()
    yield names
    table.kernels_of.cache_clear()


class _Interpreted:
    """The interpreter multiplies bf16 matrices wrongly, and the programs take no float64."""

    dtypes = ("float32", "float16", "bfloat16")

    def kernels(self, draw):
        kernels = InterpretedGpu().kernels(CPU)
        return DeviceKernels(dataclasses.replace(kernels, loss_weight_gradient=()), check=False)


class _Norm(_Interpreted, autograd_kernels.FusedNorm):
    pass


class _Gate(_Interpreted, autograd_kernels.FusedGate):
    def samples(self, draw):
        halves = draw.floats(draw.rows, 2 * 1031, low=-9, high=9).chunk(2, dim=1)
        yield *halves, self.kernels(draw)


class _Rotation(_Interpreted, autograd_kernels.FusedRotation):
    def samples(self, draw):
        tables = (draw.floats(draw.rows, 1, 262, grad=False) for _ in range(2))
        yield draw.floats(draw.rows, 5, 262), *tables, self.kernels(draw)


class _Loss(_Interpreted, autograd_loss.FusedLoss):
    def samples(self, draw):
        head = Head(nn.Identity(), api.Dimensions(3, 1, 1, 8209), None, self.kernels(draw))
        for trained in (True, False):
            states = draw.floats(draw.rows, 3, high=4), draw.floats(8209, 3, grad=trained)
            yield *states, draw.integers(8209, draw.rows), head, 2, not trained


class _Experts(_Interpreted, autograd_kernels.ExpertsProduct):
    dtypes = ("float32", "float16")

    def samples(self, draw):
        experts = torch.tensor([1] * 131 + [2] + [4] * 3)[: 135 if draw.rows else 0]
        yield draw.floats(len(experts), 35), draw.floats(5, 67, 35), experts, self.kernels(draw)


class _Attention(AttentionOnGpu):
    dtypes = ("float32", "float16")


_SAMPLED = ("values", "backward", "in_place", "non_contiguous", "empty")


@pytest.mark.parametrize("only", [_SAMPLED, pytest.param((), marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("entry", "programs"),
    [
        (_Norm, 0),
        (_Gate, 2),
        (_Rotation, 1),
        (_Loss, 1),
        (_Experts, 2),
        (_Attention, 3),
    ],
)
def test_conformance(entry, programs, only, launched):
    outcomes = examine(CPU, entry(), "aot_eager", only)
    assert not {name: o.detail for name, o in outcomes.items() if o.status == "failed"}
    assert outcomes["backward"].status == "passed"
    assert len(launched) == programs


def _tree(rng):
    """Sequences of which each continues a start of an earlier one."""
    found = [rng.choices(range(50), k=rng.choice([9, 64, 150]))]
    for _ in range(4):
        start = rng.choice(found)[: rng.choice([0, 8, 33, 64, 200])]
        found.append(start + rng.choices(range(50), k=rng.choice([not start, 1, 65])))
    rng.shuffle(found)
    shared = packing.find_shared_prefixes([np.array(tokens) for tokens in found])
    positions = packing.token_positions(list(map(len, found)), shared)
    lengths = [shared[n].length if n in shared else 0 for n in range(len(found))]
    return attention.Sequences(positions, lengths, lambda values: torch.tensor(values.tolist()))


def _written_out(query, key, value, sequences, scale, window, softcap, sinks):
    """Each sequence alone, as transformers' eager attention for gpt-oss and Gemma 2 has it."""
    outputs, group = [], query.shape[1] // key.shape[1]
    for rows, own in zip(sequences.key_rows, sequences.queries, strict=True):
        k, v = (states[rows].repeat_interleave(group, 1) for states in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[rows[-own:]], k) * scale
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        back = torch.arange(len(rows))[-own:, None] - torch.arange(len(rows))
        scores = scores.masked_fill((back < 0) | (back >= (window or 999)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, own, 1)], dim=-1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(rows)], v))
    return torch.cat(outputs)


@pytest.mark.parametrize(
    "seed", [n if n < 4 else pytest.param(n, marks=pytest.mark.exhaustive) for n in range(40)]
)
def test_attention_over_random_trees(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sequences, size = _tree(rng), rng.choice([3, 24, 40] if seed < 4 else [3, 24, 72, 192])
    heads, kv_heads = rng.choice([(1, 1), (2, 1)] if seed < 4 else [(2, 2), (3, 1), (4, 2)])
    settings = sequences, 0.3, rng.choice([None, 2, 7, 70]), 2.0 if seed & 1 else None
    shapes = [(sum(sequences.queries), count, size) for count in (heads, heads, kv_heads, kv_heads)]
    upstream, *states = (torch.randn(shape, generator=generator) for shape in shapes)
    states += [torch.randn(heads, generator=generator)] if seed & 2 else []

    def results(function, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in states]
        output = function(*inputs[:3], *settings, *inputs[3:] or [None])
        return dict(enumerate([output, *torch.autograd.grad(output, inputs, upstream.to(dtype))]))

    expected = results(_written_out, torch.float64)
    for function in (tree_attention.attend, attention.one_by_one):
        support.assert_close(results(function, torch.float32), expected, 1e-5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng = random.Random(0)
    start = rng.choices(range(257), k=11)
    rows = [start[: 11 * (n % 3 > 0)] + rng.choices(range(257), k=3 + 2 * n) for n in range(4)]
    file = tmp_path_factory.mktemp("data") / "rows.jsonl"
    support.write_rows(file, [{"input_ids": row} for row in rows])
    keys = f"data.train={file}", "train.steps=1", "train.batch_size=4", *SGD
    sizes = "model.config.num_hidden_layers=1", "model.config.num_attention_heads=2"

    def train(family, *overrides):
        folder, heads = tmp_path_factory.mktemp("run"), "model.config.num_key_value_heads=1"
        return support.train(
            support.tiny_recipe(folder, *keys, *sizes, heads, *overrides, family=family)
        )

    return train


ON_THE_GPU = "train.accelerator=interpreted_gpu"


def _assert_same_step(run, reference):
    support.assert_close(*map(support.first_gradients, (run, reference)), 1e-5)
    for name in ("loss", "grad_norm"):
        expected = support.values_of(reference, name)
        assert support.values_of(run, name) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "keys", "programs"),
    [
        ("llama", LORA, 7),
        ("mixtral", ("train.recompute=full",), 9),
        pytest.param("llama", (), 7, marks=pytest.mark.exhaustive),
        pytest.param("qwen3", (*LORA, "lora.quantize=nf4"), 7, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_moe", LORA, 8, marks=pytest.mark.exhaustive),
    ],
)
def test_a_whole_step_has_the_gradients_of_plain_torch(
    run, launched, caplog, family, keys, programs
):
    plain = run(family, *keys, "train.fuse=false", "train.share_prefixes=false")
    fast = run(family, *keys, ON_THE_GPU)
    _assert_same_step(fast, plain)
    assert support.values_of(fast, "computed_tokens") < support.values_of(fast, "tokens")
    assert len(launched) == programs
    assert "failed its check" not in caplog.text


def test_kernels_that_are_wrong_or_do_not_compile_give_way(run, launched, caplog, monkeypatch):
    def leaky(query, key, value, sequences, *settings):
        """It attends across the examples."""
        whole = attention.Sequences([np.arange(len(query))], [0], sequences.upload)
        return attention.one_by_one(query, key, value, whole, *settings)

    def unbuilt(name):
        raise RuntimeError("at 3:9\nFailed to find C compiler")

    right = InterpretedGpu().kernels(CPU)
    faulty = dataclasses.replace(right, attention=[leaky], norm=[lambda x, w, eps: (x, x[:, :1])])
    monkeypatch.setattr(InterpretedGpu, "kernels", lambda self, device: faulty)
    monkeypatch.setattr(launch, "find", unbuilt)
    _assert_same_step(run("llama", ON_THE_GPU), run("llama"))
    lines = [line for line in caplog.messages if "failed its check" in line]
    assert len(lines) == len(set(lines)) == 6
    assert sum("Failed to find C compiler" in line for line in lines) == 4


def test_a_later_failure_does_not_change_what_a_block_recomputes(caplog, monkeypatch):
    """The kernel saves other tensors than the reference, and is wrong from a width of 3 on."""

    def kernel(x):
        return x.log().mul(2).exp() + (x.shape[-1] > 2)

    def trial(x):
        yield (torch.full_like(x, 2),)

    monkeypatch.setattr(logging.getLogger("meshloom"), "propagate", True)
    square = api.verified("squaring", kernel, torch.square, trial)
    inputs = [torch.full((width,), 3.0, requires_grad=True) for width in (2, 3, 4)]
    total = sum(checkpoint(square, x, use_reentrant=False).sum() for x in inputs)
    assert total.item() == pytest.approx(9 * 9)
    assert torch.cat(torch.autograd.grad(total, inputs)).tolist() == pytest.approx([6] * 9)
    assert caplog.text.count("failed its check") == 1


def test_the_fused_norm_takes_rows_that_are_narrower_than_the_weight():
    """So it is for a norm of the heads, under autocast and without FSDP."""
    gpu, generator = InterpretedGpu().kernels(CPU), torch.Generator().manual_seed(0)
    rows, upstream = torch.randn(2, 5, 24, generator=generator)
    rows, weight = rows.bfloat16(), torch.randn(24, generator=generator)
    normed, inverse = gpu.norm[0](rows, weight, 1e-2)
    torch.testing.assert_close((normed, inverse), plain_norm(rows.float(), weight, 1e-2))
    given = upstream, rows, inverse, weight, True
    torch.testing.assert_close(gpu.norm_backward[0](*given), plain_norm_backward(*given))


def test_running_out_of_memory_in_a_check_is_no_verdict():
    @functools.partial(api.verified, "doubling", reference=None, trial=lambda x: [(x,)])
    def doubled(x):
        raise torch.OutOfMemoryError

    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            doubled(torch.ones(1))
