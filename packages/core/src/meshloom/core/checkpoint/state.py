"""A rank's weights and optimizer state, to and from a checkpoint's keys."""

from collections.abc import Iterator

import torch

from meshloom.core.api import RunError
from meshloom.core.checkpoint.continuation import Continuation
from meshloom.core.checkpoint.reader import MODEL, SCALAR, STATE, Checkpoint
from meshloom.core.checkpoint.writer import LocalPiece
from meshloom.core.model.local import LocalModel, LocalParam, fill, local_tensor


def local_pieces(
    model: LocalModel, optimizer: torch.optim.Optimizer | None, *, with_frozen: bool
) -> list[LocalPiece]:
    """Return views of the live tensors, under keys that are the same on every layout."""
    pieces: list[LocalPiece] = []
    for shard in model.params if with_frozen else model.checkpointed:
        name = shard.info.name
        pieces += _boxes(MODEL + name, shard, shard.parameter)
        state = optimizer.state.get(shard.parameter, {}) if optimizer else {}
        for kind, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == shard.parameter.shape:
                pieces += _boxes(f"{STATE}{name}/{kind}", shard, value)
            elif isinstance(value, torch.Tensor) and value.dim() == 0:
                pieces.append(LocalPiece(f"{SCALAR}{name}/{kind}", (1,), (0,), value.view(1)))
            elif value is not None:
                raise RunError(
                    f"Cannot save the optimizer's {kind!r} of {name}: state must be a tensor, "
                    "with its parameter's shape or with none."
                )
    return pieces


def _boxes(key: str, shard: LocalParam, tensor: torch.Tensor) -> Iterator[LocalPiece]:
    values = local_tensor(tensor)
    for whole, local in shard.placement.boxes():
        start = tuple(side.start for side in whole)
        yield LocalPiece(key, shard.placement.shape, start, values[local])


def restore_optimizer(
    model: LocalModel, optimizer: torch.optim.Optimizer, checkpoint: Checkpoint | Continuation
) -> None:
    """Give each parameter its part of the stored state, whichever layout wrote it."""
    shards: dict[str, list[LocalParam]] = {}
    dtype = optimizer.defaults.get("state_dtype")
    for shard in model.trainable:
        shards.setdefault(shard.info.name, []).append(shard)
    for prefix in (STATE, SCALAR):
        for key, stored in checkpoint.tensors(prefix).items():
            name, _, kind = key.rpartition("/")
            for shard in shards.get(name, []):
                if prefix == SCALAR:
                    value = stored.whole()[0].to(shard.parameter.device)
                else:
                    value = torch.zeros_like(shard.parameter, dtype=dtype)
                    fill(value, shard.placement, stored)
                optimizer.state[shard.parameter][kind] = value
