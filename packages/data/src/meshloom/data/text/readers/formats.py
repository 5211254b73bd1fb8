"""Picks the reader for a file, from its first bytes and its name."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import zstandard

from meshloom.data.errors import DataError
from meshloom.data.storage.suffixes import SUFFIXES, Format, format_of_name
from meshloom.data.text.readers.columnar import read_arrow, read_parquet
from meshloom.data.text.readers.csv_rows import read_delimited
from meshloom.data.text.readers.json_rows import read_json
from meshloom.data.text.readers.plain_text import read_plain
from meshloom.data.text.readers.streams import FileStream
from meshloom.data.text.readers.workbook import read_workbook
from meshloom.data.text.rows import Row
from meshloom.data.text.schema.columns import is_header

_MAGIC: dict[Format, tuple[bytes, ...]] = {
    "parquet": (b"PAR1\x15",),
    "arrow": (b"ARROW1\0\0", b"\xff\xff\xff\xff"),
    "xlsx": (b"PK\x03\x04",),
}
_UNREADABLE = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as xlsx or CSV",
    bytes(4): "not text. Save it as UTF-8",
    b"%PDF-": "a PDF. Save its text as a .txt file",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip or zstd",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip or zstd",
}
_DAMAGE = (OSError, EOFError, UnicodeError, zlib.error, zstandard.ZstdError, zipfile.BadZipFile)


def read_rows(source: FileStream) -> Iterator[Row]:
    """Yield the rows of a file of any supported kind."""
    try:
        kind = _format(source)
        source.check_expansion(has_rows=kind in ("json", "csv", "tsv"))
        if kind in _MAGIC:
            yield from _read_binary(source, kind)
        elif kind in ("csv", "tsv"):
            yield from read_delimited(source, "," if kind == "csv" else "\t")
        else:
            yield from read_json(source) if kind == "json" else read_plain(source)
    except _DAMAGE as error:
        raise _damaged(source, error) from None
    finally:
        source.close()


def _format(source: FileStream) -> Format:
    head = source.binary().read(512)
    for kind, magic in _MAGIC.items():
        if head.startswith(magic):
            return kind
    for start, what in _UNREADABLE.items():
        if head.startswith(start):
            raise DataError(f"{source.name} is {what}.")
    if head[257:262] == b"ustar":
        raise DataError(f"{source.name} is a tar archive. Unpack it and name the folder.")
    named = source.options.format or format_of_name(source.path.name)
    if named == "text" and not source.options.format:
        _refuse_rows_as_text(source)
    if named:
        return named
    if source.text().read(4096).lstrip()[:1] in ("{", "["):
        return "json"
    raise DataError(
        f"The name of {source.name} does not say what it holds. Set data.format to one of "
        f"{', '.join(SUFFIXES)}."
    )


def _refuse_rows_as_text(source: FileStream) -> None:
    """Excel saves its "Unicode text" tables as .txt, and people do the same with JSON Lines."""
    first = source.text().readline(2**16).strip()
    cells = first.split("\t")
    if first.startswith('{"') and first.endswith("}"):
        kind, what = "json", "JSON Lines"
    elif len(cells) > 1 and is_header(cells, source.options.columns):
        kind, what = "tsv", "a table"
    else:
        return
    raise DataError(
        f"{source.name} is named as plain text but looks like {what}. Set data.format={kind} "
        "to read its rows, or data.format=text to train on it as it is."
    )


def _read_binary(source: FileStream, kind: Format) -> Iterator[Row]:
    with _seekable(source) as path:
        try:
            if kind == "xlsx":
                yield from read_workbook(source, path)
            else:
                yield from read_parquet(path) if kind == "parquet" else read_arrow(path)
        except DataError:
            raise
        except Exception as error:  # Damage surfaces as whatever the parser tripped over.
            raise _damaged(source, error) from None


@contextmanager
def _seekable(source: FileStream) -> Iterator[Path]:
    if not source.compressed:
        yield source.path
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "unpacked")
        with path.open("wb") as file:
            shutil.copyfileobj(source.binary(), file)
        yield path


def _damaged(source: FileStream, error: Exception) -> DataError:
    cause = " ".join(str(error).split())[:200].rstrip(".")
    return DataError(
        f"Cannot read {source.name}: {cause}. It may be damaged or cut short: get it again."
    )
