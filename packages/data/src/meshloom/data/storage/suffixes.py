"""The formats of data files, and the endings of their names."""

from pathlib import PurePosixPath
from typing import Literal

Format = Literal["json", "csv", "tsv", "parquet", "arrow", "xlsx", "text"]
TokenDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]

TARS = (".tar", ".tar.gz", ".tgz")
TAR_SIZES = "sizes.json"
"""Beside tar files, the number of samples in each."""

SUFFIXES: dict[Format, tuple[str, ...]] = {
    "json": (".jsonl", ".json", ".ndjson", ".jl"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather", ".ipc"),
    "xlsx": (".xlsx", ".xlsm"),
    "text": (".txt", ".text", ".md", ".markdown", ".rst"),
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")


def format_of_name(name: str) -> Format | None:
    """Return the format that a file's name states."""
    path = PurePosixPath(name.lower())
    suffix = path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix
    return next((kind for kind, suffixes in SUFFIXES.items() if suffix in suffixes), None)
