"""Opens a file as bytes or text, whatever its compression and encoding."""

import gzip
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TextIO

import chardet
import zstandard

from meshloom.data.errors import DataError
from meshloom.data.text.limits import MAX_EXPANSION, MAX_EXPANSION_FROM_BYTES, MAX_ROW_CHARS
from meshloom.data.text.options import TextOptions

_CHUNK, _BUFFER = 2**20, 2**16
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_UNMARKED = ("utf-16-le", "utf-16-be")
# Offered to the detector only so that it does not take other scripts for Windows-1252.
_REFUSED = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030")


class _Zstd(io.RawIOBase):
    """Decompresses frame after frame. zstandard's own reader ends quietly in a file cut short."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._ready, self._rest = file, memoryview(b""), b""
        self._frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            # So little at a time that even the highest ratio stays within tens of megabytes.
            data, self._rest = self._rest or self._file.read(1024), b""
            if not data:
                if not self._frame.eof:
                    raise EOFError("the compressed data ends early")
                return 0
            if self._frame.eof:
                self._frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            self._ready = memoryview(self._frame.decompress(data))
            self._rest = self._frame.unused_data if self._frame.eof else b""
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size


class _Bounded(io.RawIOBase):
    """Unpacked bytes, up to the limit on how much larger than the `packed` file they may be."""

    def __init__(
        self, unpacked: io.RawIOBase | gzip.GzipFile, packed: IO[bytes], name: str
    ) -> None:
        self._unpacked, self._packed, self._name, self._size = unpacked, packed, name, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._size += (size := self._unpacked.readinto(buffer) or 0)
        if self._size > max(MAX_EXPANSION_FROM_BYTES, MAX_EXPANSION * self._packed.tell()):
            raise DataError(
                f"{self._name} unpacks to more than the limit of {MAX_EXPANSION} times its size, "
                "which only endless repetition does. If it is the right file, unpack it first."
            )
        return size


@dataclass
class FileStream:
    """A data file that opens as decompressed bytes or as decoded text, as often as needed."""

    path: Path
    name: str
    """As the user wrote it, for messages."""
    options: TextOptions
    notes: list[str] = field(default_factory=list)
    """What the reader assumed or passed over. Each completes a sentence that starts with `name`."""
    _file: IO[bytes] | None = None
    _encoding: str | None = None

    @property
    def compressed(self) -> bool:
        """Whether the file is gzip or zstd."""
        with self.path.open("rb") as file:
            return file.read(4).startswith((_GZIP, _ZSTD))

    @property
    def position(self) -> int:
        """How many of the file's own bytes have been read."""
        return self._file.tell() if self._file and not self._file.closed else 0

    def binary(self) -> IO[bytes]:
        """Return the decompressed bytes from the start. An earlier stream is closed."""
        self.close()
        self._file = file = self.path.open("rb")
        magic = file.peek(4)[:4]
        if not magic.startswith((_GZIP, _ZSTD)):
            return file
        unpacked = _Zstd(file) if magic == _ZSTD else gzip.GzipFile(fileobj=file)
        return io.BufferedReader(_Bounded(unpacked, file, self.name), _BUFFER)

    def check_expansion(self, *, has_rows: bool) -> None:
        """Refuse now, not after minutes of tokenizing, a file that starts past that limit."""
        if self.compressed:
            stream = self.binary()
            for _ in _blocks(stream) if has_rows else iter(lambda: stream.read(_BUFFER), b""):
                if self.position * MAX_EXPANSION > 2 * MAX_EXPANSION_FROM_BYTES:
                    return

    def text(self) -> TextIO:
        """Return the text from the start, with "\\n" for every kind of line end."""
        self._encoding = self._encoding or self._detect_encoding()
        # A bad byte survives as a surrogate, so that the row which holds it can be named.
        return io.TextIOWrapper(self.binary(), self._encoding, "surrogateescape")

    def close(self) -> None:
        """Close the open stream."""
        if self._file:
            self._file.close()

    def _detect_encoding(self) -> str:
        stream = self.binary()
        blocks = _blocks(stream)
        # Plain ASCII tells nothing, so the sample starts where that ends.
        sample = next((b for b in blocks if 0 in b or not b.isascii()), b"") + stream.read(2**21)
        # chardet gives up UTF-8 at one stray byte or NUL, which would garble every other row.
        # So it may guess only at a sample without a UTF-8 character.
        guesses = _UNMARKED if sample.isascii() else (*_UNMARKED, "cp1252", *_REFUSED)
        allowed = "utf-8", *_MARKED, *(guesses if sample.decode(errors="ignore").isascii() else ())
        found = chardet.detect(
            sample, include_encodings=allowed, no_match_encoding="utf-8", compat_names=False
        )["encoding"]
        if self.options.encoding and found not in _MARKED:
            return self.options.encoding
        if found in _REFUSED:
            raise DataError(
                f"{self.name} is not UTF-8 or UTF-16, and its encoding is in doubt. Save it as "
                f"UTF-8, or name the encoding, as in data.encoding=cp1252 or data.encoding={found}."
            )
        if found == "cp1252":
            self.notes.append(
                "is not UTF-8 and was read as Windows-1252; if that is wrong, set data.encoding"
            )
        return found or "utf-8"  # chardet names none for text with many control codes.


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the bytes up to a line that is too long in any encoding. Its reader refuses it."""
    line = 0
    while line <= 4 * MAX_ROW_CHARS and (block := stream.read(4096)):
        # A JSON array may well be one line.
        line = 0 if b"\n" in block or b"\r" in block or b"}," in block else line + len(block)
        yield block


def lines(stream: TextIO) -> Iterator[str | None]:
    """Yield each line, and None for one past the limit, whose rest is passed over on demand."""
    while line := stream.readline(MAX_ROW_CHARS + 1):
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield line
            continue
        yield None
        while (rest := stream.readline(_CHUNK)) and not rest.endswith("\n"):
            pass
