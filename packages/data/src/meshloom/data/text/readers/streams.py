"""Opens a file as bytes or text, whatever its compression and encoding."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TextIO, cast

import zstandard

from meshloom.data.errors import DataError
from meshloom.data.text.limits import MAX_ROW_CHARS
from meshloom.data.text.options import TextOptions

_CHUNK = 2**20
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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


@dataclass
class FileStream:
    """One file that is being read."""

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
        if magic.startswith(_GZIP):
            return cast(IO[bytes], gzip.GzipFile(fileobj=file))
        return io.BufferedReader(_Zstd(file), _CHUNK) if magic == _ZSTD else file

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
        chunk = stream.read(_CHUNK)
        for mark, encoding in _MARKS:
            if chunk.startswith(mark):
                return encoding
        if self.options.encoding:
            return self.options.encoding
        even, odd = chunk[:4096:2].count(0), chunk[1:4096:2].count(0)
        if max(even, odd) > min(len(chunk), 4096) / 16:
            if min(even, odd) * 4 > max(even, odd):
                raise DataError(f"{self.name} is not text. Save it as UTF-8, or set data.format.")
            return "utf-16-be" if even > odd else "utf-16-le"
        while chunk and chunk.isascii():
            chunk = stream.read(_CHUNK)
        return self._eight_bit(chunk + stream.read(_CHUNK))

    def _eight_bit(self, sample: bytes) -> str:
        text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
        bad = len(re.findall("[\udc80-\udcff]", text))
        good = len(text) - len(text.encode("ascii", "ignore")) - bad
        if good * 2 >= bad:
            return "utf-8"
        # Western text has an accent here and there; other scripts have whole words of high bytes.
        in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", sample)))
        if good or in_runs * 4 > bad or re.search(rb"[\x81\x8d\x8f\x90\x9d]", sample):
            raise DataError(
                f"{self.name} is neither UTF-8, UTF-16 nor Windows-1252. Save it as UTF-8, or "
                "name its encoding, as in data.encoding=cp1251."
            )
        self.notes.append(
            "is not UTF-8 and was read as Windows-1252; if that is wrong, set data.encoding"
        )
        return "cp1252"


def lines(stream: TextIO) -> Iterator[str | None]:
    """Yield each line, and None for one past the limit, whose rest is passed over on demand."""
    while line := stream.readline(MAX_ROW_CHARS + 1):
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield line
            continue
        yield None
        while (rest := stream.readline(_CHUNK)) and not rest.endswith("\n"):
            pass
