"""The Ascend table on the CPU, over the formulas that torch_npu's manual gives its operators."""

import collections
import dataclasses
import itertools
import logging

import pytest
import torch
from interpreted_gpu import InterpretedGpu

import support
from meshloom.core.kernels import table
from meshloom.npu.kernels import kernel_table
from support import SGD


@dataclasses.dataclass
class ByTheManual:
    calls: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def npu_rms_norm(self, x, gamma, epsilon):
        self.calls["norm"] += 1
        rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return x * rstd * gamma, rstd

    def npu_rms_norm_backward(self, dy, x, gamma, rstd):
        self.calls["norm_backward"] += 1
        along = (dy * gamma * x).mean(-1, keepdim=True)
        return dy * gamma * rstd - x * along * rstd**3, (dy * x * rstd).sum(0)

    def npu_rotary_mul(self, x, r1, r2):
        self.calls["rotary"] += 1
        assert r1.shape == r2.shape == (1, x.shape[1], 1, x.shape[3])
        x1, x2 = x.chunk(2, -1)
        return r1 * x + r2 * torch.cat((-x2, x1), dim=-1)

    def npu_fusion_attention(self, q, k, v, head_num, layout, *, atten_mask, scale, **lengths):
        self.calls["attention"] += 1
        assert (layout, head_num, atten_mask.dtype) == ("TND", q.shape[1], torch.bool)
        assert atten_mask.equal(~torch.ones(2048, 2048, dtype=torch.bool).tril())
        before = {3: len(k), 4: lengths.get("pre_tockens")}[lengths["sparse_mode"]]
        edges = (itertools.pairwise([0, *lengths[f"actual_seq_{x}len"]]) for x in ("q", "kv"))
        hidden = torch.ones(len(q), len(k), dtype=torch.bool)
        for (top, bottom), (left, right) in zip(*edges, strict=True):
            back = torch.arange(top - bottom, 0)[:, None] - torch.arange(left - right, 0)
            hidden[top:bottom, left:right] = (back < 0) | (back > before)
        k, v = (x.repeat_interleave(head_num // x.shape[1], 1) for x in (k, v))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf)
        return (torch.einsum("hqk,khd->qhd", scores.softmax(-1), v),)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_run_through_the_table_equals_plain_torch(tmp_path, monkeypatch, caplog, family):
    def run(name, key):
        keys = *SGD, "model.config.num_hidden_layers=1", key
        return support.train(support.tiny_recipe(tmp_path / name, *keys, family=family))

    manual = ByTheManual()
    monkeypatch.setattr(InterpretedGpu, "kernels", lambda self, device: kernel_table(manual))
    monkeypatch.setattr(logging.getLogger("meshloom"), "propagate", True)
    table.kernels_of.cache_clear()
    fast = run("fast", "train.accelerator=interpreted_gpu")
    table.kernels_of.cache_clear()
    support.assert_same_run(fast, run("plain", "train.fuse=false"))
    assert "failed its check" not in caplog.text
    assert len(manual.calls) == 4
    assert min(manual.calls.values()) > 4  # more than the checks make
