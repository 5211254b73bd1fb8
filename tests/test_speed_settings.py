"""What a run reports of its speed, and what it chooses in order to be fast."""

import json
import threading

import probes
import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

import support
from meshloom.core import api
from meshloom.core.builtin.cpu import Cpu
from meshloom.core.checkpoint.manifest import TrainProgress
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.training import tuning
from meshloom.core.training.metrics import FlopCounter
from meshloom.core.training.prefetch import Prefetcher

AUTO = "train.micro_batch_tokens=auto"


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_products_are_counted_as_torch_counts_them(tmp_path, family):
    recipe = support.tiny_recipe(tmp_path, "train.fuse=false", family=family)
    extra = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with (
        probes.built(RankInfo(), recipe) as (train_module, examples),
        FlopCounterMode(display=False, custom_mapping=extra) as counter,
    ):
        result = train_module.train_batch(examples, 0.1)
    counts = counter.get_flop_counts()["Global"]
    products = sum(
        count
        for operation, count in counts.items()
        if str(operation).partition(".")[2] in ("mm", "addmm", "addmm_")
    )
    work, lengths = FlopCounter.of(set_up_run(recipe, 1)), [len(e.input_ids) for e in examples]
    attention = 4 * 12 * 32 * sum(n * (n + 1) // 2 for n in lengths)
    assert work.of_step(result, sum(lengths)) == pytest.approx(products + attention, rel=1e-3)


def test_metrics_and_a_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(Cpu, "peak_flops", lambda self, dtype: 1e12)
    run = support.train(support.tiny_recipe(tmp_path, "train.profile=true", "train.steps=4"))
    line = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert line["tokens_per_s"] == pytest.approx(line["tokens"] / line["step_time_s"])
    assert line["mfu"] == pytest.approx(line["tflops"])
    assert 0 < line["data_wait_s"] < line["step_time_s"]
    (trace,) = (run / "profile").iterdir()
    assert trace.name == "step-3-rank-0.json"
    assert "Projections" in {
        event["name"] for event in json.loads(trace.read_text())["traceEvents"]
    }


class _Numbers:
    def __init__(self):
        self.asked = threading.Semaphore(0)

    def __len__(self):
        return 5

    def read(self, epoch, start, stop):
        self.asked.release()
        if (epoch, start) == (1, 3):
            raise api.UserError("unreadable")
        return [(epoch, index) for index in range(start, stop)]


def test_the_next_batch_is_read_ahead_and_fails_in_its_own_step():
    prefetcher, progress = Prefetcher(numbers := _Numbers(), 3, last_step=9), TrainProgress()
    assert prefetcher.advance(progress) == [(0, 0), (0, 1), (0, 2)]
    assert all(numbers.asked.acquire(timeout=60) for _ in range(2))
    assert [prefetcher.advance(progress)[-1] for _ in range(2)] == [(0, 4), (1, 2)]
    with pytest.raises(api.UserError, match="unreadable"):
        prefetcher.advance(progress)
    assert (progress.step, progress.epoch, progress.position) == (3, 1, 3)


def _chosen(folder, key, *overrides):
    stop = "callbacks={scripted: {stop_at: 1}}"
    run = support.train(support.tiny_recipe(folder, AUTO, stop, *overrides))
    return yaml.safe_load((run / "recipe.yaml").read_text())["train"][key]


def test_only_a_long_run_compiles(tmp_path, monkeypatch):
    monkeypatch.setattr(Cpu, "peak_flops", lambda self, dtype: 1e7)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.setattr(Cpu, "compile_gain", lambda self: 0.1)
    assert _chosen(tmp_path / "short", "compile", "train.steps=100") is False
    assert _chosen(tmp_path / "long", "compile", "train.steps=10000") is True
    with monkeypatch.context() as broken:
        broken.setattr(torch, "compile", lambda function: lambda *_: 1 / 0)
        assert _chosen(tmp_path / "fails", "compile", "train.steps=10000") is False
    monkeypatch.setattr(Cpu, "compile_gain", lambda self: 0.0)
    assert _chosen(tmp_path / "cannot", "compile", "train.steps=10000") is False


def test_the_micro_batch_size_is_measured_once_on_a_machine(tmp_path, monkeypatch):
    def choose(name, seconds_for_rows, *overrides):
        monkeypatch.setattr(tuning, "_seconds", lambda work: seconds_for_rows(len(work())))
        return _chosen(tmp_path / name, "micro_batch_tokens", "train.steps=1000", *overrides)

    monkeypatch.setattr(Cpu, "peak_flops", lambda self, dtype: 1e7)
    monkeypatch.setattr(Cpu, "micro_batch_tokens", 32)
    monkeypatch.setenv("MESHLOOM_CACHE", str(tmp_path / "cache"))
    assert choose("overhead", lambda rows: 100 + rows) == 64
    assert choose("remembered", lambda rows: rows**2) == 64
    assert choose("dropout", lambda rows: 100 + rows, "model.dropout=true") == 32
    monkeypatch.setenv("MESHLOOM_CACHE", str(tmp_path / "another"))
    assert choose("cache-bound", lambda rows: rows**2) == 16
    monkeypatch.setenv("MESHLOOM_CACHE", str(tmp_path / "a third"))
    assert choose("flat", lambda rows: 1 + rows) == 32


@pytest.mark.exhaustive
@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_a_block_is_not_compiled_again_for_other_lengths_or_layers(tmp_path, recompute):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def count(steps, layers):
        keys = "train.compile=true", f"train.steps={steps}", f"train.recompute={recompute}"
        depth = f"model.config.num_hidden_layers={layers}"
        recipe = support.tiny_recipe(tmp_path / str(layers), *keys, depth)
        with torch.compiler.set_stance(force_backend=backend):
            support.train(recipe)
        return len(graphs)

    torch.compiler.reset()
    assert 0 < count(1, 1) == count(12, 3)
