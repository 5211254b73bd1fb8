"""A Function that supports everything, and variants of it with one mistake each."""

from typing import ClassVar, get_args

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from meshloom.core import api

_EVERYTHING = frozenset(get_args(api.AutogradFeature))


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, y):
        return x * x * y

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, upstream):
        x, y = ctx.saved_tensors
        return 2 * x * y * upstream, x * x * upstream

    @staticmethod
    def jvp(ctx, dx, dy):
        x, y = ctx.saved_tensors
        return 2 * x * y * dx + x * x * dy


class SoundProduct(api.AutogradFunction):
    supports: ClassVar = _EVERYTHING
    methods: ClassVar = {}
    """What replaces those of `_Product`."""

    def build(self):
        return _variant(type(self))

    def samples(self, draw):
        yield draw.floats(draw.rows, 3), draw.floats(draw.rows, 3)

    def reference(self, x, y):
        return x * x * y


_variants = {}


def _variant(entry):
    if entry not in _variants:
        methods = {k: staticmethod(v) if callable(v) else v for k, v in entry.methods.items()}
        _variants[entry] = type(entry.__name__, (_Product,), methods)
    return _variants[entry]


class WrongValue(SoundProduct):
    methods: ClassVar = {"forward": lambda x, y: x * y}


class WrongInBfloat16(SoundProduct):
    methods: ClassVar = {"forward": lambda x, y: (x * x * y + 100) - 100}


class WrongGradient(SoundProduct):
    methods: ClassVar = {"backward": lambda ctx, up: _Product.backward(ctx, up)[::-1]}


def _spend_the_saved(ctx, upstream):
    x, y = (saved.data for saved in ctx.saved_tensors)
    to_y = x * x * upstream
    return x.mul_(2) * y * upstream, to_y


class SpendsWhatItSaved(SoundProduct):
    methods: ClassVar = {"backward": _spend_the_saved}


class SpendsTheUpstream(SoundProduct):
    methods: ClassVar = {"backward": lambda ctx, up: _Product.backward(ctx, up.mul_(2) / 2)}


def _detached(ctx, upstream):
    x, y = (saved.detach() for saved in ctx.saved_tensors)
    return 2 * x * y * upstream, x * x * upstream


class DetachedBackward(SoundProduct):
    methods: ClassVar = {"backward": _detached}


class OnceDifferentiable(SoundProduct):
    supports: ClassVar = _EVERYTHING - {"double_backward"}
    methods: ClassVar = {"backward": once_differentiable(_Product.backward)}


class WrongTangent(SoundProduct):
    methods: ClassVar = {"jvp": lambda ctx, dx, dy: dx}


class WrongUndeclaredTangent(WrongTangent):
    supports: ClassVar = _EVERYTHING - {"forward_mode"}


class NoBatchRule(SoundProduct):
    methods: ClassVar = {"generate_vmap_rule": False}


class WrongBatchRule(SoundProduct):
    methods: ClassVar = {
        "generate_vmap_rule": False,
        "vmap": lambda info, dims, x, y: (_Product.apply(x, y), 0),
    }


class Overwrites(SoundProduct):
    methods: ClassVar = {"forward": lambda x, y: x.data.mul_(x * y).clone()}


class NotMarkedDirty(Overwrites):
    in_place: ClassVar = (0,)


class UnmarkedOutput(SoundProduct):
    non_differentiable: ClassVar = (0,)


class MarkedOutput(SoundProduct):
    methods: ClassVar = {"setup_context": lambda ctx, _, out: ctx.mark_non_differentiable(out)}


class IgnoresStrides(SoundProduct):
    methods: ClassVar = {"forward": lambda x, y: x * x * y.as_strided(y.shape, (3, 1))}


class NeedsARow(SoundProduct):
    methods: ClassVar = {"forward": lambda x, y: x * x * y + 0 * x.max()}


class NoEmptySample(SoundProduct):
    def samples(self, draw):
        yield draw.floats(2, 3), draw.floats(2, 3)


class NoSample(SoundProduct):
    def samples(self, draw):
        return ()


class UnknownDtype(SoundProduct):
    dtypes: ClassVar = ("fp32",)


def _through_a_product(ctx, upstream):
    return _Product.backward(ctx, upstream @ torch.eye(3, dtype=ctx.saved_tensors[1].dtype))


class MixesDtypes(SoundProduct):
    methods: ClassVar = {
        "forward": lambda x, y: (x * x * y) @ torch.eye(3, dtype=y.dtype),
        "backward": _through_a_product,
    }


class UnpacksTwice(SoundProduct):
    methods: ClassVar = {
        "backward": lambda ctx, up: ctx.saved_tensors and _Product.backward(ctx, up)
    }


class WrongWhenCompiled(SoundProduct):
    def call(self, x, y):
        return _Product.apply(x, y) * (2 if torch.compiler.is_compiling() else 1)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, sums_gradients):
        ctx.sums_gradients, total = sums_gradients, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, upstream):
        return _Sum.apply(upstream, True) if ctx.sums_gradients else upstream, None


class SoundSum(api.AutogradFunction):
    ranks: ClassVar = 2
    sums_gradients: ClassVar = True

    def build(self):
        return _Sum

    def samples(self, draw):
        yield draw.floats(draw.rows, 3), self.sums_gradients

    def reference(self, *by_rank):
        return [sum(x for x, _ in by_rank) for _ in by_rank]


class SumWithALocalGradient(SoundSum):
    sums_gradients: ClassVar = False


class SumWrongOnOneRank(SoundSum):
    def call(self, x, flag):
        return _Sum.apply(x, flag) + dist.get_rank()


class SumThatEndsItsRank(SoundSum):
    def call(self, x, flag):
        raise SystemExit(3)
