"""Activations that wait on the host, and the side stream that carries them and checkpoints."""

import contextlib
import functools
import threading
import weakref

import numpy as np
import pytest
import torch

import support
from meshloom.core import api
from meshloom.core.builtin.cpu import Cpu
from meshloom.core.recipe import registry
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.utils import side_stream
from meshloom.core.utils.side_stream import SideStream
from meshloom.core.utils.tensor_memory import TensorMemory
from meshloom.core.workflows.dry_run import peak_of_a_step
from support import LORA, SGD

OFFLOAD = "train.offload_activations=true"
SHORT = *SGD, "train.steps=2", "train.batch_size=3"
CPU = torch.device("cpu")
slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


class SlowDevice:
    """A device's module, whose side stream copies only when something waits for it.

    Until then a target holds NaN, and the copy fails if either of its tensors has been freed.
    """

    def __init__(self, patch):
        self.queued, self.events, self.is_on_side = [], [], threading.local()
        copy, build = torch.Tensor.copy_, SideStream.__init__

        def queue(target, source, non_blocking=False):
            if not (non_blocking and getattr(self.is_on_side, "value", False)):
                return copy(target, source)
            self.events.append("copy")
            self.queued.append((weakref.ref(target), weakref.ref(source)))
            return target.fill_(torch.nan if target.is_floating_point() else 1)

        def with_streams(stream, device):
            build(stream, device)
            stream.overlaps, stream._module, stream._stream = True, self, self.Stream(self, False)

        patch.setattr(torch.Tensor, "copy_", queue)
        patch.setattr(SideStream, "__init__", with_streams)
        patch.setattr(SideStream, "host_buffer", lambda _, n, dtype: torch.empty(n, dtype=dtype))

    class Stream:
        def __init__(self, device, computes):
            self.device, self.computes = device, computes

        def wait_stream(self, other):
            self.device.events.append("wait" if self.computes else "follow")
            while self.computes and self.device.queued:
                target, source = self.device.queued.pop()
                target().copy_(source())

    def current_stream(self):
        return self.Stream(self, True)

    def set_device(self, device):
        self.events.append("select")

    @contextlib.contextmanager
    def stream(self, stream):
        self.is_on_side.value = True
        yield
        self.is_on_side.value = False


def _assert_same_weights(folder, family, *keys, nproc=1):
    plain, offloaded = (
        support.train(support.tiny_recipe(folder / name, *SHORT, *more, family=family), nproc)
        for name, more in {"plain": keys, "offloaded": (*keys, OFFLOAD)}.items()
    )
    support.assert_identical(support.stored(offloaded, 2), support.stored(plain, 2))


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", LORA),
        ("llama", ("train.recompute=full",)),
        slow("llama", ("train.precision=bf16-mixed",)),
        slow("llama", ("train.fuse=false", "train.recompute=selective")),
        slow("llama", (*LORA, "lora.quantize=nf4", "lora.dropout=0.1")),
        slow("llama", ("train.compile=true",)),
        slow("qwen3_moe", ()),
        slow("gemma3_text", ()),
        slow("transformers", ()),
    ],
)
def test_copies_that_lag_change_no_bit(tmp_path, monkeypatch, family, keys):
    device = SlowDevice(monkeypatch)
    _assert_same_weights(tmp_path, family, *keys)
    assert "copy" in device.events
    assert device.events[device.events.index("copy") - 1] == "follow"


def test_the_slow_device_shows_a_wait_that_is_missing(tmp_path, monkeypatch):
    SlowDevice(monkeypatch)
    monkeypatch.setattr(SideStream, "finish", lambda stream: None)
    with pytest.raises(api.RunError, match="non-finite"):
        support.train(support.tiny_recipe(tmp_path, *SHORT, OFFLOAD))


@pytest.mark.distributed
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", ("parallel.dp_shard=2",)),
        ("llama", ("parallel.tp=2", "train.recompute=selective")),
        ("llama", ("parallel.cp=2",)),
        ("llama", ("parallel.pp=2", "model.config.num_hidden_layers=6")),
        ("llama", ("parallel={pp: 2, schedule: zbv}", "model.config.num_hidden_layers=8")),
        ("qwen3_moe", ("parallel={dp_shard: 2, ep: 2}",)),
    ],
)
def test_no_bit_changes_on_ranks(tmp_path, family, keys):
    _assert_same_weights(tmp_path, family, *keys, nproc=2)


@pytest.mark.parametrize("keys", [(*LORA, "train.recompute=full"), slow(LORA), slow(())])
def test_the_planner_predicts_what_stays_on_the_device(tmp_path, monkeypatch, keys):
    """The host's buffers are left out of the count."""
    count, on_host = TensorMemory._count, weakref.WeakSet()

    def host_buffer(_, size, dtype):
        with torch.utils._python_dispatch._disable_current_modes():
            buffer = torch.empty(size, dtype=dtype)
        on_host.add(buffer.untyped_storage())
        return buffer

    monkeypatch.setattr(SideStream, "host_buffer", host_buffer)
    monkeypatch.setattr(TensorMemory, "_count", lambda m, s: s in on_host or count(m, s))
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 12, "head_dim": 16}
    common = "data.max_length=128", "train.micro_batch_tokens=512", "train.batch_size=4"
    common += "train.recompute=none", *(f"model.config.{k}={n}" for k, n in sizes.items()), *keys
    rows, planning = np.zeros((4, 128), np.int64), registry.PLANNERS.load("search")().build()
    measured, predicted = [], []
    for more in ((), (OFFLOAD,)):
        recipe = support.tiny_recipe(tmp_path, *SGD, *common, *more)
        setup, examples = set_up_run(recipe, 1), [api.Example(row, row) for row in rows]
        measured.append(peak_of_a_step(setup, 0, examples, Cpu(), fake=False) / 2**20)
        workload = api.Workload.of(recipe, read_data=False)
        predicted.append(planning.predict(workload, api.Machine("H100", 1, 1, 80)).peak_memory_mb)
    print(measured, predicted)
    assert measured[1] < 0.95 * measured[0]
    assert predicted == pytest.approx(measured, rel=0.05)


def test_a_save_follows_the_update_and_passes_through_a_small_buffer(monkeypatch):
    device, sizes = SlowDevice(monkeypatch), []
    allocate = SideStream.host_buffer
    monkeypatch.setattr(SideStream, "host_buffer", lambda *a: sizes.append(a[1]) or allocate(*a))
    monkeypatch.setattr(side_stream, "_STAGING_BYTES", 100)
    values = torch.randn(11, 20)[:, 3:11]
    copy = SideStream(CPU).to_host(values)
    assert (copy.equal(values), copy.is_contiguous()) == (True, True)
    assert (sizes, device.events) == ([24], ["select"])
    assert SideStream(CPU).to_host(values[2, 3]).equal(values[2, 3])  # a buffer may be a scalar


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=pytest.mark.requires(kind=k)) for k in ("cuda", "npu")]
)
def test_a_device_copies_what_its_queued_kernels_leave(kind):
    device = registry.ACCELERATORS.load(kind)().build(0, 1)
    stream, values = SideStream(device), torch.zeros(8192, 4096, device=device)
    for _ in range(200):
        values.add_(1)
    stream.follow()
    assert stream.host_buffer(4, torch.float32).is_pinned()
    assert stream.to_host(values).unique().tolist() == [200]
