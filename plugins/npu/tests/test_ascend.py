"""The plugin on a host without torch_npu, and on one with devices."""

import importlib.util
from email.message import Message
from types import SimpleNamespace

import pytest
import torch

from meshloom.core import api
from meshloom.core.distributed.rank_info import choose_accelerator
from meshloom.core.recipe import registry


@pytest.mark.skipif(bool(importlib.util.find_spec("torch_npu")), reason="torch_npu is installed")
def test_without_torch_npu_it_is_passed_over_or_says_what_to_install():
    assert choose_accelerator("auto", 1)[0] != "npu"
    with pytest.raises(api.UserError, match=r"which has 0\. Install CANN.*torch-npu"):
        choose_accelerator("npu", 1)


def test_without_the_plugin_the_error_names_the_extra(monkeypatch):
    described = Message()
    described["Provides-Extra"] = "npu"
    meshloom = SimpleNamespace(metadata=described)
    registry.ACCELERATORS.names()  # scanned before the distributions are replaced
    monkeypatch.setattr(registry.metadata, "distributions", lambda name: [meshloom])
    assert 'pip install "meshloom[npu]"' in registry.ACCELERATORS.missing("npu")
    assert "pip install" not in registry.ACCELERATORS.missing("tpu")


@pytest.mark.requires(devices=1, kind="npu")
def test_the_device_is_described_and_its_memory_measured():
    _, accelerator = choose_accelerator("npu", 1)
    device = accelerator.build(0, 1)
    values = torch.ones(1 << 22, device=device)
    assert (values.device.type, values.sum().item()) == ("npu", 1 << 22)
    assert values.nbytes <= accelerator.peak_memory() < accelerator.memory()
    assert accelerator.describe().startswith("Ascend")
    if accelerator.has_fast_bf16():
        assert (values[:8].bfloat16() * 2).sum().item() == 16
