"""The attention and the experts that transformers' models call when meshloom runs them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from meshloom.core import api
from meshloom.hf import transformers_private

NAME = "meshloom"

# Arguments that a model hands down through all of its layers, and that attention has no use for.
_BYSTANDERS = {
    *("position_ids", "cache_position", "position_embeddings", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "logits_to_keep"),
}


class _Pass(threading.local):
    """What this thread's model is running on, for the layers that get no `micro_batch`."""

    batch: api.MicroBatch | None = None
    is_generating = False


current = _Pass()


@contextmanager
def running(batch: api.MicroBatch | None) -> Iterator[None]:
    """Within this, layers keep to the documents of `batch`. With None, all tokens are one text."""
    before = current.batch, current.is_generating
    current.batch, current.is_generating = batch, batch is None
    try:
        yield
    finally:
        current.batch, current.is_generating = before


def running_batch(module: nn.Module) -> api.MicroBatch | None:
    """The micro-batch of `running`. Outside it, documents might see each other, so it raises."""
    if current.batch is None and not current.is_generating:
        raise api.RunError(
            f"{type(module).__name__} did not get the micro-batch, so it cannot keep documents "
            "apart. The model family must pass micro_batch on to it."
        )
    return current.batch


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    micro_batch: api.MicroBatch | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend within the documents of a micro-batch or, when generating, to the whole cache."""
    others |= {"attention_mask": attention_mask, "is_causal=False": is_causal is False or None}
    for name, given in others.items():
        if given is not None and name not in _BYSTANDERS:
            raise api.UserError(
                f"The model's attention takes {name}, which meshloom's does not apply. "
                "Set model.family=transformers to run the model's own."
            )
    window = sliding_window or getattr(module, "window_of_mask", None)
    batch = running_batch(module) if micro_batch is None else micro_batch
    if batch is None:
        new, total = query.shape[2], key.shape[2]
        visible = torch.ones(new, total, dtype=torch.bool, device=query.device).tril(total - new)
        visible = visible.triu(total - new - window + 1) if window else visible
        return masked_attention(query, key, value, visible, scaling, softcap, s_aux), None
    # Fused kernels want values as wide as keys; those of latent attention are narrower.
    width, lacking = value.shape[-1], key.shape[-1] - value.shape[-1]
    value = pad(value, (0, lacking)) if lacking > 0 else value
    output = batch.attend(query, key, value, scaling, dropout, window, softcap=softcap, sinks=s_aux)
    return output[..., :width] if lacking > 0 else output, None


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`MicroBatch.attend` for few queries, with the mask `visible` [queries, keys]."""
    key, value = key.to(query.dtype), value.to(query.dtype)
    if not softcap and sinks is None:
        output = scaled_dot_product_attention(
            query, key, value, visible, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2)
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = (grouped @ key.unsqueeze(2).mT).float() * (scale or query.shape[-1] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores.where(visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(key.shape[1], -1, 1, 1))
    output = (scores - total).exp().to(value.dtype) @ value.unsqueeze(2)
    return torch.flatten(output, 1, 2).transpose(1, 2)


# The shapes depend on the routing, which would make a compiled block compile again and again.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def experts(module: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Run each expert once, on its own tokens. Every expert gets a gradient, if only zeros."""
    if fused := getattr(module, "fused_kernels", None):
        mixed: Tensor = fused.experts(
            tokens, chosen, weights, module.gate_up_proj, module.down_proj
        )
        return mixed
    wanted, order = chosen.flatten().sort(stable=True)
    counts = api.count_rows(wanted, module.num_experts)
    groups = tokens[order // chosen.shape[1]].split(counts)
    first = "gate_up_proj" if module.has_gate else "up_proj"
    activate = transformers_private.expert_activation(module)
    # Under tensor parallelism, each rank adds to its partial sum its share of the last bias.
    inner = module.down_proj.shape[1 if module.is_transposed else 2]
    share = inner / getattr(module, "whole_inner_size", inner)
    layers = _expert_layers(module, first, 1), _expert_layers(module, "down_proj", share)
    results = [
        linear(activate(linear(rows, *up)), *down)
        for rows, up, down in zip(groups, *layers, strict=True)
    ]
    by_expert = transformers_private.after_experts(module, torch.cat(results), wanted)
    by_token = by_expert[order.argsort()].unflatten(0, chosen.shape)
    mixed = (by_token * weights.unsqueeze(-1)).sum(1)
    return mixed.to(tokens.dtype)


def _expert_layers(module: Any, name: str, bias_share: float) -> Iterator[tuple[Tensor, ...]]:
    """Each expert's arguments of `linear`."""
    stacked = getattr(module, name)
    weights = [weight.T for weight in stacked] if module.is_transposed else stacked
    biases = [getattr(module, f"{name}_bias") * bias_share] if module.has_bias else []
    return zip(weights, *biases, strict=True)


AttentionInterface.register(NAME, attention)
ALL_EXPERTS_FUNCTIONS.register(NAME, experts)
