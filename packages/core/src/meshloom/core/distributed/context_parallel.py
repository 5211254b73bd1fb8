"""Context parallelism (Ulysses): ranks hold different tokens, and trade them for heads."""

from collections.abc import Callable

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshloom.core.utils.torch_private import all_to_all

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def attend_across(
    mesh: DeviceMesh, attention: Attention, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Run `attention` on all tokens for this rank's share of the heads."""
    ranks, heads = mesh.size(), query.shape[1]
    if (kv_heads := key.shape[1]) % ranks:
        # Repeat key-value heads as little as lets every rank have those that its queries use.
        group = heads // kv_heads
        times = next(n for n in range(1, group + 1) if group % n == 0 and kv_heads * n % ranks == 0)
        key, value = key.repeat_interleave(times, dim=1), value.repeat_interleave(times, dim=1)
    output = attention(*(_tokens_for_heads(mesh, states) for states in (query, key, value)))
    received: Tensor = all_to_all(output[0], mesh).unflatten(0, (ranks, -1))
    return received.transpose(0, 1).flatten(1, 2).unsqueeze(0)


def _tokens_for_heads(mesh: DeviceMesh, states: Tensor) -> Tensor:
    """[1, heads, tokens / ranks, size] to [1, heads / ranks, tokens, size]."""
    received: Tensor = all_to_all(states[0], mesh).unflatten(0, (mesh.size(), -1))
    return received.transpose(0, 1).flatten(1, 2).unsqueeze(0)
