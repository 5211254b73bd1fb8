"""Reading files of token ids in place: Megatron's .bin with its .idx, and nanoGPT's flat .bin."""

import struct
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshloom.data.errors import CorruptDataError, DataError, NotFoundError, OptionError
from meshloom.data.format.arrays import Array
from meshloom.data.format.manifest import digest
from meshloom.data.format.rows import SampleColumns
from meshloom.data.format.shardfile import Bytes
from meshloom.data.order.permutation import Indices
from meshloom.data.reading.source import Blob, OpenShard, ShardSource, check_size, sampled_digest
from meshloom.data.storage.files import fetch_file
from meshloom.data.storage.memory_map import map_file
from meshloom.data.storage.store import FileInfo, Options, Store

SHARD_BYTES = 1 << 24
"""A file is cut into shards of about this size, which are shuffled and downloaded one by one."""

_INDEX_HEAD = struct.Struct("<9sQBQQ")
_INDEX_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
# llm.c and modded-nanogpt begin a file with 256 integers: a mark, a version and the tokens.
_HEADER_DTYPES, _HEADER_BYTES = {20240520: "uint16", 20240801: "uint32"}, 1024
_OTHER_CONTENT = (
    *(b"PAR1", b"ARROW1", b"PK\3\4", b"\x1f\x8b\x08", b"(\xb5/\xfd", b"\x93NUMPY"),
    *(f"\ufeff{c}".encode(f"utf-{n}{end}") for c in "{[" for n in (16, 32) for end in ("le", "be")),
)
_LARGEST_ID = 1 << 20
_SAMPLE_BYTES = 1 << 16
_AS_INT64 = methodcaller("astype", np.int64)


class MegatronIndex:
    """A mapped .idx file: where each sequence lies, and which sequences begin a document."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self.name = path, name
        data = map_file(path)
        mark, version, code, count, documents = _INDEX_HEAD.unpack(
            data[: _INDEX_HEAD.size].ljust(_INDEX_HEAD.size, b"\0")
        )
        size = _INDEX_HEAD.size + 12 * count + 8 * documents
        if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _INDEX_DTYPES:
            raise CorruptDataError(f"{name} is not Megatron's index of token ids. Write it again.")
        if len(data) not in (size, size + count):  # a multimodal index ends with a mode for each
            raise CorruptDataError(
                f"{name} has {len(data):,} bytes instead of {size:,}. Copy it again."
            )
        self.dtype = np.dtype(_INDEX_DTYPES[code])
        self.lengths = np.frombuffer(data, "<i4", count, _INDEX_HEAD.size)
        self.offsets = np.frombuffer(data, "<i8", count, _INDEX_HEAD.size + 4 * count)
        self.documents = np.frombuffer(data, "<i8", documents, _INDEX_HEAD.size + 12 * count)
        last = int(self.lengths[-1]) * self.dtype.itemsize if count else 0
        self.end = int(self.offsets[-1]) + last if count else 0
        """The size of the .bin file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return MegatronIndex, (self._path, self.name)

    def offset(self, sequence: int) -> int:
        return int(self.offsets[sequence]) if sequence < len(self.offsets) else self.end

    def document_starts(self, start: int, stop: int) -> Indices:
        """Return the offsets after `start` and before `stop` at which a document begins."""
        # Not searchsorted, which would copy these arrays whole because they are not aligned.
        sequences = (bisect_left(self.offsets, at) for at in (start + 1, stop))
        first, last = (bisect_left(self.documents, sequence) for sequence in sequences)
        offsets = self.offsets[self.documents[first:last].clip(0, len(self.offsets) - 1)]
        if ((offsets <= start) | (offsets >= stop)).any():
            raise CorruptDataError(f"The documents in {self.name} are out of order. Copy it again.")
        return np.unique(offsets)


@dataclass(frozen=True)
class TokenFile:
    """A .bin file, whose ids start at the byte `start`."""

    info: FileInfo
    dtype: np.dtype[Any]
    start: int = 0
    index: MegatronIndex | None = None
    is_guessed: bool = False
    """Whether nothing but the ids themselves says what their type is."""


def open_token_file(store: Store, file: FileInfo, options: Options, dtype: str | None) -> TokenFile:
    """Find out how `file` holds its ids. `dtype` is for a file with neither index nor header."""
    name, index_name, head = f"{store.url}/{file.name}", _index_of(store, file), _head(store, file)
    mark, _, tokens = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if index_name:
        path = fetch_file(f"{store.address}/{index_name}", None, options)
        index = MegatronIndex(path, f"{store.url}/{index_name}")
        found, size = TokenFile(file, index.dtype, index=index), index.end
    elif mark in _HEADER_DTYPES:
        found = TokenFile(file, np.dtype(_HEADER_DTYPES[mark]), _HEADER_BYTES)
        size = _HEADER_BYTES + tokens * found.dtype.itemsize
    elif chosen := dtype or _guess_dtype(head):
        found = TokenFile(file, np.dtype(chosen), is_guessed=not dtype)
        size = file.size + -file.size % found.dtype.itemsize
    else:
        raise DataError(f"{name} does not look like token ids. If it is, set token_dtype.")
    if file.size != size:
        raise CorruptDataError(
            f"{name} has {file.size:,} bytes instead of {size:,}. Copy it again."
        )
    return found


def is_token_file(store: Store, file: FileInfo) -> bool:
    """Whether a .bin file holds ids, and not text or a table under that name."""
    return bool(_index_of(store, file) or _guess_dtype(_head(store, file)))


def _head(store: Store, file: FileInfo) -> bytes:
    return store.read(file.name, (0, min(file.size, _SAMPLE_BYTES))) if file.size else b""


def _index_of(store: Store, file: FileInfo) -> str | None:
    try:
        store.stat(name := f"{file.name[:-4]}.idx")
    except NotFoundError:
        return None
    return name


def _guess_dtype(head: bytes) -> str | None:
    """Return the widest type in which a file's first bytes are ids, or None for other content.

    Two ids of a narrower type would read as one that is larger than any vocabulary.
    """
    is_text = min(head.translate(None, b"\t\n\r"), default=32) >= 32
    if is_text or head.startswith(_OTHER_CONTENT):
        return None
    for dtype in map(np.dtype, ("uint64", "uint32")):
        ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
        if len(ids) and ids.max() < _LARGEST_ID:
            return "int64" if dtype.itemsize == 8 else "uint32"
    return "uint16"


class _Piece(NamedTuple):
    """A shard: the bytes of a file from `start` to `stop`."""

    file: TokenFile
    start: int
    stop: int
    rows: int
    first: int = 0
    """The number of its first sequence."""


class TokenFileSource(ShardSource):
    """Token files, as int64 blocks of `block_size`, or else as the sequences of their indexes.

    With `whole`, what is left at the end of a file is a shorter block.
    """

    kind = "tokens"

    def __init__(
        self, store: Store, files: list[TokenFile], block_size: int | None, whole: bool = False
    ) -> None:
        self.files, self._url, self._block_size, self.metadata = files, store.url, block_size, {}
        self._pieces = [
            piece
            for file in files
            for piece in (_blocks(file, block_size, whole) if block_size else self._sequences(file))
        ]
        self.rows = np.array([piece.rows for piece in self._pieces], np.int64)
        self.raw_bytes = sum(piece.stop - piece.start for piece in self._pieces)
        self.tokens = sum((p.stop - p.start) // p.file.dtype.itemsize for p in self._pieces)
        shapes = [[f.info.size, f.dtype.name, f.index and len(f.index.documents)] for f in files]
        content = sampled_digest(store, [file.info for file in files])
        self.fingerprint = digest([shapes, content, block_size, whole])

    def _sequences(self, file: TokenFile) -> list[_Piece]:
        if not (index := file.index):
            raise OptionError(
                f"{self._url}/{file.info.name} is one stream of token ids. Read it in blocks, with "
                "item_loader=TokensLoader(n) or block_size=n."
            )
        starts = {bisect_left(index.offsets, at) for at in range(0, index.end, SHARD_BYTES)}
        return [
            _Piece(file, index.offset(first), index.offset(last), last - first, first)
            for first, last in pairwise(sorted({*starts, len(index.offsets)}))
        ]

    def blob(self, shard: int) -> Blob:
        file, start, stop, *_ = self._pieces[shard]
        key = digest([self._url, file.info, start, stop])
        return Blob(file.info.name, key, stop - start, (start, stop), is_mapped=True)

    @cached_property
    def stored_bytes(self) -> int:
        return self.raw_bytes

    def open(self, shard: int, data: Bytes) -> OpenShard:
        file, start, stop, rows, first = self._pieces[shard]
        check_size(data, stop - start)
        width = file.dtype.itemsize
        ids = np.frombuffer(data, file.dtype, len(data) // width)
        if self._block_size:
            return _Ids(ids, np.arange(rows + 1) * self._block_size, _AS_INT64)
        assert file.index
        bounds = np.append(0, file.index.lengths[first : first + rows]).cumsum(dtype=np.int64)
        offsets = np.append(file.index.offsets[first : first + rows], stop)
        if (np.diff(bounds) < 0).any() or not np.array_equal(start + bounds * width, offsets):
            raise CorruptDataError(f"the lengths and the offsets in {file.index.name} disagree")
        return _Ids(ids, bounds, np.ndarray.copy)

    def describe(self, shard: int, row: int) -> tuple[str, Indices | None]:
        """Return a block's origin, and where its later documents start if an index says so."""
        assert self._block_size
        file, start, stop, *_ = self._pieces[shard]
        size = self._block_size * file.dtype.itemsize
        start += row * size
        origin = f"{self._url}/{file.info.name}:{(start - file.start) // size + 1}"
        if not file.index or len(file.index.documents) <= 2:
            return origin, None
        starts = file.index.document_starts(start, min(start + size, stop))
        return origin, (starts - start) // file.dtype.itemsize


def _blocks(file: TokenFile, length: int, whole: bool) -> list[_Piece]:
    size = length * file.dtype.itemsize
    end, left = file.info.size, (file.info.size - file.start) % size
    if not whole or left < 2 * file.dtype.itemsize:  # One token has nothing to predict.
        end -= left
    bounds = [*range(file.start, end, max(SHARD_BYTES // size, 1) * size), end]
    return [
        _Piece(file, start, stop, -((start - stop) // size)) for start, stop in pairwise(bounds)
    ]


class _Ids(OpenShard):
    """Its rows stay views of the file until `decode` copies them, just before they are used."""

    def __init__(self, ids: Array, bounds: Indices, decode: Callable[[Array], Array]) -> None:
        self._ids, self._bounds, self._decode = ids, bounds, decode

    def take(self, rows: Indices) -> SampleColumns:
        spans = map(slice, self._bounds[rows].tolist(), self._bounds[rows + 1].tolist())
        return SampleColumns.of(list(map(self._ids.__getitem__, spans)), self._decode)

    def check(self) -> None:
        """Opening has checked any index, and any bytes are valid tokens."""
