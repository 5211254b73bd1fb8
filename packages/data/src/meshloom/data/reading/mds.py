"""Reading Mosaic's MDS shards, in place."""

import hashlib
import json
import pickle
import struct
from collections.abc import Callable
from decimal import Decimal
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import xxhash

from meshloom.data.errors import CorruptDataError, DataError, NotFoundError, OptionError
from meshloom.data.format.arrays import Array
from meshloom.data.format.images import open_image, pillow
from meshloom.data.format.manifest import damaged_index, digest
from meshloom.data.format.rows import SampleColumns
from meshloom.data.format.shardfile import Bytes
from meshloom.data.order.permutation import Indices
from meshloom.data.reading.compression import CODECS, decompressed
from meshloom.data.reading.source import Blob, OpenShard, ShardSource, check_size, sampled_digest
from meshloom.data.storage.store import FileInfo, Store

Decoder = Callable[[bytes], Any]

# An array's type is stored as its bits, plus 1 if it is signed and 2 if it is a float.
_DTYPES = {
    bits + offset: f"{kind}{bits}"
    for offset, kind in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_UNDECODABLE = ValueError, LookupError, ArithmeticError, OSError, RecursionError, struct.error


def is_mds_index(data: bytes) -> bool:
    """Whether an index.json is Mosaic's, even if damaged."""
    return b'"shards"' in data and b'"column_encodings"' in data


class MdsSource(ShardSource):
    """An MDS data set. Its samples are dicts, with the values that Mosaic's reader gives."""

    kind = "mds"

    def __init__(self, index: dict[str, Any], store: Store, block_size: int | None) -> None:
        if block_size:
            raise OptionError(f"block_size needs token shards, and {store.url} holds MDS shards.")
        self._store, self.metadata = store, {}
        try:
            self._shards = [shard for shard in index["shards"] if shard["samples"]]
            layouts = [_layout(shard, store.url) for shard in self._shards]
            decoders = {layout: _SampleDecoder(*layout) for layout in set(layouts)}
            self._decoders = [decoders[layout] for layout in layouts]
            self.rows = np.array([shard["samples"] for shard in self._shards], np.int64)
            self.raw_bytes = sum(shard["raw_data"]["bytes"] for shard in self._shards)
            self._files = [self._stored(shard) for shard in self._shards]
        except DataError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise damaged_index(store.url, error) from None
        self.pickled = any("pkl" in encodings for _, encodings, _ in decoders)
        self.fingerprint = digest([index, sampled_digest(store, self._files)])

    def _stored(self, shard: dict[str, Any]) -> FileInfo:
        """Mosaic's reader replaces each compressed shard of a local folder by its expansion."""
        entry = shard["zip_data"] if shard["compression"] else shard["raw_data"]
        if shard["compression"] and "://" not in self._store.url:
            try:
                self._store.stat(entry["basename"])
            except NotFoundError:
                entry = shard["raw_data"]
        name = PurePosixPath(entry["basename"])
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"the file {str(name)!r} lies outside the folder")
        return FileInfo(str(name), int(entry["bytes"]), "")

    @cached_property
    def revision(self) -> str:
        names = {file.name for file in self._files}
        listed = [file for file in self._store.entries() if file.name in names]
        return digest([self.fingerprint, listed])

    def blob(self, shard: int) -> Blob:
        name, size, _ = self._files[shard]
        return Blob(name, digest([self._store.url, self.fingerprint, name]), size)

    def open(self, shard: int, data: Bytes) -> OpenShard:
        entry, file = self._shards[shard], self._files[shard]
        check_size(data, file.size)
        raw = entry["raw_data"]
        if is_packed := file.name != str(PurePosixPath(raw["basename"])):
            data = decompressed(data, entry["compression"].partition(":")[0], raw["bytes"])
            check_size(data, raw["bytes"])
        opened = _Samples(data, entry["samples"], self._decoders[shard], raw.get("hashes") or {})
        opened.in_memory = is_packed
        return opened


def _layout(shard: dict[str, Any], url: str) -> tuple[tuple[Any, ...], ...]:
    codec = (shard["compression"] or "zstd").partition(":")[0]
    if shard["format"] != "mds" or codec not in CODECS:
        raise DataError(
            f"{url} has shards in the format {shard['format']!r}, with the compression "
            f"{shard['compression']!r}, which is not supported. Write them with MDSWriter."
        )
    if type(shard["samples"]) is not int or not 0 < shard["samples"] < 2**32:
        raise ValueError("a shard's count is not valid")
    return tuple(tuple(shard[f"column_{part}"]) for part in ("names", "encodings", "sizes"))


class _Samples(OpenShard):
    def __init__(
        self, data: Bytes, count: int, decode: "_SampleDecoder", hashes: dict[str, str]
    ) -> None:
        if len(data) < 4 * (count + 2) or struct.unpack_from("<I", data) != (count,):
            raise CorruptDataError(f"it does not hold {count} samples")
        self._bounds = np.frombuffer(data, "<u4", count + 1, 4).astype(np.int64)
        if (np.diff(self._bounds) < 0).any() or self._bounds[-1] != len(data):
            raise CorruptDataError("its offsets do not span the file")
        self._data, self._decode, self._hashes = data, decode, hashes

    def take(self, rows: Indices) -> SampleColumns:
        spans = zip(self._bounds[rows].tolist(), self._bounds[rows + 1].tolist(), strict=True)
        cells = [self._decode.split(self._data, start, stop) for start, stop in spans]
        return SampleColumns.of(cells, self._decode)

    def check(self) -> None:
        for name, expected in self._hashes.items():
            library = xxhash if name.startswith("xxh") else hashlib
            known = name in library.algorithms_available
            if known and getattr(library, name)(self._data).hexdigest() != expected:
                raise CorruptDataError(f"its {name} is not the one in the index")
        self.take(np.arange(len(self._bounds) - 1))


class _SampleDecoder:
    """Splits a sample into its cells, and turns those into a dict."""

    def __init__(
        self, names: tuple[str, ...], encodings: tuple[str, ...], sizes: tuple[int | None, ...]
    ) -> None:
        self._columns = list(zip(names, map(_decoder, encodings), strict=True))
        self._fixed = [(place, size) for place, size in enumerate(sizes) if size is not None]
        self._head = f"<{len(names) - len(self._fixed)}I"

    def split(self, data: Bytes, start: int, stop: int) -> list[bytes]:
        """A sample starts with the sizes of those of its cells that vary."""
        first = start + struct.calcsize(self._head)
        sizes = list(struct.unpack_from(self._head, data, start)) if first <= stop else []
        for place, size in self._fixed:
            sizes.insert(place, size)
        if first + sum(sizes) != stop:
            raise CorruptDataError("a sample's sizes do not add up")
        return [data[a:b] for a, b in pairwise(accumulate(sizes, initial=first))]

    def __call__(self, cells: list[bytes]) -> dict[str, Any]:
        sample = {}
        for (name, decode), cell in zip(self._columns, cells, strict=True):
            try:
                sample[name] = decode(cell)
            except _UNDECODABLE as error:
                raise CorruptDataError(
                    f"A value of the MDS column {name!r} cannot be decoded ({error}). Restore "
                    "the shards from a copy or write the data again."
                ) from None
        return sample


def _decoder(encoding: str) -> Decoder:
    kind, *details = encoding.split(":")
    if kind == "ndarray" and set(details[:1]) <= {*_DTYPES.values(), ""}:
        shape = tuple(map(int, details[1].split(","))) if details[1:] else None
        return partial(_array, details[0] if details else "", shape)
    if encoding in _DTYPES.values():
        return partial(_scalar, encoding)
    if encoding not in _DECODERS:
        raise DataError(f"The MDS encoding {encoding!r} is not supported. Rewrite that column.")
    return _DECODERS[encoding]


def _scalar(dtype: str, cell: bytes) -> Any:
    return np.frombuffer(cell, dtype)[0]


def _array(dtype: str, shape: tuple[int, ...] | None, cell: bytes) -> Array:
    """What the encoding's name leaves open, the type and the shape, comes before the values."""
    start = 0
    if not dtype:
        dtype, start = _DTYPES[cell[0]], 1
    if shape is None:
        count, width = divmod(cell[start], 4)
        shape = struct.unpack_from(f"<{count}{'BHIQ'[width]}", cell, start + 1)
        start += 1 + (count << width)
    return np.frombuffer(bytearray(memoryview(cell)[start:]), dtype).reshape(shape)


def _pixels(cell: bytes) -> Any:
    width, height, length = struct.unpack_from("<3I", cell)
    if width * height > 8 * len(cell):  # Pillow would allocate the image first.
        raise ValueError(f"too few bytes for {width} by {height} pixels")
    return pillow().frombytes(cell[12 : 12 + length].decode(), (width, height), cell[12 + length :])


def _several(decode: Decoder, start: int, cell: bytes) -> list[Any]:
    (count,) = struct.unpack_from("<I", cell, start)
    sizes = struct.unpack_from(f"<{count}I", cell, start + 4)
    bounds = accumulate(sizes, initial=start + 4 + 4 * count)
    return [decode(cell[a:b]) for a, b in pairwise(bounds)]


def _decimal(cell: bytes) -> Decimal:
    return Decimal(cell.decode())


_DECODERS: dict[str, Decoder] = {
    "bytes": bytes,
    "str": bytes.decode,
    "int": partial(int.from_bytes, byteorder="little", signed=True),
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": _decimal,
    "pil": _pixels,
    **dict.fromkeys(("jpeg", "png"), open_image),
    "list[pil]": partial(_several, _pixels, 4),
    **dict.fromkeys(("list[jpeg]", "list[png]"), partial(_several, open_image, 4)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_several, open_image, 0)),
    "pkl": pickle.loads,  # `ShardReader` refuses such a data set without `allow_pickle`
}
