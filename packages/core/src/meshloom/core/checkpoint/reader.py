"""Open a checkpoint, check it, and read any part of its tensors."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import xxhash

from meshloom.core import api
from meshloom.core.checkpoint import manifest
from meshloom.core.checkpoint.manifest import DamagedCheckpointError, Piece, RunState, StoredTensor
from meshloom.core.checkpoint.storage import Storage
from meshloom.core.utils.console import log

MODEL, STATE, SCALAR = "model/", "optimizer/", "optimizer-scalar/"
"""What a key starts with: a parameter, state of a parameter's shape, or one number."""

_BYTES_PER_READ = 64 << 20


def checkpoint_name(step: int) -> str:
    return f"step-{step}"


@contextmanager
def _reading(where: str, name: str) -> Iterator[None]:
    """Report a missing or malformed file as damage, and an outage as a failure of the run."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedCheckpointError(
            f"The checkpoint {where} is damaged: {name} is missing."
        ) from None
    except OSError as error:
        raise api.RunError(f"Cannot read {name} of the checkpoint {where}: {error}") from error


def stored_steps(storage: Storage) -> list[int]:
    """The steps that have a committed checkpoint, newest first."""
    try:
        names = storage.committed()
    except OSError as error:
        raise api.RunError(f"Cannot list the checkpoints: {error}") from error
    found = (re.fullmatch(r"step-([1-9]\d*)", name) for name in names)
    return sorted((int(match[1]) for match in found if match), reverse=True)


@dataclass(frozen=True)
class Checkpoint:
    """One stored checkpoint. Its tensors are read lazily, a part at a time."""

    storage: Storage
    name: str
    manifest: manifest.CheckpointManifest

    @classmethod
    def open(cls, storage: Storage, name: str) -> Self:
        """Read the manifest alone. `verify` checks the other files."""
        where = storage.locate(name)
        with _reading(where, manifest.NAME):
            if (size := storage.size(name, manifest.NAME)) > manifest.MAX_BYTES:
                raise DamagedCheckpointError(
                    f"The checkpoint {where} has a manifest above the 1 GiB limit."
                )
            storage.read(name, manifest.NAME, 0, raw := memoryview(bytearray(size)))
        return cls(storage, name, manifest.decode(bytes(raw), where))

    @property
    def location(self) -> str:
        return self.storage.locate(self.name)

    @property
    def state(self) -> RunState:
        return self.manifest.state

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Compare files with their checksums: all of them, or one rank's share."""
        for name, expected in list(self.manifest.files.items())[part::parts]:
            digest = xxhash.xxh3_128()
            with _reading(self.location, name):
                size = self.storage.size(self.name, name)
                buffer = memoryview(bytearray(min(size, _BYTES_PER_READ)))
                for start in range(0, size if size == expected.bytes else 0, _BYTES_PER_READ):
                    self.storage.read(self.name, name, start, chunk := buffer[: size - start])
                    digest.update(chunk)
            if size != expected.bytes or digest.hexdigest() != expected.xxh3:
                fault = "does not match its checksum"
                if size != expected.bytes:
                    fault = f"has {size:,} bytes, not {expected.bytes:,}"
                raise DamagedCheckpointError(
                    f"The checkpoint {self.location} is damaged: {name} {fault}."
                )

    def tensors(self, prefix: str) -> dict[str, api.LazyTensor]:
        """The tensors whose keys start with `prefix`, by the rest of the key."""
        return {
            key.removeprefix(prefix): api.Computed(tuple(tensor.shape), partial(self._read, tensor))
            for key, tensor in self.manifest.tensors.items()
            if key.startswith(prefix)
        }

    def other_files(self) -> dict[str, bytes]:
        """The files that hold no tensor: the tokenizer's."""
        tensors = self.manifest.tensors.values()
        found = {}
        for name in self.manifest.files.keys() - {p.file for t in tensors for p in t.pieces}:
            with _reading(self.location, name):
                content = memoryview(bytearray(self.manifest.files[name].bytes))
                self.storage.read(self.name, name, 0, content)
            found[name] = bytes(content)
        return found

    def _read(self, tensor: StoredTensor, box: api.Box) -> torch.Tensor:
        dtype = getattr(torch, tensor.dtype)
        result = torch.empty([side.stop - side.start for side in box], dtype=dtype)
        for piece in tensor.pieces:
            common = [
                (max(side.start, start), min(side.stop, start + size))
                for side, start, size in zip(box, piece.start, piece.size, strict=True)
            ]
            if any(low >= high for low, high in common):
                continue
            within = _shifted(common, piece.start)
            rows = self._rows(piece, within[0], dtype)
            result[_shifted(common, [side.start for side in box])] = rows[:, *within[1:]]
        return result

    def _rows(self, piece: Piece, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        values = torch.empty(rows.stop - rows.start, *piece.size[1:], dtype=dtype)
        start = piece.offset + rows.start * math.prod(piece.size[1:]) * dtype.itemsize
        with _reading(self.location, piece.file):
            raw = values.view(-1).view(torch.uint8).numpy().data
            self.storage.read(self.name, piece.file, start, raw)
        return values


def _shifted(sides: list[tuple[int, int]], origin: list[int]) -> api.Box:
    pairs = zip(sides, origin, strict=True)
    return tuple(slice(low - zero, high - zero) for (low, high), zero in pairs)


def newest_intact(
    storage: Storage,
    part: int = 0,
    parts: int = 1,
    gather: Callable[[str | None], list[str | None]] = lambda fault: [fault],
) -> Checkpoint | None:
    """Return the newest undamaged checkpoint. Collective: ranks share the check by `gather`."""
    faults: list[str] = []
    for step in stored_steps(storage):
        try:
            checkpoint, own_fault = Checkpoint.open(storage, checkpoint_name(step)), None
            checkpoint.verify(part, parts)
        except DamagedCheckpointError as error:
            own_fault = str(error)
        if not (fault := next(filter(None, gather(own_fault)), None)):
            for earlier in faults:
                log.warning("%s Falling back to step %d.", earlier, step)
            return checkpoint
        faults.append(fault)
    if faults:
        raise DamagedCheckpointError(
            f"{' '.join(faults)} No whole checkpoint is left: restore one, or choose another "
            "output to start again."
        )
    return None
