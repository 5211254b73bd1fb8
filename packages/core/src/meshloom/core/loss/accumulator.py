"""What happens at the end of each stage's forward pass, and the sums that a step collects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.distributed.parallel_dims import ParallelDims
from meshloom.core.kernels.cross_entropy import Head
from meshloom.core.loss.balance import Route, balance_loss
from meshloom.core.loss.predictions import Guidance, Predictions

_REPLICA_TOLERANCE = 1e-3
_FIXED = 5
"""The fields of `StepStats` before the experts' loads."""


@dataclass(frozen=True)
class StepStats:
    """Sums over all ranks and micro-batches."""

    loss: float
    weight: float
    balance: float
    computed_tokens: int
    """With each shared prefix once."""
    pairs: int
    """How often one of them attends to another."""
    expert_load: list[list[float]]
    """Tokens, by layer with experts and by expert."""
    recorded: dict[str, float]
    """The objective's own sums."""


class LossAccumulator:
    """One pass over a step's micro-batches.

    Each loss is multiplied by `factor` before its backward. A pipeline sets `capacity`, the
    fixed number of tokens that stages send to each other.
    """

    def __init__(
        self,
        objective: api.Loss,
        size: api.Dimensions,
        routed_layers: list[int],
        logits_per_slice: int,
        device: torch.device,
        factor: float = 1.0,
        recorded: Sequence[str] = (),
    ) -> None:
        self._objective, self._size, self._routed_layers = objective, size, routed_layers
        self._logits_per_slice, self._factor = logits_per_slice, factor
        self._recorded, self._own = recorded, _FIXED + len(routed_layers) * size.experts
        self._sums = torch.zeros(self._own + len(recorded), device=device)
        self.guidance: Mapping[PackedBatch, Guidance] = {}
        self.balance_scale = 1.0
        """The objective's weight for each label: the balancing loss is a mean over labels."""
        self._tokens = self._pairs = self.capacity = 0

    def count(self, batches: Sequence[PackedBatch]) -> None:
        at = batches[0].meshes.coords
        if at.pp == at.cp == at.tp == 0:
            self._tokens = sum(batch.computed_tokens for batch in batches)
            self._pairs = sum(batch.pairs for batch in batches)

    def balance(self, routes: dict[int, Route], batch: PackedBatch) -> Tensor:
        """The balancing loss of a stage's layers, as a tensor of one element."""
        total = self._sums.new_zeros(1)
        for layer, route in routes.items():
            loss, load = balance_loss(route, batch, self._size)
            total = total + loss * self.balance_scale / len(self._routed_layers)
            start = _FIXED + self._routed_layers.index(layer) * len(load)
            self._sums[start : start + len(load)] += load
        self._sums[2:3] += total.detach()
        return total

    def hand_over(self, hidden: Tensor, balance: Tensor) -> tuple[Tensor, Tensor]:
        """What a stage sends on. Only the message is padded; the next stage cuts it back."""
        hidden = pad(hidden, (0, 0, 0, self.capacity - hidden.shape[1]))
        if torch.is_grad_enabled():
            # A stage with nothing to train must still take part in the backward pass.
            hidden, balance = hidden.requires_grad_(), balance.requires_grad_()
        return hidden, balance

    def loss(self, hidden: Tensor, head: Head, balance: Tensor, batch: PackedBatch) -> Tensor:
        """The number whose gradient is wanted."""

        def record(name: str, total: Tensor) -> None:
            if batch.meshes.coords.tp == 0:
                self._sums[self._own + self._recorded.index(name)] += total.detach()

        guidance = self.guidance.get(batch)
        predictions = Predictions(hidden, head, batch, self._logits_per_slice, guidance, record)
        loss, weight = self._objective(predictions, batch)
        if batch.meshes.coords.tp == 0:  # every tensor rank has the same loss
            self._sums[0] += loss.detach()
            self._sums[1] += weight
        return (loss + self._size.balance_coefficient * balance.sum()) * self._factor

    def check_replicas(self, layout: ParallelDims) -> None:
        """Ranks that differ only in their data-parallel place ran the same samples."""
        losses = [torch.zeros(1) for _ in range(layout.world_size)]
        dist.all_gather(losses, self._sums[:1].cpu())
        by_dp = [0.0] * layout.dp
        for rank, loss in enumerate(losses):
            by_dp[layout.coordinates(rank).dp] += loss.item()
        if max(by_dp) - min(by_dp) > _REPLICA_TOLERANCE * abs(by_dp[0]):
            raise api.RunError(
                "share_samples_across_dp gave all data-parallel ranks the same samples, and their "
                f"loss sums differ: {api.listing(f'{loss:.6g}' for loss in by_dp)}. They hold "
                "different weights or images, or one of the devices is faulty."
            )

    def totals(self) -> StepStats:
        """Add up over all ranks, which call this together."""
        sums = self._sums.cpu().double()
        sums[3], sums[4] = self._tokens, self._pairs
        if dist.is_initialized():
            dist.all_reduce(sums)
        loss, weight, balance, tokens, pairs = sums[:_FIXED].tolist()
        load = sums[_FIXED : self._own].view(len(self._routed_layers), self._size.experts)
        recorded = dict(zip(self._recorded, sums[self._own :].tolist(), strict=True))
        return StepStats(loss, weight, balance, int(tokens), int(pairs), load.tolist(), recorded)
