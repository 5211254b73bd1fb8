"""The images of a row: read and checked once, stored beside its tokens, and decoded on demand."""

import base64
import binascii
import io
import json
import os
import stat
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import xxhash

from meshloom.data.errors import DataError
from meshloom.data.format.images import encode_image, is_image, open_image, pillow
from meshloom.data.text.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from meshloom.data.text.rows import RowError, quote
from meshloom.data.text.schema.values import parse_cell


class ImageTokenFormat(Protocol):
    """How a model writes an image in its input. Workers get a pickled copy."""

    @property
    def token_id(self) -> int:
        """What the chat template writes once for each image."""

    @property
    def fingerprint(self) -> str:
        """Changes when the result of `spell` can."""

    def spell(self, token: str, size: tuple[int, int]) -> str:
        """Return the text that takes the place of `token`, for an image of this size."""


@dataclass(frozen=True)
class StoredImage:
    """An image file: its bytes, or where it lies."""

    size: tuple[int, int]
    """Width and height, once it is turned upright."""
    digest: str
    data: bytes = b""
    path: str = ""
    cache: str = ""
    """The folder that remembers `path`, for messages."""

    def read(self) -> bytes:
        """Return the file, which must be the one whose size decided the tokens."""
        if not self.path:
            return self.data
        try:
            data = _read_file(Path(self.path))
        except RowError as error:
            raise DataError(f"Since the data was tokenized, {error.message}.") from None
        if xxhash.xxh3_64_hexdigest(data) != self.digest:
            remedy = f"Delete {self.cache}, which is only a cache," if self.cache else "Wait,"
            raise DataError(f"{self.path} changed after it was read. {remedy} and start again.")
        return data

    def open(self) -> Any:
        """Return an upright Pillow image. The model's processor chooses its colours."""
        return _decode(self.read())


@dataclass(frozen=True)
class ImageSpan:
    """An image, and the positions `start` to `stop` of the tokens that stand for it."""

    image: StoredImage
    start: int
    stop: int


def load_image(reference: Any, folder: Path | None) -> StoredImage:
    """Read a path, bytes, a data URL, or a mapping with one of them. `folder` anchors a path."""
    if isinstance(reference, str) and reference.startswith(("{'", '{"')):
        reference = parse_cell(reference, "the image")
    while isinstance(reference, dict):
        reference = next(filter(None, map(reference.get, ("bytes", "path", "url"))), None)
    if is_image(reference):
        data = image_bytes(reference)
    elif isinstance(reference, bytes):
        data = reference
    elif isinstance(reference, str) and reference.startswith("data:"):
        data = _from_data_url(reference)
    else:
        places = _places(reference, folder)
        path = next(filter(os.path.exists, places), places[0])
        try:
            return _checked(_read_file(Path(path)), path)
        except RowError as error:
            error.images = places
            raise
    return _checked(data, "")


def image_stamp(path: str) -> list[int] | None:
    """Return what changes when an image file is put in place, replaced or made readable."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_ctime_ns]


def _checked(data: bytes, path: str) -> StoredImage:
    try:
        size = _decode(data).size
    except RowError as error:
        raise RowError(
            f"the image {quote(path, 200) if path else 'given'} {error.message}"
        ) from None
    return StoredImage(size, xxhash.xxh3_64_hexdigest(data), b"" if path else data, path)


def image_bytes(image: Any) -> bytes:
    """Return a Pillow image as a file, without loss."""
    if (stored := encode_image(image)).startswith(b"F"):
        return stored[1:]
    image.save(buffer := io.BytesIO(), "PNG" if image.mode != "CMYK" else "TIFF")
    return buffer.getvalue()


def _from_data_url(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(";base64,")[2], validate=True)
    except (binascii.Error, ValueError):
        raise RowError(f"the image {quote(url)} is not valid base64; mend it") from None


def _places(reference: Any, folder: Path | None) -> list[str]:
    """Return where an image may lie: under `folder`, or else under the current one."""
    if not isinstance(reference, str) or not reference:
        raise RowError(f"the image {quote(reference)} is neither a path nor bytes; mend it")
    if "://" in (name := reference.removeprefix("file://")):
        raise RowError(f"the image {quote(name)} is not fetched; download it and give its path")
    # macOS spells accents apart, and Windows has backslashes.
    names = [unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")]
    roots = folder or Path.cwd(), Path.cwd()
    return list(dict.fromkeys(str(root / n) for root in roots for n in (name, *names)))


def _read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_IMAGE_BYTES:
            limit = MAX_IMAGE_BYTES // 2**20
            raise RowError(f"the image {quote(str(path), 200)} is no file of at most {limit} MiB")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise RowError(
            f"the image {quote(str(path), 200)} cannot be read "
            f"({getattr(error, 'strerror', error)}); a relative path starts at the data "
            "file's folder or at the current one, and data.image_root names any other"
        ) from None


def _decode(data: bytes) -> Any:
    library = pillow()
    from PIL import ImageOps

    too_large = f"has more than the limit of {MAX_IMAGE_PIXELS // 2**20} Mi pixels; scale it down"
    try:
        with warnings.catch_warnings(action="ignore", category=library.DecompressionBombWarning):
            image = open_image(data)
        if image.width * image.height <= MAX_IMAGE_PIXELS:
            return ImageOps.exif_transpose(image)  # a copy, so all of it is decoded
    except library.DecompressionBombError:
        pass
    except Exception:  # Pillow's decoders raise a dozen kinds.
        raise RowError("is damaged, or no JPEG, PNG, WebP, GIF, BMP or TIFF; replace it") from None
    raise RowError(too_large)


def pack_images(images: Sequence[StoredImage], *, embed: bool) -> dict[str, Any]:
    """Return a sample's fields. With `embed`, files are copied in and not referred to."""
    files = [image.read() if embed else image.data for image in images]
    index = [
        [*image.size, image.digest, len(data), "" if embed else image.path]
        for image, data in zip(images, files, strict=True)
    ]
    return {"image_index": json.dumps(index), "image_data": b"".join(files)}


def unpack_images(sample: dict[str, Any], cache: str) -> list[StoredImage]:
    """Return the images that `pack_images` stored."""
    images, start = [], 0
    for width, height, digest, length, path in json.loads(sample.get("image_index", "[]")):
        data = bytes(sample["image_data"][start : (start := start + length)])
        images.append(StoredImage((width, height), digest, data, path, cache))
    return images
