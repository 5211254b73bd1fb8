"""Micro-batches: examples end to end without padding, and their tensors on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshloom.core.api import IGNORE, Accelerator, Dimensions, Example, Recurrence, RunError
from meshloom.core.batching import packing, slices
from meshloom.core.batching.packing import count_labels, document_lengths, targets_of
from meshloom.core.distributed.context_parallel import HeadExchange, with_enough_heads
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.kernels.attention import Sequences, one_by_one
from meshloom.core.kernels.ring.attention import Ring
from meshloom.core.kernels.table import REFERENCES, DeviceKernels
from meshloom.core.utils.tensors import compute_dtype


def padded_length(tokens: int, meshes: Meshes) -> int:
    """Return the length at which tensor and context ranks get equal, non-empty slices."""
    multiple = meshes.layout.tp * meshes.layout.cp
    return max(-(-tokens // multiple), 1) * multiple


def _filler(*lengths: int) -> Example:
    tokens = sum(lengths)
    return Example(np.zeros(tokens, dtype=np.int64), np.full(tokens, IGNORE), documents=lengths)


def _upload(
    device: torch.device, accelerator: Accelerator | None, values: NDArray[np.integer]
) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values, np.int64))
    if accelerator and tensor.device != device:
        return accelerator.upload(tensor, device)
    return tensor.to(device)


class PackedBatch:
    """Implements `api.MicroBatch`. Its tensors hold this context-parallel rank's tokens.

    With `sharing`, a prefix that several examples share is computed once, and the indices below
    may then name a position more than once. A row is an example, or the padding at the end. A
    micro-batch without examples has `idle_documents` documents of padding.

    Attributes:
        places: For each document, its tokens' positions among those of all context ranks.
        labelled: [labels], the position whose hidden state predicts each label.
        targets: [labels], each label's token.
        document_of_label: [labels], the index of each label's document.
        label_indices: [labels], each label's index among those of all context ranks. On the host.
        document_labels: [documents], the number of labels in each, on all context ranks.
        row_of_token: For each token of the examples, the index of its row.
        position_of_token: For each token of the examples, its position. None without sharing.
        row_sizes, row_labels, row_is_real: [rows], their tokens, labels, and 0 for the padding.
        computed_tokens: The tokens of all context ranks, with each shared prefix once.
        attended_pairs: How often one of those tokens attends to another.
    """

    is_cached = False
    has_whole_documents = True

    def __init__(
        self,
        examples: Sequence[Example],
        meshes: Meshes,
        device: torch.device,
        accelerator: Accelerator | None = None,
        *,
        sharing: bool = False,
        kernels: DeviceKernels = REFERENCES,
        idle_documents: int = 1,
    ) -> None:
        self.examples, self.meshes = examples, meshes
        # Not a method: `Sequences` keeps it, and a reference cycle would keep this batch's tensors,
        # and the cache of generation, until Python's collector runs.
        self._upload, self._kernels = partial(_upload, device, accelerator), kernels
        tokens = sum(len(example.input_ids) for example in examples)
        found = packing.find_shared_prefixes(packing.sequences_of(examples)) if sharing else {}
        self.computed_tokens = tokens = tokens - sum(one.length for one in found.values())
        padding = [padded_length(tokens, meshes) - tokens] * (1 if examples else idle_documents)
        total = tokens + sum(padding)
        rows = [*examples, _filler(*padding)] if total > tokens else list(examples)
        self._lengths = [int(n) for row in rows for n in document_lengths(row)]
        self._shares = bool(found)

        width = total // meshes.layout.cp
        self.held = slice(meshes.coords.cp * width, (meshes.coords.cp + 1) * width)
        self.tokens_between_blocks = width // meshes.layout.tp

        self.places = positions = packing.token_positions(self._lengths, found)
        prefix_lens = [found[n].length if n in found else 0 for n in range(len(positions))]
        documents = sum(len(document_lengths(example)) for example in examples)
        real = zip(self._lengths, prefix_lens[:documents], strict=False)
        self.attended_pairs = sum(n * (n + 1) - shared * (shared + 1) for n, shared in real) // 2
        self._sequences = Sequences(positions, prefix_lens, self._upload)
        self._rings: dict[int, Ring] = {}  # layers and teachers may differ in their heads
        self._lay_out(rows, np.concatenate(positions), total)

    def _lay_out(self, rows: Sequence[Example], positions: NDArray[np.int64], total: int) -> None:
        inputs = np.empty((2, 1, total), np.int64)
        inputs[0, 0, positions] = np.concatenate([row.input_ids for row in rows])
        inputs[1, 0, positions] = np.concatenate([*map(np.arange, self._lengths)])
        self.input_ids, self.position_ids = self._upload(inputs[..., self.held])

        here = (positions >= self.held.start) & (positions < self.held.stop)
        local = positions[here] - self.held.start
        every = np.concatenate([targets_of(row) for row in rows])
        targets = every[here]
        documents = np.repeat(np.arange(len(self._lengths)), self._lengths)
        by_label = np.stack([local, targets, documents[here]])[:, targets != IGNORE]
        self.labelled, self.targets, self.document_of_label = self._upload(by_label)
        self.label_indices = np.flatnonzero(here[every != IGNORE])
        real = sum(len(document_lengths(example)) for example in self.examples)
        self.document_labels = self._upload(np.bincount(documents[every != IGNORE], minlength=real))

        sizes = [len(row.input_ids) for row in rows]
        self.row_of_token = self._upload(np.repeat(np.arange(len(rows)), sizes)[here])
        self.position_of_token = self._upload(local) if self._shares else None
        by_row = sizes, list(map(count_labels, rows)), np.arange(len(rows)) < len(self.examples)
        self.row_sizes, self.row_labels, self.row_is_real = self._upload(np.array(by_row))

    @property
    def lengths(self) -> Sequence[int]:
        if self._shares:
            raise RunError(
                "The model family reads the examples' lengths, so it must not declare "
                "shared_prefixes. Until it is mended, set train.share_prefixes=false."
            )
        return self._lengths

    @property
    def previous(self) -> NDArray[np.int64]:
        previous = np.full(sum(self._sequences.queries), -1)
        for places in self._sequences.key_rows:
            previous[places[1:]] = places[:-1]
        return previous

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
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        dtype, layout, mesh = compute_dtype(query), self.meshes.layout, self.meshes.cp
        q, k, v = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
        if not mesh:
            return self._attend(q, k, v, scale, window, softcap, sinks, dropout).unsqueeze(0)
        shares = layout.head_shares(heads := q.shape[1], k.shape[1])
        k, v = (with_enough_heads(states, heads, shares) for states in (k, v))
        sinks = None if sinks is None else sinks.chunk(shares)[self.meshes.coords.cp % shares]
        if shares < layout.cp and shares not in self._rings:
            self._rings[shares] = Ring(self._sequences, mesh, shares, self._kernels)
        ring = self._rings.get(shares)
        exchange = ring.exchange if ring else HeadExchange(mesh)
        q, k, v = map(exchange.there, (q, k, v))
        output = (ring.attend if ring else self._attend)(
            q, k, v, scale, window, softcap, sinks, dropout
        )
        return exchange.back(output).unsqueeze(0)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
        dropout: float,
    ) -> Tensor:
        """On the tokens of all context ranks."""
        given = query, key, value, self._sequences, scale, window, softcap, sinks
        return one_by_one(*given, dropout) if dropout else self._kernels.attention(*given)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def mix(
        self, mixer: Callable[[Tensor], Tensor], hidden: Tensor, step: Recurrence | None = None
    ) -> Tensor:
        if self.meshes.cp:
            raise RunError("The model family calls MicroBatch.mix, so its anatomy must lack cp.")
        sequences = self._sequences
        documents = sequences.gathered(hidden[0]).unsqueeze(0).split(sequences.keys, dim=1)
        pairs = zip(documents, sequences.queries, strict=True)
        return torch.cat([mixer(document)[:, -own:] for document, own in pairs], dim=1)


@dataclass
class MicroBatcher:
    """Splits a global batch into this rank's micro-batches.

    Every rank passes the same examples, or else its own `BatchSlice`, which makes it collective.
    """

    meshes: Meshes
    dims: Dimensions
    device: torch.device
    accelerator: Accelerator
    max_tokens: int
    packs: bool
    """False if the model or its teacher takes one document at a time."""
    pairs: bool
    """Whether an example's two documents must be in one micro-batch."""
    shares_prefixes: bool
    has_dropout: bool
    kernels: DeviceKernels

    def units(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Return what micro-batches are packed from: whole examples, or single documents."""
        return examples if self.packs or self.pairs else packing.documents_of(examples)

    def split(self, examples: Sequence[Example], *, training: bool) -> list[PackedBatch]:
        # Equal tokens must mean equal states: not so under dropout, or where images differ.
        has_images = any(example.extras.get("images") for example in examples)
        sharing = self.shares_prefixes and not (has_images or (training and self.has_dropout))
        budget = self.max_tokens if self.packs else 1
        units, layout = self.units(examples), self.meshes.layout
        ranks = examples.ranks if isinstance(examples, slices.BatchSlice) else range(layout.dp)
        # Each document is then a pass through the blocks, for which all ranks gather the weights.
        idle = 1 if self.packs else max((len(document_lengths(u)) for u in units), default=1)

        def agree(count: int) -> int:
            nonlocal idle
            if isinstance(examples, slices.BatchSlice):
                count, idle = examples.maxima(count, idle)
            return count

        by_rank = packing.assign_micro_batches(
            units, layout, budget, self.dims, sharing, ranks=len(ranks), agree=agree
        )
        where = self.meshes, self.device, self.accelerator
        return [
            PackedBatch(own, *where, sharing=sharing, kernels=self.kernels, idle_documents=idle)
            for own in by_rank[ranks.index(self.meshes.coords.dp)]
        ]
