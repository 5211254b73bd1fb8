"""The container of one shard: buffers, a checksum for each 64 KiB of them, and a footer."""

import json
import mmap
import os
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from meshloom.data.errors import CorruptDataError
from meshloom.data.format.arrays import Array
from meshloom.data.format.large_cells import CellFile

Bytes: TypeAlias = bytes | mmap.mmap

BLOCK = 1 << 16
_ALIGNMENT = 64
_MAGIC = b"MLSHARD1"
_TAIL = struct.Struct("<Q8s")


class ShardFileWriter:
    """Sends buffers to `write` as they come, so that a shard is never joined in memory."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._hash, self._whole = xxhash.xxh3_64(), xxhash.xxh3_64()
        self._digests: list[int] = []
        self.size = 0

    def add(self, pieces: Iterable[bytes]) -> int:
        """Write one buffer and return where it starts."""
        self._append(bytes(-self.size % _ALIGNMENT))
        start = self.size
        for piece in pieces:
            self._append(piece)
        return start

    def finish(self, header: dict[str, Any]) -> str:
        """Write the footer and return its checksum, which vouches for the whole file."""
        if self.size % BLOCK:
            self._digests.append(self._hash.intdigest())
        footer = np.array(self._digests, "<u8").tobytes()
        footer += json.dumps(
            {**header, "body": self._whole.hexdigest()}, separators=(",", ":")
        ).encode()
        footer += _TAIL.pack(self.size, _MAGIC)
        self._write(footer)
        self.size += len(footer)
        return xxhash.xxh3_128_hexdigest(footer)

    def _append(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            room = BLOCK - self.size % BLOCK
            self._hash.update(view[:room])
            self.size += min(room, len(view))
            if len(view) >= room:
                self._digests.append(self._hash.intdigest())
                self._hash.reset()
            view = view[room:]
        self._whole.update(data)
        self._write(data)


class ShardFile:
    """A shard's bytes. Each block is checked once, before the first read that touches it.

    `checksum` is None for bytes that were already checked as a whole. With the `path` of a file
    that stays in place, large cells are read from there.
    """

    def __init__(self, data: Bytes, checksum: str | None, path: Path | None = None) -> None:
        self.data = data
        body, magic = _TAIL.unpack(data[-_TAIL.size :].rjust(_TAIL.size))
        view = memoryview(data)
        if magic != _MAGIC or checksum not in (None, xxhash.xxh3_128_hexdigest(view[body:])):
            raise CorruptDataError("its footer does not match the manifest")
        blocks = -(-body // BLOCK)
        self.header: dict[str, Any] = json.loads(data[body + 8 * blocks : -_TAIL.size])
        self.body = view[:body]
        large = any("digests" in column for column in self.header["columns"])
        self.cell_file = CellFile(path) if path and large and hasattr(os, "pread") else None
        self._digests = np.frombuffer(data, "<u8", blocks, body)
        self._unchecked: bytearray = bytearray([checksum is not None]) * blocks

    def is_checked(self, start: int, stop: int) -> bool:
        """Whether a byte range needs no more checking."""
        return self._unchecked.find(1, start // BLOCK, -(-stop // BLOCK)) < 0

    def check(self, starts: Array, stops: Array) -> None:
        """Check the blocks that these byte ranges touch."""
        size = len(self._unchecked) + 2
        opened = np.bincount(starts // BLOCK, minlength=size)
        closed = np.bincount((stops + (BLOCK - 1)) // BLOCK, minlength=size)
        touched = (opened - closed).cumsum()[:-2]
        self._check_blocks((touched * np.frombuffer(self._unchecked, np.uint8)).nonzero()[0])

    def check_range(self, start: int, stop: int) -> None:
        """Check the blocks that one byte range touches."""
        self.check(np.array([start]), np.array([stop]))

    def expect(self, starts: Array, stops: Array) -> None:
        """Have the kernel start reading these byte ranges from the disk."""
        if isinstance(self.data, mmap.mmap):
            starts = starts - starts % mmap.PAGESIZE
            for start, size in zip(starts.tolist(), (stops - starts).tolist(), strict=True):
                self.data.madvise(mmap.MADV_WILLNEED, start, size)

    def check_in_one_go(self) -> None:
        """Try to clear all blocks with one call, which leaves other threads the interpreter."""
        if 1 in self._unchecked and xxhash.xxh3_64_hexdigest(self.body) == self.header["body"]:
            self._unchecked[:] = bytes(len(self._unchecked))

    def _check_blocks(self, blocks: Array) -> None:
        for block, digest in zip(blocks.tolist(), self._digests[blocks].tolist(), strict=True):
            start = block * BLOCK
            if xxhash.xxh3_64_intdigest(self.body[start : start + BLOCK]) != digest:
                raise CorruptDataError(f"the block at byte {start} does not match its checksum")
            self._unchecked[block] = 0
