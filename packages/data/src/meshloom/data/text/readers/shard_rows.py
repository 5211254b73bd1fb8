"""The samples of a shard folder as rows, for folders that hold text or unchecked ids."""

from collections.abc import Iterator, Mapping
from typing import Any

from meshloom.data.reading.reader import ShardReader
from meshloom.data.text.rows import Row

_ROW_SIZE = 1024


def read_samples(reader: ShardReader) -> Iterator[Row]:
    """Yield each sample. A bare string is raw text, and a bare sequence of numbers is token ids."""
    for number, sample in enumerate(reader, 1):
        value = _plain(sample)
        if isinstance(value, str):
            value = {"text": value}
        elif not isinstance(value, dict):
            is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
            value = {"messages" if is_chat else "input_ids": value}
        size = sum(len(item) for item in value.values() if isinstance(item, str | list))
        yield Row(number, value, max(size, _ROW_SIZE))


def _plain(value: Any) -> Any:
    """Return arrays and tensors as lists: workers then need no torch."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
