"""A micro-batch: examples end to end, each common prefix once, with attention within each."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshloom.core.api import IGNORE, Accelerator, Example, RunError
from meshloom.core.batching import prefixes
from meshloom.core.batching.packing import document_lengths, sequences_of
from meshloom.core.distributed.context_parallel import attend_across
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.kernels.attention import Attention


def targets_of(example: Example) -> NDArray[np.int64]:
    """For each token, the label that it predicts. The last of each part predicts nothing."""
    targets = np.roll(np.asarray(example.labels, dtype=np.int64), -1)
    targets[np.cumsum(document_lengths(example)) - 1] = IGNORE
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
    """Implements `api.MicroBatch`. Its tensors hold this context-parallel rank's tokens.

    With `share`, one position may stand for a token of several examples. What is kept for each
    label or for each of the examples' tokens then refers to that position more than once.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        meshes: Meshes,
        device: torch.device,
        accelerator: Accelerator | None = None,
        *,
        share: bool = False,
        fuse: bool = True,
    ) -> None:
        self.examples, self.meshes = examples, meshes
        self._device, self._accelerator = device, accelerator
        tokens = sum(len(example.input_ids) for example in examples)
        found = prefixes.find_shared_prefixes(sequences_of(examples)) if share else {}
        found = found if prefixes.is_worth_it(found, tokens) else {}
        self.computed_tokens = tokens = tokens - sum(one.length for one in found.values())
        total = padded_length(tokens, meshes)
        rows = [*examples, _filler(total - tokens)] if total > tokens else list(examples)
        self._lengths = [int(n) for row in rows for n in document_lengths(row)]
        self._shares = bool(found)

        width = total // meshes.layout.cp
        self.held = slice(meshes.coords.cp * width, (meshes.coords.cp + 1) * width)
        self.tokens_between_blocks = width // meshes.layout.tp

        places = prefixes.token_positions(self._lengths, found)
        borrowed = [found[n].length if n in found else 0 for n in range(len(places))]
        real = zip(self._lengths, borrowed[: len(borrowed) - (total > tokens)], strict=False)
        self.pairs = sum(n * (n + 1) - lent * (lent + 1) for n, lent in real) // 2
        """How often one token attends to another."""
        kernel = accelerator.packed_attention(device) if accelerator and fuse else None
        self._attention = Attention(places, borrowed, self._upload, kernel)
        self._lay_out(rows, np.concatenate(places), total)

    def _lay_out(self, rows: Sequence[Example], places: NDArray[np.int64], total: int) -> None:
        inputs = np.empty((2, 1, total), np.int64)
        inputs[0, 0, places] = np.concatenate([row.input_ids for row in rows])
        inputs[1, 0, places] = np.concatenate([*map(np.arange, self._lengths)])
        self.input_ids, self.position_ids = self._upload(inputs[..., self.held])

        here = (places >= self.held.start) & (places < self.held.stop)
        local = places[here] - self.held.start
        every = np.concatenate([targets_of(row) for row in rows])
        targets = every[here]
        documents = np.repeat(np.arange(len(self._lengths)), self._lengths)
        by_label = np.stack([local, targets, documents[here]])[:, targets != IGNORE]
        self.labelled, self.targets, self.document_of_label = self._upload(by_label)
        real = sum(len(document_lengths(example)) for example in self.examples)
        self.document_labels = self._upload(np.bincount(documents[every != IGNORE], minlength=real))

        sizes = [len(row.input_ids) for row in rows]
        self.row_of_token = self._upload(np.repeat(np.arange(len(rows)), sizes)[here])
        self.place_of_token = self._upload(local) if self._shares else None
        by_row = sizes, list(map(count_labels, rows)), np.arange(len(rows)) < len(self.examples)
        self.row_sizes, self.row_labels, self.row_is_real = self._upload(np.array(by_row))

    def _upload(self, values: NDArray[np.integer]) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(values, np.int64))
        if self._accelerator:
            return self._accelerator.upload(tensor, self._device)
        return tensor.to(self._device)

    @property
    def lengths(self) -> Sequence[int]:
        if self._shares:
            raise RunError(
                "The model family reads the examples' lengths, so it must not declare "
                "shared_prefixes. Until it is mended, set train.share_prefixes=false."
            )
        return self._lengths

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
        attention = partial(self._attention, scale=scale, dropout=dropout, window=window)
        if self.meshes.cp:
            return attend_across(self.meshes.cp, attention, query, key, value)
        return attention(query, key, value)
