"""Expert parallelism: each token travels to the ranks that hold its experts. None is dropped."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshloom.core.api import Experts, count_rows
from meshloom.core.utils.torch_private import all_to_all, is_fake


def distribute(experts: nn.Module, declared: Experts, mesh: DeviceMesh) -> None:
    """Wrap a module with this rank's experts, so that it computes the output of all experts."""
    total = getattr(experts, declared.count)
    held = total // mesh.size()
    setattr(experts, declared.count, held)
    compute = experts.forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        wanted, order = chosen.flatten().sort(stable=True)
        sending, receiving = _traffic(wanted // held, mesh)
        arrived = all_to_all(tokens[order // chosen.shape[1]], mesh, receiving, sending)
        local = all_to_all(wanted % held, mesh, receiving, sending)
        # A row of zeros for each expert keeps every weight, and the exchange, in the graph
        # of a rank that got no token. Its peers wait for it in the backward pass.
        arrived = torch.cat([arrived, arrived.new_zeros(held, arrived.shape[1])])
        local = torch.cat([local, torch.arange(held, device=local.device)]).unsqueeze(1)
        results = compute(arrived, local, weights.new_ones(local.shape))[:-held]
        returned = all_to_all(results, mesh, sending, receiving)[order.argsort()]
        combined: Tensor = (returned.unflatten(0, chosen.shape) * weights.unsqueeze(-1)).sum(1)
        return combined.to(tokens.dtype)

    experts.forward = forward


def _traffic(destinations: Tensor, mesh: DeviceMesh) -> tuple[list[int], list[int]]:
    """How many rows this rank sends to each rank, and receives from each."""
    sending = count_rows(destinations, mesh.size())
    if is_fake(destinations):
        return sending, sending
    return sending, all_to_all(destinations.new_tensor(sending), mesh).tolist()
