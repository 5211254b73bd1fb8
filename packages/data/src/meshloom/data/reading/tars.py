"""Reading WebDataset's tar files, in place. Consecutive members with one stem are a sample."""

import json
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from meshloom.data.errors import CorruptDataError, DataError, OptionError
from meshloom.data.format.manifest import digest
from meshloom.data.format.rows import SampleColumns
from meshloom.data.format.shardfile import Bytes
from meshloom.data.order.permutation import Indices
from meshloom.data.reading.compression import decompressed
from meshloom.data.reading.source import Blob, OpenShard, ShardSource, check_size, sampled_digest
from meshloom.data.storage.cache import download_folder
from meshloom.data.storage.memory_map import map_file
from meshloom.data.storage.store import FileInfo, LocalStore, Store
from meshloom.data.storage.suffixes import TAR_SIZES

KEY = "__key__"
_BLOCK = 512
_END = bytes(_BLOCK)
_MAX_EXPANDED = 8 << 30
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__($|/)")
_PAX_RECORD = re.compile(rb"(?:^|\n)\d+ (path|size)=([^\n]*)")

Sample = tuple[str, dict[str, tuple[int, int]]]
"""A key, and by extension where each member's bytes start and stop."""


class TarSource(ShardSource):
    """Tar files, each a shard. A sample has `__key__`, and each member's bytes by extension.

    A tar file does not say how many samples it has. Unless a sizes.json beside it does, it is
    read once to count them, and the count is kept in the cache.
    """

    kind = "webdataset"

    def __init__(self, store: Store, files: list[FileInfo], block_size: int | None) -> None:
        if block_size:
            raise OptionError(f"block_size needs token shards, and {store.url} holds tar files.")
        self._store, self.metadata = store, {}
        sizes = self._stated = _stated_sizes(store)
        with ThreadPoolExecutor(1 if isinstance(store, LocalStore) else 4) as pool:
            counts = list(pool.map(lambda file: sizes.get(file.name) or self._count(file), files))
        self._files = [file for file, count in zip(files, counts, strict=True) if count]
        self.rows = np.array([count for count in counts if count], np.int64)
        self.raw_bytes = sum(file.size for file in files)
        shape = [counts, [file.size for file in files]]
        self.fingerprint = digest([shape, sampled_digest(store, files)])

    @property
    def revision(self) -> str:
        return digest([self.fingerprint, self._files])

    def blob(self, shard: int) -> Blob:
        file = self._files[shard]
        return Blob(file.name, digest([self._store.url, file]), file.size)

    def open(self, shard: int, data: Bytes) -> OpenShard:
        check_size(data, self._files[shard].size)
        opened = _Tar(data)
        if len(opened.samples) != self.rows[shard]:
            stated = f", as {TAR_SIZES} has it" * (self._files[shard].name in self._stated)
            raise CorruptDataError(
                f"it holds {len(opened.samples)} samples instead of {self.rows[shard]}{stated}"
            )
        return opened

    def _count(self, file: FileInfo) -> int:
        """Of several ranks, one counts and the others wait for it."""
        note = download_folder(None) / "counts" / digest([self._store.url, file])
        try:
            note.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(note.with_name(f"{note.name[:2]}.lock")):
                with suppress(FileNotFoundError, ValueError):
                    return int(json.loads(note.read_bytes())[0])
                note.write_text(json.dumps([count := self._read_count(file)]))
                return count
        except DataError:
            raise
        except OSError as error:
            raise DataError(
                f"Cannot write to {note.parent}: {error.strerror}. Set MESHLOOM_CACHE to a folder "
                "that can be written."
            ) from None

    def _read_count(self, file: FileInfo) -> int:
        store = self._store
        is_local = isinstance(store, LocalStore)
        data = map_file(Path(store.url, file.name)) if is_local else store.read(file.name)
        try:
            samples = _Tar(data).samples
        except CorruptDataError as error:
            unpack = "" if file.name.endswith(".tar") else ", or decompress it if it is whole"
            raise CorruptDataError(
                f"{store.url}/{file.name} cannot be read as a tar archive: {error}. Copy it "
                f"again{unpack}."
            ) from None
        first = dict(reversed(samples))
        for key, spans in samples:  # With the same extensions, it is another sample of that name.
            if spans.keys().isdisjoint(first[key]):
                raise DataError(
                    f"In {store.url}/{file.name}, the files of the sample {key!r} do not follow "
                    "each other. Pack it again with `tar --sort=name`."
                )
        return len(samples)


def _stated_sizes(store: Store) -> dict[str, int]:
    """OpenCLIP's convention: a JSON object from each file's name to its samples."""
    with suppress(DataError, ValueError, AttributeError):
        stated = json.loads(store.read(TAR_SIZES)).items()
        return {name: count for name, count in stated if type(count) is int and 0 < count < 2**32}
    return {}


class _Tar(OpenShard):
    def __init__(self, data: Bytes) -> None:
        self.in_memory = data[:3] == b"\x1f\x8b\x08"
        self._data = decompressed(data, "gz", _MAX_EXPANDED) if self.in_memory else data
        self.samples: list[Sample] = []
        for name, start, stop in _members(self._data):
            if _METADATA.match(name) or not (parts := _NAME.fullmatch(name)):
                continue
            if not self.samples or self.samples[-1][0] != parts[1]:
                self.samples.append((parts[1], {}))
            if (extension := parts[2].lower()) in self.samples[-1][1]:
                raise CorruptDataError(f"it has {name!r} twice in one sample")
            self.samples[-1][1][extension] = start, stop

    def take(self, rows: Indices) -> SampleColumns:
        data, chosen = self._data, map(self.samples.__getitem__, rows.tolist())
        return SampleColumns.of(
            [{KEY: key, **{e: data[a:b] for e, (a, b) in spans.items()}} for key, spans in chosen]
        )

    def check(self) -> None:
        """Opening has checked every header, and the members have no checksums."""


def _members(data: Bytes) -> Iterator[tuple[str, int, int]]:
    """Yield each regular file's name and place.

    `tarfile` is several times slower, and takes an archive that was cut between files for whole.
    """
    at, extended = 0, dict[bytes, bytes]()
    while (header := data[at : at + _BLOCK]) != _END:
        if len(header) < _BLOCK:
            raise CorruptDataError("it is cut short")
        start, kind = at + _BLOCK, header[156:157]
        try:
            size = int(extended[b"size"]) if b"size" in extended else _number(header[124:136])
            # The checksum counts its own field as eight spaces. Adler-32 sums 256 bytes exactly.
            total = sum((zlib.adler32(half, 0) & 0xFFFF) for half in (header[:256], header[256:]))
            is_sound = size >= 0 and total - sum(header[148:156]) + 256 == _number(header[148:156])
        except ValueError:
            is_sound = False
        if not is_sound:
            raise CorruptDataError(f"its header at byte {at} is not valid")
        at = start + -(-size // _BLOCK) * _BLOCK
        if kind == b"x":
            extended = dict(_PAX_RECORD.findall(data[start : start + size]))
        elif kind == b"L":
            extended = {b"path": data[start : start + size].rstrip(b"\0")}
        else:
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if kind in (b"0", b"\0", b"7"):
                name = extended.get(b"path", name)
                yield name.decode(errors="surrogateescape"), start, start + size
            extended = {}
    if data[at:].strip(b"\0"):
        raise CorruptDataError(f"it has data after its end at byte {at}")


def _number(field: bytes) -> int:
    is_binary = field[0] == 0x80
    return int.from_bytes(field[1:]) if is_binary else int(field.rstrip(b"\0 ") or b"0", 8)
