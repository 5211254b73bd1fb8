"""A rank's weights and optimizer state, to and from a checkpoint's keys."""

from collections.abc import Iterator

import torch

from meshloom.core.api import RunError
from meshloom.core.checkpoint.continuation import Continuation
from meshloom.core.checkpoint.reader import MODEL, SCALAR, STATE, Checkpoint
from meshloom.core.checkpoint.writer import LocalPiece
from meshloom.core.distributed.placement import Placement
from meshloom.core.model.local import LocalModel, LocalParam, fill, local_tensor


def local_pieces(
    model: LocalModel,
    optimizer: torch.optim.Optimizer | None,
    *,
    with_frozen: bool,
    state_block: int = 1,
) -> list[LocalPiece]:
    """Return views of the live tensors, under keys that are the same on every layout."""
    pieces: list[LocalPiece] = []
    for shard in model.params if with_frozen else model.checkpointed:
        name, blocks = shard.info.name, shard.placement.in_blocks(state_block)
        pieces += _boxes(MODEL + name, shard.placement, shard.parameter)
        state = optimizer.state.get(shard.parameter, {}) if optimizer else {}
        for kind, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == shard.parameter.shape:
                pieces += _boxes(f"{STATE}{name}/{kind}", shard.placement, value)
            elif isinstance(value, torch.Tensor) and value.dim() == 0:
                pieces.append(LocalPiece(f"{SCALAR}{name}/{kind}", (1,), (0,), value.view(1)))
            elif isinstance(value, torch.Tensor) and value.shape == blocks.local_shape:
                pieces += _boxes(f"{STATE}{name}/{kind}", blocks, value)
            elif value is not None:
                raise RunError(
                    f"Cannot save the optimizer's {kind!r} of {name}: state must be a tensor, "
                    "with its parameter's shape or with none."
                )
    return pieces


def _boxes(key: str, placement: Placement, tensor: torch.Tensor) -> Iterator[LocalPiece]:
    values = local_tensor(tensor)
    for whole, local in placement.boxes():
        start = tuple(side.start for side in whole)
        yield LocalPiece(key, placement.shape, start, values[local])


def restore_optimizer(
    model: LocalModel,
    optimizer: torch.optim.Optimizer,
    checkpoint: Checkpoint | Continuation,
    state_block: int,
) -> None:
    """Give each parameter its part of the stored state, whichever layout wrote it."""
    shards: dict[str, list[LocalParam]] = {}
    for shard in model.trainable:
        shards.setdefault(shard.info.name, []).append(shard)
    listed = checkpoint.manifest.tensors if isinstance(checkpoint, Checkpoint) else {}
    codes = {key for key, tensor in listed.items() if tensor.dtype == "uint8"}
    for prefix in (STATE, SCALAR):
        for key, stored in checkpoint.tensors(prefix).items():
            name, _, kind = key.rpartition("/")
            is_codes = prefix + key in codes
            dtype = torch.uint8 if is_codes else optimizer.defaults.get("state_dtype")
            for shard in shards.get(name, []):
                if prefix == SCALAR:
                    value = stored.whole()[0].to(shard.parameter.device)
                elif stored.shape == shard.placement.shape:
                    value = torch.zeros_like(shard.parameter, dtype=dtype)
                    fill(value, shard.placement, stored)
                else:
                    blocks = shard.placement.in_blocks(state_block)
                    value = local_tensor(shard.parameter).new_zeros(blocks.local_shape, dtype=dtype)
                    fill(value, blocks, stored)
                optimizer.state[shard.parameter][kind] = value
