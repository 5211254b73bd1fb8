"""Find a model's fused experts and their router, by watching it run."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.hf.generic import forward
from meshloom.hf.generic.sample import Mismatch, Sample, require_close


def find(sample: Sample, model: Any, wiring: forward.Wiring) -> api.Experts | None:
    """Return the experts, if they are called as `api.Experts` says. Raise if they are not."""
    calls: dict[str, tuple[Any, Any, Any]] = {}
    with ExitStack() as hooks, torch.no_grad():
        for name, part in (
            pair for block in sample.blocks(model) for pair in block.named_modules()
        ):
            hook = part.register_forward_hook(lambda *call, name=name: calls.update({name: call}))
            hooks.enter_context(hook)
        forward.hidden_states(model, wiring, sample.packed)
    fused = [name for name, (module, _, _) in calls.items() if hasattr(module, "is_transposed")]
    if not fused:
        return None
    module, arguments, mixed = calls[fused[0]]
    count = module.num_experts
    if len(fused) > 1 or len(arguments) != 3 or {len(p) for p in module.parameters()} != {count}:
        raise Mismatch("its experts are not one stack of weights that takes the routed tokens")
    tokens, chosen, weights = arguments
    # Under expert parallelism, a rank gets each pair of a token and an expert as a row.
    rows = tokens.repeat_interleave(chosen.shape[1], dim=0), chosen.reshape(-1, 1)
    with torch.no_grad():
        apart = module(*rows, torch.ones(chosen.numel(), 1)).unflatten(0, chosen.shape)
    require_close((apart * weights.unsqueeze(-1)).sum(1), mixed, "its experts' outputs do not add")
    routers = (
        name
        for name, (_, _, output) in calls.items()
        if "." in name  # else it would see only one tensor rank's tokens
        and isinstance(output, tuple)
        and isinstance(output[0], Tensor)
        and output[0].shape == (len(tokens), count)
        and output[-1] is chosen
    )
    return api.Experts(fused[0], next(routers, None))
