"""What must hold on real devices. `nox -s accelerator` runs these and the layout tests there."""

import logging
import types

import probes
import pytest
import torch

import support
from meshloom.core import api, diagnose, generate
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.kernels import table
from meshloom.core.recipe import registry
from support import LORA, SGD

KINDS = ("cuda", "mps", "npu")
on_devices = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.requires(devices=1, kind=kind)) for kind in KINDS]
)


@on_devices
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "qwen3_moe", "gemma3_text", "phi3", "deepseek_v3", "transformers"]
)
@pytest.mark.parametrize(
    "settings",
    [
        (),
        LORA,
        ("train.recompute=full",),
        pytest.param(("train.compile=true",), marks=pytest.mark.exhaustive),
        ("parallel.cpu_offload=true",),
        ("train.offload_activations=true",),
        (*LORA, "lora.quantize=nf4"),
    ],
)
def test_the_device_equals_the_cpu(tmp_path, kind, family, settings):
    if kind == "mps" and "parallel.cpu_offload=true" in settings:
        pytest.skip("FSDP needs collectives")

    def run(folder, *more):
        return support.train(support.tiny_recipe(tmp_path / folder, *SGD, *more, family=family))

    on_cpu = run("cpu", *(key for key in settings if key.startswith("lora")))
    support.assert_same_run(
        run(kind, f"train.accelerator={kind}", *settings), on_cpu, tolerance=1e-4
    )


@on_devices
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 0.1), ("16-mixed", 0.01)])
def test_mixed_precision_on_the_device(tmp_path, kind, precision, tolerance):
    settings = f"train.accelerator={kind}", f"train.precision={precision}", "train.loss_scale=1024"
    mixed = support.train(support.tiny_recipe(tmp_path / "mixed", *SGD, *settings))
    exact = support.train(support.tiny_recipe(tmp_path / "exact", *SGD))
    support.assert_close(support.first_gradients(mixed), support.first_gradients(exact), tolerance)


@on_devices
def test_a_run_moves_between_the_cpu_and_the_device(tmp_path, kind):
    support.train(support.tiny_recipe(tmp_path, "callbacks.scripted.stop_at=1"))
    settings = "train.accelerator=auto", "train.recompute=auto"
    run = support.train(support.tiny_recipe(tmp_path, *settings))
    unbroken = support.train(support.tiny_recipe(tmp_path / "unbroken"))
    assert support.values_of(run) == pytest.approx(support.values_of(unbroken), rel=1e-4)
    assert f"accelerator: {kind}" in (run / "recipe.yaml").read_text()
    assert generate(run, "a", max_new_tokens=3) == generate(unbroken, "a", max_new_tokens=3)


@on_devices
def test_doctor_on_the_device(kind):
    findings = {finding.subject: finding for finding in diagnose()}
    assert kind in findings["devices"].detail
    assert findings["collectives"].ok


@pytest.mark.parametrize("kind", KINDS)
def test_more_ranks_than_devices_are_refused(tmp_path, kind):
    too_many = registry.ACCELERATORS.load(kind)().count() + 1
    with pytest.raises(api.UserError, match=f"needs {too_many} {kind} device"):
        support.train(support.tiny_recipe(tmp_path, f"train.accelerator={kind}"), too_many)


@pytest.mark.parametrize(
    ("card", "capability", "precision", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", (8, 0), "bf16-mixed", 312),
        ("NVIDIA H100 PCIe", (9, 0), "bf16-mixed", 756),
        ("NVIDIA RTX A1000", (8, 6), "bf16-mixed", None),
        ("NVIDIA H100 80GB HBM3", (9, 0), "bf16-mixed", 989),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), "bf16-mixed", None),
        ("NVIDIA GeForce RTX 4090", (8, 9), "bf16-mixed", 165.2),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9), "bf16-mixed", None),
        ("NVIDIA GeForce RTX 5090", (12, 0), "bf16-mixed", 209.5),
        ("NVIDIA L4", (8, 9), "bf16-mixed", 121),
        ("NVIDIA L40", (8, 9), "bf16-mixed", None),
        ("Tesla T4", (7, 5), "16-mixed", 65),
        ("AMD Instinct MI300X", (9, 4, "gfx942:sramecc+:xnack-"), "bf16-mixed", 1300),
        ("AMD Instinct MI250X/MI250", (9, 0, "gfx90a:sramecc+:xnack-"), "bf16-mixed", 191.5),
        ("AMD Radeon RX 7900 XTX", (11, 0, "gfx1100"), "bf16-mixed", None),
        ("AMD Radeon RX 6800", (10, 3, "gfx1030"), "16-mixed", None),
        ("NVIDIA GeForce GTX 1080", (6, 1), "fp32", None),
    ],
)
def test_what_follows_from_a_cards_name(card, capability, precision, tflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability[:2])
    if card.startswith("AMD"):
        properties = types.SimpleNamespace(gcnArchName=capability[2])
        monkeypatch.setattr(torch.version, "hip", "7.2")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)
    cuda = registry.ACCELERATORS.load("cuda")()
    assert cuda.usual_precision() == precision
    assert cuda.peak_flops(torch.bfloat16) == (tflops and tflops * 1e12)


@pytest.mark.requires(kind="cuda")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("auto", 0.1)])
@pytest.mark.parametrize(("family", "keys"), [("llama", LORA), ("mixtral", ())])
def test_no_kernel_gives_way(tmp_path, monkeypatch, caplog, family, keys, precision, tolerance):
    """At a real head size, on one step without and one with shared prefixes."""
    rows = support.token_rows(14, longest=300)
    for row in rows[7:]:
        row["input_ids"], row["labels"] = ([*range(150), *row[key]] for key in row)
    sizes = "hidden_size=256", "head_dim=128", "intermediate_size=512", "num_hidden_layers=2"
    common = *SGD, *keys, *(f"model.config.{size}" for size in sizes), "train.steps=2"
    common += (f"data.train={support.write_rows(tmp_path / 'rows.jsonl', rows)}",)
    common += "train.micro_batch_tokens=4096", "model.config.initializer_range=0.02"

    def run(name, *more):
        folder = support.train(support.tiny_recipe(tmp_path / name, *common, *more, family=family))
        return support.stored(folder, 2, "optimizer/")

    monkeypatch.setattr(logging.getLogger("meshloom"), "propagate", True)
    table.kernels_of.cache_clear()
    found = run(
        "gpu", "train.accelerator=cuda", f"train.precision={precision}", "train.loss_scale=1024"
    )
    assert "failed its check" not in caplog.text
    support.assert_close(found, run("cpu"), tolerance)


@pytest.mark.requires(kind="cuda")
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_step_waits_for_the_gpu_once(tmp_path, family):
    if family == "mixtral" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no grouped product")
    recipe = support.tiny_recipe(
        tmp_path, "train.accelerator=cuda", "train.precision=auto", family=family
    )
    with probes.built(RankInfo(), recipe) as (train_module, examples):
        train_module.train_batch(examples, 0.1)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as waits:
                train_module.train_batch(examples, 0.1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1, [f"{wait.filename}:{wait.lineno}" for wait in waits]
