"""The kernels in C, against torch in float64."""

import ctypes
import functools
import logging
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from meshloom.core.builtin.cpu import Cpu
from meshloom.core.kernels import pointwise
from meshloom.core.kernels.attention import Sequences
from meshloom.core.kernels.cpu import compiler, native
from meshloom.core.kernels.cpu.attention import CpuAttention
from meshloom.core.kernels.cpu.native import VarlenArgs
from meshloom.core.kernels.table import DeviceKernels
from meshloom.core.utils.torch_private import leaves

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@functools.cache
def _of_width(lanes):
    return ctypes.CDLL(str(compiler._built("gcc", (*compiler._FLAGS, f"-DLANES={lanes}"))))


@pytest.fixture(params=[4, 8, 16], ids="{} lanes".format)
def lanes(request, monkeypatch):
    """gcc computes a vector of any width with those that this processor has."""
    monkeypatch.setattr(compiler, "load", functools.partial(_of_width, request.param))


def _in_c(*arguments):
    return CpuAttention.apply(*arguments, True, None)


def _kernels(**options):
    return DeviceKernels(Cpu().kernels(torch.device("cpu")), **options)


def _case(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    queries = rng.choices([1, 5, 31, 32, 33, 64, 107], k=rng.choice([1, 3, 9]))
    keys = [rows + rng.choice([0, 0, 1, 40]) for rows in queries]
    (heads, kv_heads), size = rng.choice([(2, 2), (6, 2), (3, 1)]), rng.choice([32, 96])
    args = VarlenArgs(queries, keys, rng.choice([None, 0.3]), rng.choice([None, None, 1, 7, 45]))
    shapes = (sum(queries), heads), (sum(keys), kv_heads), (sum(keys), kv_heads)
    # Views, as a family with one projection for q, k and v has them.
    states = [torch.randn(*shape, 2 * size, generator=generator)[..., :size] for shape in shapes]
    return states, args


def _each_alone(query, key, value, args):
    outputs = []
    for parts in zip(query.split(args.queries), *(x.split(args.keys) for x in (key, value))):  # noqa: B905
        q, k, v = (part.transpose(0, 1) for part in parts)
        back = torch.arange(k.shape[1])[-q.shape[1] :, None] - torch.arange(k.shape[1])
        visible = (back >= 0) & (back < (args.window or 999))
        output = scaled_dot_product_attention(q, k, v, visible, scale=args.scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def _with_gradients(function, inputs, dtype, *settings):
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    output = function(*inputs, *settings)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    return [x.detach().double() for x in (output, *torch.autograd.grad(output, inputs, upstream))]


@pytest.mark.parametrize("seed", range(25))
def test_attention_and_its_gradients(lanes, seed):
    states, args = _case(seed)
    assert native.fits_attention(*states, args)
    found = _with_gradients(_in_c, states, torch.float32, args)
    expected = _with_gradients(_each_alone, states, torch.float64, args)
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=1e-5 * max(other.abs().max().item(), 1))
    again = _with_gradients(_in_c, states, torch.float32, args)
    assert all(map(torch.equal, found, again))


def test_scores_far_apart_do_not_overflow(lanes):
    (query, *others), args = _case(0)
    found = _in_c(query * 1e4, *others, args)
    expected = _each_alone(query.double() * 1e4, *(x.double() for x in others), args)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize("damaged", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_attention_does_not_hide_a_value_that_is_not_finite(lanes, damaged, value):
    states = [torch.ones(40, 1, 32) for _ in range(3)]
    states[damaged][35, 0, 3] = value
    output = _in_c(*states, VarlenArgs([40], [40], None, None))
    assert not output[35].isfinite().all()


@pytest.mark.parametrize(
    ("query", "key", "args"),
    [
        ((4, 2, 16), (4, 2, 16), VarlenArgs([4], [4], None, None)),
        ((4, 3, 32), (4, 2, 32), VarlenArgs([4], [4], None, None)),
        ((4, 2, 64), (4, 2, 32), VarlenArgs([4], [4], None, None)),
        ((4, 2, 32), (4, 2, 32), VarlenArgs([4], [5], None, None)),
        ((4, 2, 32), (4, 2, 32), VarlenArgs([3, 1], [2, 2], None, None)),
        ((4, 2, 32), (4, 2, 32), VarlenArgs([4], [4], None, -1)),
    ],
)
def test_what_does_not_fit_never_reaches_c(query, key, args):
    assert not native.fits_attention(torch.ones(query), torch.ones(key), torch.ones(key), args)


@pytest.mark.parametrize("spread", [0.1, 4, 200])
def test_the_gate_and_its_gradients(lanes, spread):
    inputs = torch.randn(2, 5, 272, generator=torch.Generator().manual_seed(1)) * spread
    inputs[0, 0, :2] = torch.tensor([0.0, torch.nan])
    assert native.gate(*inputs) is not None
    found = _with_gradients(
        functools.partial(pointwise.gated, _kernels(check=False)), inputs, torch.float32
    )
    expected = _with_gradients(lambda a, b: silu(a) * b, inputs, torch.float64)
    torch.testing.assert_close(found, expected, rtol=3e-6, atol=1e-6 * spread, equal_nan=True)


def test_the_norm_and_the_rotation_and_their_gradients(lanes):
    kernels, generator = _kernels(check=False), torch.Generator().manual_seed(1)
    states, weight = (
        torch.randn(5, 3, 96, generator=generator),
        torch.randn(288, generator=generator),
    )
    cos, sin = torch.randn(2, 5, 1, 96, generator=generator)
    assert native.norm(states.flatten(1), weight, 0.1) is not None
    assert native.rotary(states, cos, sin, False) is not None

    def fused(states, weight):
        rows = pointwise.rotate(kernels, states, cos, sin).flatten(1)
        return pointwise.rms_norm(kernels, rows, weight, 0.1, recomputable=False)

    def plain(states, weight):
        rows = states * cos + torch.cat([-states[..., 48:], states[..., :48]], dim=-1) * sin
        return torch.nn.functional.rms_norm(rows.flatten(1), [288], weight, 0.1)

    found = _with_gradients(fused, (states, weight), torch.float32)
    expected = _with_gradients(plain, (states, weight), torch.float64)
    torch.testing.assert_close(found, expected, rtol=3e-6, atol=3e-6)


def test_bf16_gives_the_result_of_fp32_rounded_once(lanes):
    generator = torch.Generator().manual_seed(2)
    first, second, third = torch.randn(3, 6, 128, generator=generator).bfloat16()
    first[0, :3] = torch.tensor([torch.nan, torch.inf, 3e38])
    states, args = _case(3)
    table = torch.tensor([[4, 2, 0], [1, 5, 3]]), torch.tensor([3, 2])
    calls = [
        (native.gate, first, second),
        (native.gate_backward, first, second, third),
        (native.norm, second, third[0], 0.1),
        (native.norm_backward, first, second, torch.rand(6, 1), third[0], True),
        (native.rotary, first.view(6, 2, 64), second[:, None, :64], third[:, None, :64], False),
        (native.attention_forward, *(x.bfloat16() for x in states), args),
        (
            native.cached_attention,
            *(x.view(-1, 2, 64) for x in (second[:2], second, third)),
            *(*table, None, None, None, None),
        ),
    ]
    for kernel, *given in calls:
        wide = [x.float() if getattr(x, "dtype", 0) == torch.bfloat16 else x for x in given]
        found, expected = (leaves(kernel(*arguments)) for arguments in (given, wide))
        assert found[0].dtype == torch.bfloat16
        expected = [other.to(one.dtype) for one, other in zip(found, expected, strict=True)]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(12))
def test_the_product(lanes, seed, monkeypatch):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count, depth, columns = (
        rng.choice([0, 1, 6, 29]),
        rng.choice([3, 577, 1200]),
        rng.choice([416, 800]),
    )
    rows = torch.randn(count, depth + 2, generator=generator)[:, 1:-1]
    matrix = torch.randn(depth, columns, generator=generator)
    matrix = matrix.T.contiguous().T if seed & 1 else matrix
    start = torch.randn(count, columns, generator=generator) if seed & 2 else None

    def on(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return native.product(None if start is None else start.clone(), rows, matrix, 0.5)

    expected = rows.double() @ matrix.double() / 2 + (0 if start is None else start)
    torch.testing.assert_close(on(1).double(), expected, rtol=0, atol=2e-6 * depth**0.5 * 4)
    assert on(1).equal(on(2))


@pytest.mark.parametrize("seed", range(24))
def test_the_product_in_bf16(seed, monkeypatch):
    if not compiler.load().most_bf16_depth():
        pytest.skip("needs AVX-512 with bf16")
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count, depth = rng.choice([0, 1, 6, 29]), rng.choice([1, 16, 131, 576, 4096])
    columns = rng.choice([128, 176, 224] + [16] * (depth > 128))

    def amid_nan(*shape):
        whole = torch.full([2 * size + 2 for size in shape], torch.nan, dtype=torch.bfloat16)
        step = 2 if seed % 5 == 4 else 1
        inner = whole[1 : 1 + shape[0], 1 : 1 + step * shape[1] : step]
        return inner.copy_(torch.randn(shape, generator=generator))

    rows = amid_nan(count, depth)
    matrix = amid_nan(columns, depth).T if seed & 1 else amid_nan(depth, columns)
    start = amid_nan(count, columns).contiguous() if seed & 2 else None

    def on(threads, chosen=slice(None)):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        total = None if start is None else start[chosen].clone()
        return native.product(total, rows[chosen], matrix, 0.5)

    expected = rows.double() @ matrix.double() / 2 + (0 if start is None else start)
    torch.testing.assert_close(on(1).double(), expected, rtol=2**-8, atol=8e-6 * depth**0.5)
    assert on(1).equal(on(2))
    assert on(1)[-1:].equal(on(3, slice(-1, None)))


def test_a_bf16_product_deeper_than_its_panel_is_left_to_torch():
    depth = compiler.load().most_bf16_depth() + 1
    rows, matrix = torch.ones(2, depth).bfloat16(), torch.ones(depth, 128).bfloat16()
    assert native.product(None, rows, matrix, 1) is None


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(compiler, "load", compiler.load.__wrapped__)
    monkeypatch.setattr(logging.getLogger("meshloom"), "propagate", True)


def _attention_is_right():
    states, args = _case(1)
    torch.testing.assert_close(_in_c(*states, args), _each_alone(*states, args))


def test_without_gcc_torch_does_the_work(unbuilt, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert compiler.load() is None
    _attention_is_right()
    assert not caplog.text


def test_a_failed_build_is_reported_and_torch_does_the_work(unbuilt, monkeypatch, caplog):
    monkeypatch.setattr(compiler, "_FLAGS", ("-fno-such-option",))
    _attention_is_right()
    assert "could not be built" in caplog.text
    assert "no-such-option" in caplog.text


def test_it_is_built_once_and_not_loaded_from_where_others_can_write(unbuilt, caplog):
    file = Path(compiler.load()._name)
    inode = file.stat().st_ino
    assert Path(compiler.load()._name).stat().st_ino == inode
    file.parent.chmod(0o777)
    assert compiler.load() is None
    assert "Others could write" in caplog.text


def test_a_damaged_library_is_built_again_by_the_next_run(unbuilt, caplog):
    compiler._built("gcc", compiler._FLAGS).write_bytes(b"")
    assert compiler.load() is None
    assert "TMPDIR" in caplog.text
    assert compiler.load() is not None


@pytest.mark.parametrize("kernel", ["attention", "gate"])
def test_a_kernel_that_computes_something_else_is_not_used(unbuilt, monkeypatch, caplog, kernel):
    def gradients():
        states = torch.randn(3, 9, 8, 32, generator=torch.Generator().manual_seed(0))
        if kernel == "gate":
            gated = functools.partial(pointwise.gated, _kernels())
            return _with_gradients(gated, states[:2].flatten(2), torch.float32)
        settings = Sequences([np.arange(9)], [0], torch.from_numpy), None, None, None, None
        return _with_gradients(_kernels().attention, states, torch.float32, *settings)

    expected, right = gradients(), getattr(native, backward := f"{kernel}_backward")
    assert not caplog.text
    monkeypatch.setattr(native, backward, lambda *given: [x * 1.01 for x in right(*given)])
    torch.testing.assert_close(gradients(), expected, rtol=1e-5, atol=1e-5)
    assert "failed its check" in caplog.text


def test_saved_tensors_that_a_hook_narrowed_do_not_reach_c():
    states, args = _case(1)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda kept: kept):
        output = _in_c(*(x.clone().requires_grad_() for x in states), args)
    with pytest.raises(RuntimeError, match="Half"):
        output.sum().backward()
