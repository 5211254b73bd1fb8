"""Muon, and bf16 and 8-bit optimizer state, against torch and on several layouts."""

import copy
import functools
import sys

import bitsandbytes
import pytest
import torch

import support
from meshloom.core import api, dry_run
from meshloom.core.builtin import adamw_8bit
from meshloom.core.builtin.adamw_bf16 import dithered
from meshloom.core.setup.run_setup import set_up_run
from support import SGD

MUON = "optimizer={type: muon, lr: 0.01, weight_decay: 0.1, eps: 0.001, max_grad_norm: null}"
HALF = "optimizer={state: bf16, lr: 0.01, eps: 0.001}"
EIGHT = (
    "optimizer={type: adamw_8bit, lr: 0.01, eps: 0.001, weight_decay: 0.1}",
    "model.config.num_hidden_layers=1",
    "model.config.hidden_size=288",  # a block and a part of one
    "model.config.head_dim=8",
    "model.config.intermediate_size=512",
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def train(*keys, family="llama", nproc=1):
        folder = tmp_path_factory.mktemp("run")
        return support.train(support.tiny_recipe(folder, *SGD, *keys, family=family), nproc)

    return train


def _moved(run, start, step):
    before = support.stored(start, 1)
    return {name: value - before[name] for name, value in support.stored(run, step).items()}


def test_muon_steps_as_torchs_muon_and_adamw_do(run, monkeypatch):
    # torch always iterates in bf16, which alone moves an update by several percent.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.float)
    start = run("optimizer.lr=0")
    weights = {name: value.requires_grad_() for name, value in support.stored(start, 1).items()}
    for name, gradient in support.first_gradients(start).items():
        weights[name].grad = gradient
    matrices = [name for name, value in weights.items() if ".layers." in name and value.dim() == 2]
    settings = {"lr": 0.01, "weight_decay": 0.1}
    torch.optim.Muon(map(weights.get, matrices), adjust_lr_fn="match_rms_adamw", **settings).step()
    for name in weights.keys() - set(matrices):
        decay = {"weight_decay": 0.1 * (weights[name].dim() > 1)}
        torch.optim.AdamW([weights[name]], eps=1e-3, **settings | decay).step()
    before, found = support.stored(start, 1), _moved(run(MUON), start, 1)
    for name, value in weights.items():
        error = support.relative_error(found[name], value.detach() - before[name])
        assert error < 1e-4, name


@pytest.mark.distributed
@pytest.mark.parametrize(
    "keys",
    [
        (MUON, "parallel={dp_shard: 2, tp: 2}"),
        pytest.param((MUON, "parallel={dp_shard: 4, ep: 2}"), marks=pytest.mark.exhaustive),
        pytest.param((MUON, "parallel={pp: 2, cp: 2}"), marks=pytest.mark.exhaustive),
    ],
)
def test_muon_on_ranks(run, keys):
    found, alone = run(*keys, family="qwen3_moe", nproc=4), run(keys[0], family="qwen3_moe")
    support.assert_close(support.stored(found, 3), support.stored(alone, 3), 1e-5)


@pytest.mark.parametrize("keys", [(MUON,), (HALF,), EIGHT])
def test_resuming_is_exact(tmp_path, run, keys):
    recipe = support.tiny_recipe(tmp_path, *SGD, *keys)
    support.train(recipe.with_values({"train.steps": 2}))
    support.assert_identical(
        support.stored(support.train(recipe), 3), support.stored(run(*keys), 3)
    )


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.distributed)])
def test_bf16_state_follows_fp32_state(run, nproc):
    start, half = run("optimizer.lr=0"), run(HALF, nproc=nproc)
    support.assert_close(
        _moved(half, start, 3), _moved(run(HALF, "optimizer.state=fp32"), start, 3), 2e-2
    )
    assert {m.dtype for n, m in support.stored(half, 3, "optimizer/").items()} == {torch.bfloat16}


def test_a_slow_decay_survives_rounding_to_bf16():
    values = torch.linspace(0.5, 2, 100).bfloat16().float()
    expected = values * 0.999**1000
    assert (values * 0.999).bfloat16().float().equal(values)  # rounded to the nearest, it would not
    for step in range(1, 1001):
        values = dithered(values * 0.999, torch.tensor(float(step)))
    assert values.bfloat16().float().equal(values)
    assert support.relative_error(values, expected) < 2e-2


def test_8_bit_state_follows_fp32_state_in_a_quarter_of_its_size(run):
    full = *EIGHT, "optimizer.type=adamw"
    start, small = run(*EIGHT, "optimizer.lr=0"), run(*EIGHT)
    support.assert_close(_moved(small, start, 3), _moved(run(*full), start, 3), 3e-2)
    state = support.stored(small, 3, "optimizer/")
    assert state["lm_head.weight/exp_avg_scales"].shape == (support.VOCABULARY, 2)
    large = support.stored(run(*full), 3, "optimizer/")
    assert sum(x.nbytes for x in state.values()) < 0.28 * sum(x.nbytes for x in large.values())


class _Whole:
    local = staticmethod(torch.Tensor.detach)


def _stepped(weights, gradients, build=adamw_8bit.EightBitAdamW):
    weight = torch.nn.Parameter(weights.clone())
    optimizer = build([{"params": [weight], "parts": [_Whole()]}], lr=0.01, weight_decay=0.1)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def test_8_bit_steps_are_those_of_bitsandbytes():
    weights, *gradients = torch.randn(9, 16, 512, generator=torch.Generator().manual_seed(0))
    ours, theirs, wide = (
        _stepped(weights, gradients, build) - weights
        for build in (adamw_8bit.EightBitAdamW, bitsandbytes.optim.AdamW8bit, torch.optim.AdamW)
    )
    # On a CPU the library finds codes in a table, and so not always the nearest.
    assert support.relative_error(ours, theirs) < 0.5 * support.relative_error(theirs, wide)
    (arguments,) = adamw_8bit.trial(weights)
    found = adamw_8bit.library_update(*copy.deepcopy(arguments))
    for one, other in zip(found, adamw_8bit.reference_update(*arguments), strict=True):
        assert support.relative_error(one, other) < (2e-2 if one.dtype == torch.uint8 else 1e-5)


def test_8_bit_steps_of_a_shard_are_those_of_the_whole(monkeypatch):
    values = torch.randn(5, 7, 600, generator=torch.Generator().manual_seed(0))
    values[1:, 2] = 0
    whole = _stepped(values[0], values[1:])
    monkeypatch.setattr(adamw_8bit, "_VALUES_PER_CALL", 700)
    for box in [(slice(2, 5),), (slice(7, 7),), (slice(None), slice(256, None))]:
        weights, *gradients = values[:, *box].contiguous()
        assert _stepped(weights, gradients).equal(whole[box])


@pytest.mark.distributed
@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["{dp_shard: 2}", "{tp: 2}"])
def test_8_bit_state_moves_between_layouts(tmp_path, run, layout):
    recipe = support.tiny_recipe(tmp_path, *SGD, *EIGHT)
    on_ranks = support.tiny_recipe(tmp_path, *SGD, *EIGHT, f"parallel={layout}", "train.steps=2")
    support.train(recipe.with_values({"train.steps": 1}))
    support.train(on_ranks, 2)
    start = run(*EIGHT, "optimizer.lr=0")
    moved, alone = support.train(recipe), run(*EIGHT)
    support.assert_close(_moved(moved, start, 3), _moved(alone, start, 3), 1e-3)


def test_8_bit_state_is_planned_and_never_cut(tmp_path):
    cut = support.tiny_recipe(tmp_path, *EIGHT, "model.config.intermediate_size=768")
    with pytest.raises(api.UserError, match=r"state of .*down_proj.* 768 / 2 .* 256.*dp_shard=2"):
        set_up_run(
            support.tiny_recipe(
                tmp_path, *EIGHT, "model.config.intermediate_size=768", "parallel.tp=2"
            ),
            2,
        )
    state = dry_run(cut).state_memory_mb
    assert state["optimizer"] == pytest.approx(state["weights"] * (2 + 8 / 256) / 4, rel=1e-4)


@pytest.mark.requires(kind="cuda")
def test_the_8_bit_kernel_passes_its_check(caplog):
    values = torch.randn(5, 64, 600, generator=torch.Generator().manual_seed(0))
    found = _stepped(values[0].cuda(), values[1:].cuda()).cpu() - values[0]
    assert "failed its check" not in caplog.text
    assert support.relative_error(found, _stepped(values[0], values[1:]) - values[0]) < 1e-2


def test_8_bit_state_without_bitsandbytes_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.delitem(sys.modules, adamw_8bit.__name__)
    with pytest.raises(api.UserError, match=r"meshloom\[adamw-8bit\]"):
        run("optimizer={type: adamw_8bit}")


def test_float8_without_torchao_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    with pytest.raises(api.UserError, match=r"meshloom\[float8\]"):
        run("transforms=[{type: float8}]")
