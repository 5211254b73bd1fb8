"""A micro-batch: examples end to end, with attention within each."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from meshloom.core.api import IGNORE, Example
from meshloom.core.parallel.context import attend_across
from meshloom.core.parallel.meshes import Meshes
from meshloom.core.step.packing import parts_of

_SMALLEST_BAND = 16


def targets_of(example: Example) -> NDArray[np.int64]:
    """For each token, the label that it predicts. The last of each part predicts nothing."""
    targets = np.roll(np.asarray(example.labels, dtype=np.int64), -1)
    targets[np.cumsum(parts_of(example)) - 1] = IGNORE
    return targets


def count_labels(example: Example) -> int:
    return int(np.count_nonzero(targets_of(example) != IGNORE))


def padded_length(tokens: int, meshes: Meshes) -> int:
    """The only padding: enough for tensor and context ranks to get equal, non-empty slices."""
    multiple = meshes.layout.tp * meshes.layout.cp
    return max(-(-tokens // multiple), 1) * multiple


def _filler(tokens: int) -> Example:
    return Example(np.zeros(tokens, dtype=np.int64), np.full(tokens, IGNORE))


class PackedBatch:
    """Implements `api.MicroBatch`. Its tensors hold this context-parallel rank's tokens."""

    def __init__(self, examples: Sequence[Example], meshes: Meshes, device: torch.device) -> None:
        self.examples = examples
        self.meshes = meshes
        tokens = sum(len(example.input_ids) for example in examples)
        total = padded_length(tokens, meshes)
        rows = [*examples, _filler(total - tokens)] if total > tokens else list(examples)
        self.lengths: Sequence[int] = [int(n) for row in rows for n in parts_of(row)]

        width = total // meshes.layout.cp
        self.held = mine = slice(meshes.at.cp * width, (meshes.at.cp + 1) * width)
        self.tokens_between_blocks = width // meshes.layout.tp

        def tensor(values: NDArray[np.integer | np.bool_]) -> Tensor:
            return torch.from_numpy(values.astype(np.int64)).to(device, non_blocking=True)

        sizes = [len(row.input_ids) for row in rows]
        targets = np.concatenate([targets_of(row) for row in rows])[mine]
        labelled = np.flatnonzero(targets != IGNORE)
        self.input_ids = tensor(np.concatenate([row.input_ids for row in rows])[None, mine])
        self.position_ids = tensor(np.concatenate([*map(np.arange, self.lengths)])[None, mine])
        self.labelled, self.targets = tensor(labelled), tensor(targets[labelled])
        self.row_of_token = tensor(np.repeat(np.arange(len(rows)), sizes)[mine])
        self.row_sizes = tensor(np.array(sizes))
        self.row_labels = tensor(np.array([count_labels(row) for row in rows]))
        self.row_is_real = tensor(np.arange(len(rows)) < len(examples))

    # The lengths differ from batch to batch, and a compiled block must not depend on them.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        dropout: float,
        window: int | None = None,
    ) -> Tensor:
        attention = partial(
            attend_within, self.lengths, scale=scale, dropout=dropout, window=window
        )
        if self.meshes.cp:
            return attend_across(self.meshes.cp, attention, query, key, value)
        return attention(query, key, value)


def attend_within(
    lengths: Sequence[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None,
    dropout: float,
    window: int | None = None,
) -> Tensor:
    """Causal attention on each run of `lengths` tokens. A mask would pay for the whole square."""
    # Neighbours of one length, the usual case in pretraining, go through as one batch.
    runs = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
    sizes = [length * count for length, count in runs]
    pieces = [states[0].transpose(0, 1).split(sizes) for states in (query, key, value)]
    attention = partial(
        scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=True
    )
    outputs = []
    for (length, count), *states in zip(runs, *pieces, strict=True):
        q, k, v = (piece.unflatten(0, (count, length)).transpose(1, 2) for piece in states)
        if window and length > window:
            output = _in_bands(attention, q, k, v, window)
        else:
            output = attention(q, k, v, is_causal=True)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).unsqueeze(0)


def _in_bands(
    attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, window: int
) -> Tensor:
    """Give each band of queries only the keys within its reach, so that the cost is linear."""
    size, group = max(window, _SMALLEST_BAND), query.shape[1] // key.shape[1]
    queries, keys, values = (states.split(size, dim=2) for states in (query, key, value))
    # The columns are the band before, then the queries' own.
    rows = queries[0].shape[2]
    visible = query.new_ones(rows, 2 * rows, dtype=torch.bool).tril(rows).triu(rows - window + 1)
    outputs = []
    for index, band in enumerate(queries):
        reach = slice(max(index - 1, 0), index + 1)
        mask = visible[: band.shape[2], 0 if index else rows : rows + band.shape[2]]
        k, v = torch.cat(keys[reach], dim=2), torch.cat(values[reach], dim=2)
        # Not every fused kernel takes both a mask and grouped heads.
        k, v = (states.repeat_interleave(group, dim=1) for states in (k, v))
        outputs.append(attention(band, k, v, attn_mask=mask))
    return torch.cat(outputs, dim=2)
