"""The checks of a Function that need no reference."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshloom.conformance.autograd.sampling import Problem, noise
from meshloom.conformance.checks import require

_STEP = 1e-6


def gradcheck(problem: Problem) -> str:
    """torch's comparison of the whole Jacobian with finite differences."""
    call = getattr(problem.entry, "call_for_gradcheck", None)

    def function(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(problem.outputs(problem.filled(inputs), call).values())

    try:
        torch.autograd.gradcheck(function, tuple(problem.inputs()))
    except RuntimeError as error:
        raise AssertionError(f"gradcheck: {error}") from None
    return "against finite differences"


def joint_gradcheck(problem: Problem) -> str:
    """Finite differences along one direction, in which all ranks' inputs move at once."""
    inputs = problem.inputs()
    directions = [noise("direction", k, x) for k, x in zip(problem.keys, inputs, strict=True)]
    gradients = torch.autograd.grad(problem.loss(problem(*inputs)), inputs, materialize_grads=True)

    def loss_at(step: float) -> float:
        with torch.no_grad():
            moved = (x + step * way for x, way in zip(inputs, directions, strict=True))
            return problem.loss(problem(*moved)).item()

    copies = problem.entry.ranks if problem.entry.replicated else 1
    slope = (loss_at(_STEP) - loss_at(-_STEP)) / (2 * _STEP) / copies
    claimed = sum((g * way).sum().item() for g, way in zip(gradients, directions, strict=True))
    both = torch.tensor([slope, claimed], dtype=torch.float64)
    dist.all_reduce(both)
    slope, claimed = both.tolist()
    agree = abs(slope - claimed) <= 1e-5 * max(abs(slope), 1)
    require(agree, f"The gradients give a slope of {claimed:.6g}, and the loss has {slope:.6g}.")
    return "against finite differences over all ranks"


def in_place(problem: Problem) -> str:
    """Only the declared arguments change, and autograd knows that they did."""
    # Copies, because a leaf refuses to be overwritten.
    filled = problem.filled([x.clone() for x in problem.inputs()])
    (arguments,) = filled.values()
    tensors = {at: value for at, value in enumerate(arguments) if isinstance(value, Tensor)}
    before = {at: tensor.detach().clone() for at, tensor in tensors.items()}
    outputs: Any = problem.outputs(filled).values()
    for at, tensor in tensors.items():
        if at in problem.entry.in_place:
            is_marked = any(output is tensor for output in outputs)
            require(is_marked, f"It must return argument {at} itself, after ctx.mark_dirty.")
        else:
            require(tensor.equal(before[at]), f"It overwrites argument {at}: declare `in_place`.")
    return "marked as dirty" if problem.entry.in_place else "changes no argument"


def non_differentiable(problem: Problem) -> str:
    """The outputs without a gradient are the declared ones."""
    declared = problem.entry.non_differentiable
    for (_, at), output in problem(*problem.inputs()).items():
        if at in declared:
            require(not output.requires_grad, f"Output {at} needs ctx.mark_non_differentiable.")
        else:
            require(output.requires_grad, f"Output {at} has no gradient, which is not declared.")
    return f"outputs {list(declared)} are marked" if declared else "every output has a gradient"
