"""Values that carry their own types: lists of any length, and whatever they hold.

A value is stored as JSON text followed by attachments, the bytes that JSON cannot hold.
"""

import datetime
import decimal
import json
import pathlib
import pickle
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshloom.data.errors import DataError, SampleError
from meshloom.data.format import arrays, images

_TAG = "$"
_PLAIN = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_AS_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "complex": (complex, complex),
    "uuid": (uuid.UUID, uuid.UUID),
    "path": (pathlib.PurePath, pathlib.Path),
}


def pickle_refusal(where: str) -> DataError:
    """The error for pickled data that the caller has not agreed to load."""
    return DataError(
        f"{where} holds pickled objects, and loading them can run any code. "
        "Pass allow_pickle=True if you trust its author."
    )


def encode_value(value: Any) -> tuple[bytes, bool]:
    """Return the value's bytes, and whether they hold a pickle."""
    encoder = _ValueEncoder()
    try:
        text = json.dumps(encoder.describe(value), separators=(",", ":"))
    except RecursionError:
        raise SampleError("is nested too deeply, or holds itself") from None
    return b"".join([text.encode(), b"\n", *encoder.attachments]), encoder.pickled


def decode_value(data: bytes, allow_pickle: bool) -> Any:
    """Return the value that `encode_value` stored."""
    text, _, attachments = data.partition(b"\n")

    def restore(node: dict[str, Any]) -> Any:
        if _TAG not in node:
            return node
        tag, *details = node[_TAG]
        if tag == "dict":
            return dict(details[0])
        if tag == "timedelta":
            return datetime.timedelta(*details)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](details[0])
        if tag in _AS_TEXT:
            return _AS_TEXT[tag][1](details[0])
        start, stop, *details = details
        return _restore_attachment(tag, attachments[start:stop], details, allow_pickle)

    return json.loads(text, object_hook=restore) if b'{"$":' in text else json.loads(text)


def _restore_attachment(tag: str, data: bytes, details: list[Any], allow_pickle: bool) -> Any:
    if tag == "bytes":
        return data
    if tag == "image":
        return images.decode_image(data)
    if tag == "pickle":
        if not allow_pickle:
            raise pickle_refusal("This data set")
        return pickle.loads(data)
    dtype, shape = details
    array = np.frombuffer(data, arrays.storage_dtype(dtype)).reshape(shape).copy()
    if tag == "tensor":
        return arrays.to_tensor(array, dtype)
    return array[()] if tag == "scalar" else array


class _ValueEncoder:
    def __init__(self) -> None:
        self.attachments: list[bytes] = []
        self.pickled = False
        self._size = 0

    def describe(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, list):
            plain = _PLAIN.issuperset(map(type, value))
            return value if plain else [self.describe(item) for item in value]
        if isinstance(value, Mapping):
            if _TAG not in value and all(type(key) is str for key in value):
                return {key: self.describe(item) for key, item in value.items()}
            return {_TAG: ["dict", self.describe([list(pair) for pair in value.items()])]}
        return {_TAG: self._tagged(value)}

    def _tagged(self, value: Any) -> list[Any]:
        if isinstance(value, np.ndarray | np.generic) and arrays.is_plain(value):
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            data = np.asarray(value, arrays.storage_dtype(value.dtype.name)).tobytes()
            return self._attach(tag, data, value.dtype.name, value.shape)
        if arrays.is_tensor(value):
            data = arrays.from_tensor(value).tobytes()
            return self._attach("tensor", data, arrays.dtype_name(value), list(value.shape))
        if isinstance(value, bytes | bytearray):
            return self._attach("bytes", bytes(value))
        if images.is_image(value):
            return self._attach("image", images.encode_image(value))
        if isinstance(value, datetime.timedelta):
            return ["timedelta", value.days, value.seconds, value.microseconds]
        for tag, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [tag, self.describe(list(value))]  # type: ignore[call-overload]
        for tag, (kind, _) in _AS_TEXT.items():
            if isinstance(value, kind):
                return [tag, str(value)]
        return self._pickle(value)

    def _pickle(self, value: Any) -> list[Any]:
        self.pickled = True
        try:
            return self._attach("pickle", pickle.dumps(value, protocol=5))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise SampleError(f"holds a {type(value).__name__} that cannot be stored") from error

    def _attach(self, tag: str, data: bytes, *details: Any) -> list[Any]:
        self.attachments.append(data)
        self._size += len(data)
        return [tag, self._size - len(data), self._size, *details]
