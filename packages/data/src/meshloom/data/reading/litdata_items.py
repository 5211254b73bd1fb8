"""Decoding one of LitData's samples from its leaves."""

import io
import json
import pickle
import struct
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from meshloom.data.errors import CorruptDataError, DataError
from meshloom.data.format import arrays, images
from meshloom.data.format.schema import Field
from meshloom.data.format.values import pickle_refusal

_NUMPY_TYPES = (
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bool"),
)
_TORCH_TYPES = (
    *("float32", "float32", "float64", "float64", "complex64", "complex64", "complex128"),
    *("complex128", "float16", "float16", "bfloat16", "uint8", "int8", "int16", "int16"),
    *("int32", "int32", "int64", "int64", "bool", "uint16"),
)
_MEDIA = ("video", "audio", "tifffile", "tiff", "nifti", "mesh", "pdf")
_SEQUENCES = {"builtins.list": list, "builtins.tuple": tuple, "collections.namedtuple": tuple}


class ItemDecoder:
    """Turns an item's leaves into a sample. It never imports a module that the data names."""

    def __init__(self, config: dict[str, Any], allow_pickle: bool) -> None:
        names = config.get("data_format") or []
        self._bare = config.get("item_loader") == "TokensLoader"
        self._lengths = f"<{len(names)}I"
        self._codecs = [_codec(name, allow_pickle) for name in names]
        spec = config.get("data_spec")
        self._tree = _parse_tree(json.loads(spec)[1]) if spec and not self._bare else None

    def split(self, item: bytes) -> list[bytes]:
        """Cut an item into its leaves."""
        if self._bare:
            return [item]
        leaves, position = [], 4 * len(self._codecs)
        for length in struct.unpack_from(self._lengths, item):
            leaves.append(item[position : position + length])
            position += length
        if position != len(item):
            raise CorruptDataError("the lengths of a sample's fields do not add up")
        return leaves

    def __call__(self, leaves: list[bytes]) -> Any:
        try:
            values = [codec(leaf) for codec, leaf in zip(self._codecs, leaves, strict=True)]
            return _build(self._tree, iter(values))
        except (ValueError, OSError, LookupError, struct.error, StopIteration) as error:
            raise CorruptDataError(
                f"A LitData sample does not match the types in its index.json ({error}). "
                "It is damaged, or was written with other types than the first sample."
            ) from None


def token_field(config: dict[str, Any]) -> Field:
    """Return the type of a token data set's samples."""
    base, _, code = config["data_format"][0].partition(":")
    if base == "no_header_numpy":
        return Field("array", _NUMPY_TYPES[int(code)], 1)
    return Field("tensor", _TORCH_TYPES[int(code)], 1)


def _parse_tree(node: dict[str, Any]) -> Any:
    kind, context = node["type"], node["context"]
    if kind is None:
        return None
    children = [_parse_tree(child) for child in node["children_spec"]]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind], None, children
    if kind == "collections.deque":
        return partial(deque, maxlen=json.loads(context)), None, children
    if kind == "collections.defaultdict":
        return dict, context["dict_context"], children
    mappings = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict}
    if kind not in mappings:
        raise DataError(f"LitData samples that hold a {kind!r} are not supported.")
    return mappings[kind], json.loads(context), children


def _build(tree: Any, values: Iterator[Any]) -> Any:
    if tree is None:
        return next(values)
    kind, keys, children = tree
    items = [_build(child, values) for child in children]
    return kind(items if keys is None else zip(keys, items, strict=True))


def _codec(name: str, allow_pickle: bool) -> Callable[[bytes], Any]:
    """A codec that cannot be used fails only when called, as Arrow chunks call none."""
    base, _, detail = name.partition(":")
    if "pickle" in (base, detail):
        return pickle.loads if allow_pickle else _refuse_pickle
    if base in ("no_header_numpy", "no_header_tensor"):
        return partial(_flat, base == "no_header_tensor", int(detail))
    if base in _MEDIA:
        return bytes
    return _CODECS.get(detail) or _CODECS.get(base) or partial(_refuse_unknown, name)


def _refuse_pickle(_: bytes) -> Any:
    raise pickle_refusal("This LitData data set")


def _refuse_unknown(name: str, _: bytes) -> Any:
    raise DataError(f"LitData's serializer {name!r} is not supported. Store that field as bytes.")


def _number(code: str, data: bytes) -> Any:
    return struct.unpack(code, data)[0]


def _flat(tensor: bool, code: int, data: bytes, shape: Any = -1) -> Any:
    name = (_TORCH_TYPES if tensor else _NUMPY_TYPES)[code]
    array = np.frombuffer(data, arrays.storage_dtype(name)).reshape(shape).copy()
    return arrays.to_tensor(array, name) if tensor else array


def _shaped(tensor: bool, data: bytes) -> Any:
    order = ">" if tensor else "<"
    code, rank = struct.unpack_from(f"{order}II", data)
    return _flat(tensor, code, data[8 + 4 * rank :], struct.unpack_from(f"{order}{rank}I", data, 8))


def _pixels(data: bytes) -> Any:
    width, height, length = struct.unpack_from("<III", data)
    mode = data[12 : 12 + length].decode()
    return images.pillow().frombytes(mode, (width, height), data[12 + length :])


def _image(data: bytes) -> Any:
    return images.image_tensor(images.open_image(data))


def _images(data: bytes) -> list[Any]:
    stream = io.BytesIO(data)
    lengths = [_count(stream) for _ in range(_count(stream))]
    return [_image(stream.read(length)) for length in lengths]


def _json(data: bytes) -> Any:
    return json.loads(data) if data[0] > 0x20 else _tagged(io.BytesIO(data))


def _tagged(stream: io.BytesIO) -> Any:
    tag = stream.read(1)[0]
    if tag == 0:
        return json.loads(_scalar(stream, 0))
    if tag <= 4:
        return [_scalar(stream, tag - 1) for _ in range(_count(stream))]
    if tag == 5:
        return {_scalar(stream, 0): _tagged(stream) for _ in range(_count(stream))}
    if tag == 6:
        rows, keys = _count(stream), [_scalar(stream, 0) for _ in range(_count(stream))]
        return [{key: _cell(stream) for key in keys} for _ in range(rows)]
    return None if tag == 11 else _scalar(stream, tag - 7)


def _cell(stream: io.BytesIO) -> Any:
    tag = stream.read(1)[0]
    return None if tag == 0x10 else _scalar(stream, tag - 0x11)


def _scalar(stream: io.BytesIO, kind: int) -> Any:
    """Read a string (kind 0), an integer, a float or a boolean."""
    if kind == 0:
        return stream.read(_count(stream)).decode()
    code = {1: "<q", 2: "<d", 3: "?"}[kind]
    return _number(code, stream.read(struct.calcsize(code)))


def _count(stream: io.BytesIO) -> int:
    return int(_number("<I", stream.read(4)))


_CODECS: dict[str, Callable[[bytes], Any]] = {
    "int": partial(_number, "<q"),
    "float": partial(_number, "<d"),
    "bool": partial(_number, "?"),
    "str": bytes.decode,
    "text": bytes.decode,
    "bytes": bytes,
    "file": bytes,
    "numpy": partial(_shaped, False),
    "tensor": partial(_shaped, True),
    "json": _json,
    "pil": _pixels,
    "jpeg": _image,
    "image": _image,
    "jpeg_array": _images,
}
