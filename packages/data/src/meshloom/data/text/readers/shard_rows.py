"""The samples of a shard folder as rows, for folders that hold text or unchecked ids."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from meshloom.data.errors import DataError
from meshloom.data.reading.reader import ShardReader
from meshloom.data.reading.tars import KEY
from meshloom.data.storage.data_files import is_visible
from meshloom.data.storage.suffixes import format_of_name
from meshloom.data.text.rows import Row, RowError, quote

_ROW_SIZE = 1024
_FOREIGN = ("mds", "webdataset")
_IMAGES = ("jpg", "jpeg", "png", "webp")
_HELD_OUT = re.compile(r"(.*/)?(val|valid|validation|dev|eval|test)", re.IGNORECASE)


def read_samples(reader: ShardReader) -> Iterator[Row]:
    """Yield each sample. A bare string is raw text, and a bare sequence of numbers is token ids."""
    for number, sample in enumerate(reader, 1):
        if reader.kind == "webdataset" and _is_readme(sample):
            continue
        try:
            value = _plain(_columns(sample, reader) if reader.kind in _FOREIGN else sample)
        except RowError as error:
            yield Row(number, error, _ROW_SIZE)
            continue
        if isinstance(value, str):
            value = {"text": value}
        elif not isinstance(value, dict):
            is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
            value = {"messages" if is_chat else "input_ids": value}
        size = sum(len(item) for item in value.values() if isinstance(item, str | list))
        yield Row(number, value, max(size, _ROW_SIZE))


def _is_readme(sample: dict[str, Any]) -> bool:
    stem = sample[KEY].rpartition("/")[2]
    return not any(is_visible(f"{stem}.{extension}") for extension in sample.keys() - {KEY})


def _columns(sample: dict[str, Any], reader: ShardReader) -> dict[str, Any]:
    """Return an MDS or WebDataset sample under the column names that rows usually have."""
    if reader.kind == "mds":  # LLM Foundry's ids, which its older releases stored as bytes
        if (ids := sample.get("tokens")) is None or len(sample) > 1:
            return sample
        is_raw = isinstance(ids, bytes) and not len(ids) % 8
        return {"input_ids": np.frombuffer(ids, "<i8") if is_raw else ids}
    keys: dict[str, Any] = {}
    files: dict[str, Any] = {}
    key = sample.pop(KEY)
    for extension, content in sample.items():
        kind, member = format_of_name(f"x.{extension}"), f"{key}.{extension}"
        is_row = extension.endswith("json") and len(reader) > 1
        if (kind not in (None, "text") and not is_row) or (kind and _HELD_OUT.fullmatch(key)):
            raise DataError(
                f"{reader._name} holds data files such as {quote(member)}, and not WebDataset's "
                "samples. Unpack it and name the folder."
            )
        try:
            columns = _member(extension, content)
        except (ValueError, EOFError, MemoryError, RecursionError) as error:
            raise RowError(f"{quote(member)} cannot be read ({error}); mend it") from None
        row = keys if extension == "json" else files
        if taken := row.keys() & columns:
            raise RowError(f"{quote(member)} is a second {quote(min(taken))}; rename or remove it")
        row |= columns
    return keys | files


def _member(extension: str, content: bytes) -> dict[str, Any]:
    """`0001.prompt.txt` is the column `prompt`, and the keys of `0001.json` are columns."""
    column, _, kind = extension.rpartition(".")
    if kind == "json":
        value = json.loads(content)
        return value if isinstance(value, dict) and not column else {column or "messages": value}
    if kind == "npy":
        return {column or "input_ids": np.lib.format.read_array(io.BytesIO(content))}
    if format_of_name(f"x.{kind}") == "text":
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
        return {column or "text": text}
    return {column or ("image" if kind in _IMAGES else kind): content}


def _plain(value: Any) -> Any:
    """Return arrays and tensors as lists: workers then need no torch."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
