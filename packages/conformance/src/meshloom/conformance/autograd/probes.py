"""Ways to use a Function. Each returns tensors, which must be those that its reference gives."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from meshloom.conformance.autograd.sampling import Key, Problem, noise

Results = dict[tuple[str, Key], Tensor]
Function = Callable[..., dict[Key, Tensor]]


def _named(what: str, pairs: Iterable[tuple[Key, Tensor]]) -> Results:
    return {(what, key): tensor.detach().clone() for key, tensor in pairs}


def _gradients(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    upstream: Sequence[Tensor] | None = None,
    *,
    create_graph: bool = False,
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(
        outputs, inputs, upstream, True, create_graph=create_graph, materialize_grads=True
    )


def values(problem: Problem) -> Results:
    with torch.no_grad():
        return _named("output", problem(*problem.inputs()).items())


def backward(problem: Problem, function: Function | None = None, *, twice: bool = False) -> Results:
    """Outputs and gradients. A pipeline that splits the backward pass walks the graph `twice`."""
    inputs = problem.inputs()
    outputs = (function or problem)(*inputs)
    results, wanted = _named("output", outputs.items()), problem.differentiable(outputs)
    upstream = [problem.arrange(problem.upstream(key, y)) for key, y in wanted.items()]
    for what in ("gradient of argument", "repeated gradient of argument")[: 1 + twice]:
        gradients = _gradients(list(wanted.values()), inputs, upstream)
        results |= _named(what, zip(problem.keys, gradients, strict=True))
    return results


def double_backward(problem: Problem, *, squared: bool) -> Results:
    """A loss plus a gradient penalty, where a gradient without a graph would raise nothing."""
    inputs = problem.inputs()
    loss = problem.loss(problem(*inputs), squared=squared)
    first = zip(problem.keys, _gradients([loss], inputs, create_graph=True), strict=True)
    for key, gradient in first:
        loss = loss + (gradient * noise("penalty", key, gradient)).sum()
    second = _gradients([loss], inputs)
    return _named("second gradient of argument", zip(problem.keys, second, strict=True))


def _duals(problem: Problem) -> list[Tensor]:
    pairs = zip(problem.keys, problem.inputs(), strict=True)
    return [forward_ad.make_dual(x, noise("tangent", key, x)) for key, x in pairs]


def _tangent(dual: Tensor) -> Tensor:
    primal, tangent = forward_ad.unpack_dual(dual)
    return torch.zeros_like(primal) if tangent is None else tangent


def forward_mode(problem: Problem) -> Results:
    with forward_ad.dual_level():
        outputs = problem.differentiable(problem(*_duals(problem)))
        return _named("tangent of output", ((key, _tangent(y)) for key, y in outputs.items()))


def forward_over_backward(problem: Problem) -> Results:
    with forward_ad.dual_level():
        inputs = _duals(problem)
        gradients = _gradients([problem.loss(problem(*inputs), squared=True)], inputs)
        tangents = zip(problem.keys, map(_tangent, gradients), strict=True)
        return _named("tangent of the gradient of argument", tangents)


def vmap(problem: Problem, *, last: bool) -> Results:
    """A batch of three along the first or the `last` dimension. The reference takes a loop."""

    def batched(*inputs: Tensor) -> dict[Key, Tensor]:
        batch = [[x * factor for x in inputs] for factor in (1, 0.875, 0.75)]
        if problem.is_reference:
            outputs = [problem(*one) for one in batch]
            return {key: torch.stack([one[key] for one in outputs]) for key in outputs[0]}
        dims = tuple(x.dim() if last else 0 for x in inputs)
        stacks = map(torch.stack, zip(*batch, strict=True), dims)
        mapped: dict[Key, Tensor] = torch.vmap(problem.__call__, dims)(*stacks)
        return mapped

    return backward(problem, batched)


def _strided(tensor: Tensor) -> Tensor:
    """The same values, with the dimensions reversed in memory and other values between them."""
    reverse = list(reversed(range(tensor.dim())))
    turned = tensor.permute(reverse)
    return torch.stack([torch.ones_like(turned), turned], dim=-1)[..., 1].permute(reverse)


def non_contiguous(problem: Problem) -> Results:
    strided = dataclasses.replace(problem, arrange=_strided)
    return backward(problem if problem.is_reference else strided)


def autocast(problem: Problem, *, mixed: bool) -> Results:
    """With `mixed`, the first input is in bf16, as a layer before would leave it."""

    def function(first: Tensor, *others: Tensor) -> dict[Key, Tensor]:
        with torch.autocast(first.device.type, torch.bfloat16):
            return problem(first.bfloat16() if mixed else first, *others)

    return backward(problem, None if problem.is_reference else function)


def recompute(problem: Problem) -> Results:
    def function(*inputs: Tensor) -> dict[Key, Tensor]:
        # The sine saves the outputs, so the backward pass needs them computed again.
        outputs = problem(*inputs)
        return outputs | {
            key: y + y.sin() / 2 for key, y in problem.differentiable(outputs).items()
        }

    if problem.is_reference:
        return backward(problem, function)
    return backward(problem, lambda *inputs: checkpoint(function, *inputs, use_reentrant=False))


def compiled(problem: Problem, *, backend: str) -> Results:
    if problem.is_reference:
        return backward(problem)
    # One function for each entry would soon reach the limit past which torch runs it eagerly.
    torch.compiler.reset()
    call = torch.compile(problem.entry.call, backend=backend)

    def function(*inputs: Tensor) -> dict[Key, Tensor]:
        return problem.outputs(problem.filled(inputs), call)

    return backward(problem, function)
