"""Write a checkpoint with torch's distributed checkpoint, into our own files.

torch decides which rank writes each replicated piece, checks that the pieces cover their
tensors, and carries one rank's failure to all. The files are safetensors and JSON, because
torch's own metadata is a pickle.
"""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.storage import WriteResult

from meshloom.core.api import RunError
from meshloom.core.checkpoint import manifest
from meshloom.core.checkpoint.storage import Bytes, Storage

_CHUNK_VALUES = 1 << 18
"""So few stay in the processor's cache while they are checked, hashed and written."""
_BF16_EXPONENT = 0x7F80
_SAFETENSORS_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.uint8: "U8",
}


@dataclass(frozen=True)
class LocalPiece:
    """A box of the tensor `key`, which has `shape` as a whole."""

    key: str
    shape: tuple[int, ...]
    start: tuple[int, ...]
    values: torch.Tensor


@dataclass(frozen=True)
class CheckpointContents:
    """What one rank gives to a checkpoint. Only the main rank's `state` and `files` count."""

    pieces: list[LocalPiece]
    state: manifest.RunState
    files: Mapping[str, bytes]


def write_checkpoint(
    storage: Storage,
    name: str,
    contents: CheckpointContents,
    group: dist.ProcessGroup | None,
    pause: Callable[[], None] = lambda: None,
) -> None:
    """Write contiguous CPU tensors. Collective over `group`: it commits, or raises on all ranks.

    `pause` is called after each few megabytes.
    """
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        dcp.save(
            {},
            storage_writer=_Writer(storage, name, contents, pause),
            planner=_Planner(contents.pieces),
            process_group=group,
            no_dist=group is None,
        )
    except dcp.CheckpointException as failure:
        cause = next(iter(failure.failures.values()))[0]
        reason = cause.strerror or cause if isinstance(cause, OSError) else cause
        raise RunError(
            f"Could not save {storage.locate(name)}: {reason}. Earlier checkpoints are intact."
        ) from cause


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: list[LocalPiece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = {metadata.MetadataIndex(piece.key, piece.start): piece for piece in pieces}

    def create_local_plan(self) -> planner.SavePlan:
        self.plan = planner.SavePlan([_item(*pair) for pair in self._pieces.items()])
        return self.plan

    def lookup_object(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self._pieces[index].values


def _item(index: metadata.MetadataIndex, piece: LocalPiece) -> planner.WriteItem:
    data = planner.TensorWriteData(
        metadata.ChunkStorageMetadata(torch.Size(piece.start), piece.values.shape),
        metadata.TensorProperties(piece.values.dtype),
        torch.Size(piece.shape),
    )
    return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)


class _Writer(dcp.StorageWriter):
    """One file for each rank, then the manifest."""

    def __init__(
        self, storage: Storage, name: str, contents: CheckpointContents, pause: Callable[[], None]
    ) -> None:
        self._storage, self._name, self._contents, self._pause = storage, name, contents, pause

    def reset(self, checkpoint_id: Any = None) -> None:
        """A writer is used once."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._file = f"rank-{kwargs['rank']}.safetensors"

    def prepare_local_plan(self, plan: planner.SavePlan) -> planner.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[planner.SavePlan]) -> list[planner.SavePlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def write_data(
        self, plan: planner.SavePlan, planner: planner.SavePlanner
    ) -> torch.futures.Future[list[WriteResult]]:
        assert isinstance(planner, _Planner)
        tensors = {item.index: planner.lookup_object(item.index) for item in plan.items}
        header, offsets = _header(tensors)
        results = []
        if tensors:
            file = self._write(self._file, _chunks(header, tensors))
            results = [WriteResult(i, 0, (self._file, file, offsets[i])) for i in tensors]
        future: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        future.set_result(results)
        return future

    def _write(self, name: str, chunks: Iterable[Bytes]) -> manifest.StoredFile:
        digest, size = xxhash.xxh3_128(), 0

        def hashed() -> Iterator[Bytes]:
            nonlocal size
            for chunk in chunks:
                digest.update(chunk)
                size += len(chunk)
                yield chunk
                self._pause()

        self._storage.write(self._name, name, hashed())
        return manifest.StoredFile(bytes=size, xxh3=digest.hexdigest())

    def finish(self, metadata: metadata.Metadata, results: list[list[WriteResult]]) -> None:
        places = {result.index: result.storage_data for rank in results for result in rank}
        files = {name: file for name, file, _ in places.values()}
        files |= {name: self._write(name, [data]) for name, data in self._contents.files.items()}
        tensors = {k: _describe(k, t, places) for k, t in metadata.state_dict_metadata.items()}
        whole = manifest.CheckpointManifest(
            state=self._contents.state, files=files, tensors=tensors
        )
        if len(encoded := whole.encode()) > manifest.MAX_BYTES:
            raise ValueError(
                "its manifest would be above the 1 GiB limit; lower parallel.dp_shard, and raise "
                "parallel.dp_replicate"
            )
        self._storage.commit(self._name, encoded, files)


def _header(
    tensors: Mapping[metadata.MetadataIndex, torch.Tensor],
) -> tuple[bytes, dict[metadata.MetadataIndex, int]]:
    """A safetensors header, and where in the file each tensor will start."""
    entries, starts, end = {}, {}, 0
    for index, values in tensors.items():
        starts[index], end = end, end + values.nbytes
        entries[f"{index.fqn}@{','.join(map(str, index.offset or ()))}"] = {
            "dtype": _SAFETENSORS_NAMES[values.dtype],
            "shape": list(values.shape),
            "data_offsets": [starts[index], end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {index: len(header) + start for index, start in starts.items()}


def _chunks(
    header: bytes, tensors: Mapping[metadata.MetadataIndex, torch.Tensor]
) -> Iterator[Bytes]:
    yield header
    for index, values in tensors.items():
        for chunk in values.flatten().split(_CHUNK_VALUES):
            if not _is_finite(chunk):
                raise ValueError(f"{index.fqn} is no longer finite; lower optimizer.lr")
            yield chunk.view(torch.uint8).numpy().data


def _is_finite(values: torch.Tensor) -> bool:
    """In NumPy, on one thread: torch would start a second team of threads beside training's."""
    if values.dtype == torch.bfloat16:
        return bool((values.view(torch.int16).numpy() & _BF16_EXPONENT != _BF16_EXPONENT).all())
    return bool(np.isfinite(values.numpy()).all())


def _describe(
    key: str, tensor: Any, places: Mapping[metadata.MetadataIndex, tuple[str, Any, int]]
) -> manifest.StoredTensor:
    pieces = []
    for chunk in tensor.chunks:
        file, _, offset = places[metadata.MetadataIndex(key, chunk.offsets)]
        pieces.append(
            manifest.Piece(file=file, offset=offset, start=chunk.offsets, size=chunk.sizes)
        )
    dtype: Any = str(tensor.properties.dtype).removeprefix("torch.")
    return manifest.StoredTensor(shape=tensor.size, dtype=dtype, pieces=pieces)
