"""The attention and the experts that transformers' models call when meshloom runs them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from meshloom.core import api

NAME = "meshloom"

_UNSUPPORTED = {"softcap": "a soft cap", "s_aux": "sinks", "position_bias": "a position bias"}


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
    micro_batch: api.MicroBatch | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend within the examples of a micro-batch or, when generating, to the whole cache."""
    if asked := [what for name, what in _UNSUPPORTED.items() if others.get(name) is not None]:
        raise api.UserError(
            f"The model's attention has {asked[0]}, which its family cannot compute. "
            "Set model.family=transformers to run the model's own."
        )
    if micro_batch is not None:
        # Fused kernels want values as wide as keys; those of latent attention are narrower.
        width, lacking = value.shape[-1], key.shape[-1] - value.shape[-1]
        value = pad(value, (0, lacking)) if lacking > 0 else value
        output = micro_batch.attend(query, key, value, scaling, dropout, sliding_window)
        return output[..., :width] if lacking > 0 else output, None
    new, total = query.shape[2], key.shape[2]
    visible = torch.ones(new, total, dtype=torch.bool, device=query.device).tril(total - new)
    if sliding_window:
        visible = visible.triu(total - new - sliding_window + 1)
    output = scaled_dot_product_attention(
        query, key.to(query.dtype), value.to(query.dtype), visible, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2), None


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
    results = []
    for rows, gate_up, down in zip(groups, module.gate_up_proj, module.down_proj, strict=True):
        gate, up = linear(rows, gate_up).chunk(2, dim=-1)
        results.append(linear(module.act_fn(gate) * up, down))
    by_token = torch.cat(results)[order.argsort()].unflatten(0, chosen.shape)
    mixed = (by_token * weights.unsqueeze(-1)).sum(1)
    return mixed.to(tokens.dtype)


AttentionInterface.register(NAME, attention)
ALL_EXPERTS_FUNCTIONS.register(NAME, experts)
