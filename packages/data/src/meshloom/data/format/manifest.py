"""`index.json`: the list of a data set's shards. Whatever it does not list does not exist."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from meshloom.data.errors import CorruptDataError, DataError, OptionError
from meshloom.data.format.schema import Field

INDEX = "index.json"
FORMAT = "meshloom-shards"
VERSION = 1
SHARD_NAME = re.compile(r"shard-[0-9a-f]{32}\.bin(\.zst)?")
_HEX, _DIGITS = re.compile("[0-9a-f]*"), 32
_COUNTS = "rows", "size", "raw_size", "tokens"


class ShardInfo(NamedTuple):
    """A shard's line in the manifest."""

    checksum: str
    rows: int
    size: int
    raw_size: int
    """The size once decompressed; 0 if the file is not compressed."""
    tokens: int
    """The elements of all rows, if each sample is a 1-D array; else 0."""

    @property
    def name(self) -> str:
        """Named by content, so that writing a new version never touches the old one's files."""
        return f"shard-{self.checksum}.bin{'.zst' if self.raw_size else ''}"


class ShardTable:
    """The shards as the file has them, in columns. A trillion tokens take 100,000 shards."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self.checksums: str = columns["checksums"]
        self._counts = np.stack([np.array(columns[key], np.int64) for key in _COUNTS])
        self.rows, self.sizes, self.raw_sizes, self.tokens = self._counts
        named = _HEX.fullmatch(self.checksums) and len(self.checksums) == _DIGITS * len(self.rows)
        if not named or (self.rows < 1).any() or (self._counts < 0).any():
            raise ValueError("its list of shards is not valid")

    def __getitem__(self, shard: int) -> ShardInfo:
        checksum = self.checksums[_DIGITS * shard : _DIGITS * (shard + 1)]
        return ShardInfo(checksum, *self._counts[:, shard].tolist())


@dataclass
class ShardManifest:
    """The content of `index.json`."""

    schema: Field | None = None
    shards: list[ShardInfo] = field(default_factory=list)
    aligned: bool = False
    pickled: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)

    def fingerprint(self, table: ShardTable | None = None) -> str:
        """Identify the samples and their division into shards."""
        checksums = table.checksums if table else "".join(s.checksum for s in self.shards)
        schema = self.schema.to_json() if self.schema and checksums else None
        return digest([schema, self.aligned, xxhash.xxh3_128_hexdigest(checksums.encode())])

    def to_bytes(self) -> bytes:
        """Return the file's content."""
        counts = {key: [getattr(shard, key) for shard in self.shards] for key in _COUNTS}
        index = {
            "format": FORMAT,
            "version": VERSION,
            "schema": self.schema and self.schema.to_json(),
            "aligned": self.aligned,
            "pickled": self.pickled,
            "metadata": as_json(self.metadata),
            "shards": {"checksums": "".join(shard.checksum for shard in self.shards), **counts},
        }
        return json.dumps({**index, "checksum": _checksum(index)}).encode() + b"\n"

    @classmethod
    def from_json(cls, index: dict[str, Any], where: str) -> ShardManifest:
        """Check and read a parsed `index.json`."""
        manifest, table = read_manifest(index, where)
        manifest.shards = [table[shard] for shard in range(len(table.rows))]
        return manifest


def read_manifest(index: dict[str, Any], where: str) -> tuple[ShardManifest, ShardTable]:
    """Like `ShardManifest.from_json`, but leave the shards in their table."""
    version = index.get("version")
    if isinstance(version, int) and version > VERSION:
        raise DataError(
            f"{where} has shard format {version}, and this release reads up to {VERSION}. "
            "Upgrade meshloom-data."
        )
    try:
        if index["checksum"] != _checksum(index):
            raise ValueError("it does not match its checksum")
        table = ShardTable(index["shards"])
        schema = Field.from_json(index["schema"]) if table.checksums else None
        manifest = ShardManifest(schema, [], index["aligned"], index["pickled"], index["metadata"])
        return manifest, table
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged_index(where, error) from None


def _checksum(index: dict[str, Any]) -> str:
    shards = {key: digest(column) for key, column in index["shards"].items()}
    return digest({**index, "shards": shards, "checksum": None})


def parse_index(data: bytes, where: str) -> dict[str, Any]:
    """Parse an `index.json`, ours or LitData's."""
    try:
        index = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged_index(where, error) from None
    if not isinstance(index, dict):
        raise damaged_index(where, ValueError("it is not a JSON object"))
    return index


def damaged_index(where: str, cause: Exception) -> CorruptDataError:
    """The error for an `index.json` that cannot be understood."""
    reason = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
    return CorruptDataError(
        f"{where}/{INDEX} is damaged: {reason}. Restore it from a copy or write the data again."
    )


def as_json(metadata: Any) -> Any:
    """Return metadata as it will read back."""
    try:
        return json.loads(json.dumps(metadata))
    except (TypeError, ValueError) as error:
        raise OptionError(f"metadata must be JSON: {error}.") from None


def digest(value: Any) -> str:
    """Hash a JSON value, however it was spaced and its keys ordered."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())
