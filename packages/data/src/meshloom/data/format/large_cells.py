"""Large cells of local shards, read by system call and checked one by one.

From a map, each costs page faults and a copy that holds the interpreter. `pread` does neither, so
two threads can share a batch, and a worker can read for itself instead of through a pipe.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from meshloom.data.errors import CorruptDataError
from meshloom.data.format.arrays import Array

LARGE = 1 << 15
"""Columns whose cells average this many bytes get a checksum for each cell."""


class CellFile:
    """A shard on disk, opened by whichever process reads it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return CellFile, (self._path,)

    def read(self, start: int, size: int, digest: int) -> bytes:
        """Return a cell that matches its checksum."""
        try:
            data = os.pread(self._descriptor, size, start)
        except OSError as error:
            raise self._failure(f"cannot be read: {error.strerror}") from None
        if xxhash.xxh3_64_intdigest(data) != digest:
            raise self._failure(f"is damaged: the cell at byte {start} fails its checksum")
        return data

    def is_cached(self, start: int) -> bool:
        """Whether the kernel is known to hold this byte in memory."""
        try:
            return os.preadv(self._descriptor, [bytearray(1)], start, os.RWF_NOWAIT) == 1
        except (OSError, AttributeError):
            return False

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _failure(self, symptom: str) -> CorruptDataError:
        return CorruptDataError(
            f"The shard {self._path} {symptom}. Restore it from a copy or write the data again."
        )


class LargeCells:
    """Cells that are not read yet. `table` has a row for each: (file, start, size, checksum)."""

    def __init__(self, files: list[CellFile], table: Array) -> None:
        self._files, self._table = files, table

    @classmethod
    def of(cls, file: CellFile, starts: Array, stops: Array, digests: Array) -> LargeCells:
        """Refer to cells of one file."""
        table = np.zeros((len(starts), 4), np.uint64)
        table[:, 1], table[:, 2], table[:, 3] = starts, stops - starts, digests
        return cls([file], table)

    @classmethod
    def join(cls, parts: Sequence[LargeCells], order: Array) -> LargeCells:
        """Put parts of one file each end to end, then take their cells in `order`."""
        table = np.concatenate([part._table for part in parts])
        table[:, 0] = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return cls([part._files[0] for part in parts], table.take(order, 0))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, span: slice) -> LargeCells:
        return LargeCells(self._files, self._table[span])

    def copies(self) -> list[bytes]:
        """Read and check each cell."""
        if len(self) < 8:
            return self._read()
        second_half = _helper(os.getpid()).submit(self[len(self) // 2 :]._read)
        return self[: len(self) // 2]._read() + second_half.result()

    def _read(self) -> list[bytes]:
        files = self._files
        return [files[n].read(at, size, digest) for n, at, size, digest in self._table.tolist()]


@cache
def _helper(process: int) -> ThreadPoolExecutor:
    """One for each process, as its thread does not survive a fork."""
    return ThreadPoolExecutor(1, "meshloom-cells")
