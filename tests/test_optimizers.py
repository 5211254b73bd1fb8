"""Muon and bf16 optimizer state, against torch and on several layouts."""

import functools
import sys

import pytest
import torch

import support
from meshloom.core import api
from meshloom.core.builtin.adamw_bf16 import dithered
from support import SGD

MUON = "optimizer={type: muon, lr: 0.01, weight_decay: 0.1, eps: 0.001, max_grad_norm: null}"
HALF = "optimizer={state: bf16, lr: 0.01, eps: 0.001}"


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


@pytest.mark.parametrize("optimizer", [MUON, HALF])
def test_resuming_is_exact(tmp_path, run, optimizer):
    recipe = support.tiny_recipe(tmp_path, *SGD, optimizer)
    support.train(recipe.with_values({"train.steps": 2}))
    support.assert_identical(
        support.stored(support.train(recipe), 3), support.stored(run(optimizer), 3)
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


def test_float8_without_torchao_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    with pytest.raises(api.UserError, match=r"meshloom\[float8\]"):
        run("transforms=[{type: float8}]")
