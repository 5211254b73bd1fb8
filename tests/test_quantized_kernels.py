"""Quantised blocks have the same bytes and values on every device, whichever kernel runs."""

import os
import subprocess
import sys

import pytest
import torch
from bitsandbytes import functional

import support
from meshloom.core.utils.torch_private import DispatchMode
from meshloom.lora.blocks import kernels, reference
from meshloom.lora.codec import BlockCodec
from meshloom.lora.update import lazy

kinds = pytest.mark.parametrize("kind", ["nf4", "int8"])


def _blocks(kind):
    """Ordinary weights of many sizes, zeros, denormal numbers, and ties between two codes."""
    values = torch.randn(900, 64, generator=torch.Generator().manual_seed(1))
    values *= torch.logspace(-42, 3, 900)[:, None]
    return torch.cat([values, values.bfloat16().float(), kernels._trial_blocks(kind)])


@pytest.fixture
def unchecked():
    kernels._decoder.cache_clear()
    yield
    kernels._decoder.cache_clear()


@kinds
def test_the_bytes_and_values_are_those_of_bitsandbytes_on_a_cpu(kind):
    blocks = _blocks(kind)
    if kind == "nf4":
        codes, state = functional.quantize_4bit(blocks, blocksize=64, quant_type="nf4")
        scales, values = state.absmax, functional.dequantize_4bit(codes, state)
    else:
        codes, scales, _ = functional.int8_vectorwise_quant(blocks)
        values = functional.int8_vectorwise_dequant(codes, scales)
    parts = [part.reshape(len(blocks), -1).view(torch.uint8) for part in (codes, scales)]
    assert (data := kernels.encode(blocks, kind)).equal(torch.cat(parts, dim=1))
    assert reference.decode(data, kind, torch.float32).equal(values)
    assert kernels.decode(data, kind, torch.float32).equal(values)


@kinds
def test_the_check_sees_a_reciprocal_that_is_one_bit_off(kind, monkeypatch):
    blocks, reciprocal = kernels._trial_blocks(kind), torch.Tensor.reciprocal
    exact = reference.encode(blocks, kind)
    monkeypatch.setattr(torch.Tensor, "reciprocal", lambda x: reciprocal(x).nextafter(x * 0))
    assert support.relative_error(reference.encode(blocks, kind), exact) > 1e-3


@pytest.mark.usefixtures("unchecked")
def test_a_wrong_kernel_gives_way(monkeypatch, caplog):
    right = functional.dequantize_4bit
    monkeypatch.setattr(functional, "dequantize_4bit", lambda *given: right(*given).flip(1))
    data = reference.encode(_blocks("nf4"), "nf4")
    for _ in range(2):
        found = kernels.decode(data, "nf4", torch.float32)
        assert found.equal(reference.decode(data, "nf4", torch.float32))
    assert caplog.text.count("dequantising failed its check") == 1


@kinds
def test_decoding_is_one_operation(kind):
    codec, seen = BlockCodec(kind, (8, 128)), []
    data = codec.encoded(lazy(torch.randn(8, 128))).whole()

    class Record(DispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.extend([] if operation.is_view else [operation.name()])
            return operation(*args, **kwargs or {})

    with Record():
        codec.decode(data, torch.bfloat16)
    assert seen == ["meshloom::decode_blocks"]


@kinds
@pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="a GPU runs it")
def test_the_triton_kernel_gives_the_references_bits_under_the_interpreter(kind):
    pytest.importorskip("triton")
    from meshloom.lora.blocks import triton_decode

    for count in (1, 77):
        data = reference.encode(kernels._trial_blocks(kind)[-count:], kind)
        for dtype in (torch.float32, torch.float16):  # the interpreter truncates to bf16
            found = triton_decode.decode(data, kind, dtype)
            assert found.equal(reference.decode(data, kind, dtype))


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from meshloom.lora.blocks.triton_decode import BLOCK, INT8_STEP, ROWS, kernel

targets = [GPUTarget("cuda", arch, 32) for arch in (75, 80, 89, 90, 120)]
for target in [*targets, GPUTarget("hip", "gfx942", 64)]:
    for bits in (4, 8):
        constants = {"BITS": bits, "STEP": INT8_STEP, "BLOCK": BLOCK, "ROWS": ROWS}
        output = "*fp16" if target.arch == 75 else "*bf16"
        types = {"words": "*i32", "levels": "*fp32", "output": output, "count": "i32"}
        types |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, types, constants)
        print(triton.compile(source, target=target).metadata.shared)
"""


@pytest.mark.exhaustive
def test_the_triton_kernel_compiles_for_each_card(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    shared = subprocess.check_output([sys.executable, "-c", COMPILE]).split()
    assert [int(size) <= 48 << 10 for size in shared] == [True] * 12


@kinds
@pytest.mark.parametrize(
    "device", [pytest.param(k, marks=pytest.mark.requires(kind=k)) for k in ("cuda", "mps")]
)
def test_a_device_gives_the_cpus_bytes_and_values(device, kind, caplog):
    blocks = _blocks(kind)
    blocks = blocks[blocks.abs().amax(1) > 1e-20]
    data = kernels.encode(blocks.to(device), kind)
    assert data.cpu().equal(reference.encode(blocks, kind))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        expected = reference.decode(data.cpu(), kind, dtype)
        assert kernels.decode(data, kind, dtype).cpu().equal(expected)
    assert device == "mps" or "failed its check" not in caplog.text
