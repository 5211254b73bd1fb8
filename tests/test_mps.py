"""What can be shown of Apple's GPU without one: the stand-in device, with its limits."""

import functools
from pathlib import Path

import pytest
import torch
import yaml

import stand_in
import support
from meshloom.core import api, diagnose
from meshloom.core.builtin.mps import Mps
from meshloom.core.distributed import launcher
from support import LORA, SGD

DROPOUT = *SGD, *LORA, "lora.dropout=0.5", "train.steps=1"


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M3 Max")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 48 << 30)
    yield
    for name in ("_initialized", "device"):
        vars(torch.mps).pop(name, None)


@pytest.mark.usefixtures("mac")
def test_a_mac_chooses_its_gpu_and_is_told_what_needs_collectives(tmp_path):
    findings = {finding.subject: finding for finding in diagnose()}
    assert findings["devices"].detail == "1 mps (Apple M3 Max), 48 GiB"
    assert (findings["collectives"].ok, "one rank" in findings["collectives"].detail) == (
        True,
        True,
    )
    recipe = support.tiny_recipe(tmp_path, "train.accelerator=mps", "parallel.cpu_offload=true")
    with pytest.raises(api.UserError, match=r"no collectives.*cpu_offload"):
        support.train(recipe)


@pytest.mark.parametrize(("chip", "precision"), [("M1 Pro", "fp32"), ("M2", "bf16-mixed")])
def test_the_precision_follows_the_chip(monkeypatch, chip, precision):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: f"Apple {chip}")
    assert Mps().usual_precision() == precision


@functools.cache
def _operators():
    """torch's own table of which device implements what."""
    import torchgen

    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text(), yaml.CSafeLoader)
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def _runs_on_mps(name):
    entry = _operators()[name]
    keys = [key for joined in entry.get("dispatch", ()) for key in joined.split(", ")]
    if any(key == "MPS" or key.startswith("Composite") for key in keys):
        return True
    return (
        _runs_on_mps(entry["structured_delegate"]) if "structured_delegate" in entry else not keys
    )


def _like_a_mac(*recipes, mended=True):
    launcher.preload(support.PRELOAD)
    return launcher.run_ranks(1, stand_in.train_like_a_mac, recipes, mended)[0]


@pytest.mark.exhaustive
def test_training_needs_no_float64_and_no_operator_that_mps_lacks(tmp_path):
    cases = [
        ("llama", ("optimizer.state=bf16", "train.precision=bf16-mixed")),
        ("gpt2", ("optimizer={type: muon}", "model.dropout=true")),
        ("qwen3_moe", ("train.offload_activations=true",)),
        ("deepseek_v3", ()),
        ("gemma3_text", (*LORA, "lora.use_dora=true", "lora.init_lora_weights=pissa")),
        ("phi3", (*LORA, "lora.init_lora_weights=eva")),
        ("mistral", (*LORA, "lora.init_lora_weights=corda")),
        ("qwen3", (*LORA, "lora.quantize=nf4")),
        ("qwen2", (*LORA, "lora.quantize=int8")),
        ("llama", ("optimizer={type: adamw_8bit}", "model.config.intermediate_size=300")),
    ]
    short = "train.accelerator=stand_in", "train.steps=2", "train.batch_size=2"
    recipes = [
        support.tiny_recipe(tmp_path / str(index), *short, *keys, family=family)
        for index, (family, keys) in enumerate(cases)
    ]
    used = _like_a_mac(*recipes)
    assert {"bucketize.Tensor", "_fused_adamw_"} <= used
    assert not _runs_on_mps("_linalg_eigh")
    assert sorted(name for name in used if not _runs_on_mps(name)) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("mended", [True, False])
def test_recompute_repeats_the_dropout_of_a_generator_that_torch_overlooks(tmp_path, mended):
    recipes = [
        support.tiny_recipe(
            tmp_path / kind, *DROPOUT, "train.accelerator=stand_in", f"train.recompute={kind}"
        )
        for kind in ("none", "full")
    ]
    _like_a_mac(*recipes, mended=mended)
    kept, again = (support.first_gradients(Path(recipe.output)) for recipe in recipes)
    error = max(support.relative_error(again[name], kept[name]) for name in kept)
    assert error < 1e-6 if mended else error > 0.1
