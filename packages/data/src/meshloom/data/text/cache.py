"""Keeps tokenized files, by their content, the tokenizer, the template and the options."""

import json
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import tokenizers
import xxhash
from filelock import FileLock

from meshloom.data.errors import DataError
from meshloom.data.reading.reader import ShardReader
from meshloom.data.storage.cache import cache_root
from meshloom.data.text.containers.detect import format_of_name
from meshloom.data.text.encoder import Encoder
from meshloom.data.text.locate import File
from meshloom.data.text.tokenizing import Input, folder_of, name_of, tokenize
from meshloom.data.writing.writer import ShardWriter

REMEMBER_FROM_BYTES = 2**26
"""A file this large is hashed again only when the file system says that it changed."""
_SETTLE_SECONDS = 2


def cache_folder() -> Path:
    """Return where tokenized data is kept: under $MESHLOOM_CACHE, or the user's cache folder."""
    return cache_root(None).parent / "tokenized"


def cached(
    inputs: Sequence[Input], encoder: Encoder, workers: int | None = None, progress: bool = False
) -> ShardReader:
    """Return the tokenized inputs. Of any number of processes, one makes them and the rest wait."""
    root = cache_folder()
    try:
        root.mkdir(parents=True, exist_ok=True)
        stamps = _stamps(inputs)
        folder = root / _key(inputs, encoder)
        with suppress(DataError):
            return ShardReader(folder)
        with FileLock(folder.with_suffix(".lock")):
            with suppress(DataError):
                return ShardReader(folder)
            shutil.rmtree(folder, ignore_errors=True)  # What a killed or damaged attempt left.
            with ShardWriter(folder) as writer:
                tokenize(inputs, encoder, writer, workers, progress)
                _require_unchanged(inputs, stamps)
    except DataError:
        raise
    except OSError as error:
        raise DataError(
            f"Cannot keep tokenized data in {root}: {error.strerror or error}. "
            "Set MESHLOOM_CACHE to a folder that can be written and has room."
        ) from None
    return ShardReader(folder)


def _key(inputs: Sequence[Input], encoder: Encoder) -> str:
    contents = [
        [_content_digest(i), format_of_name(i.name)] if isinstance(i, File) else i.fingerprint
        for i in inputs
    ]
    tokenizer = encoder.tokenizer
    options = encoder.options.as_json()
    parts = [contents, options, tokenizer.digest, tokenizer.template_digest, _code_digest()]
    if tokenizer.images:  # Equal files in two folders name different images.
        parts += [tokenizer.images.fingerprint, [str(folder_of(source)) for source in inputs]]
    return xxhash.xxh3_128_hexdigest(
        json.dumps([parts, tokenizer.has_own_template], sort_keys=True).encode()
    )


@cache
def _code_digest() -> str:
    """Labels made by another release must not be reused, and nobody should have to remember so."""
    digest = xxhash.xxh3_128(tokenizers.__version__.encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _stamp(file: File) -> tuple[str, int, int, int, int]:
    try:
        status = file.path.stat()
    except OSError as error:
        raise _unreadable(file, error) from None
    where = str(file.path.resolve())
    return where, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _stamps(inputs: Sequence[Input]) -> list[object]:
    return [_stamp(source)[:-1] if isinstance(source, File) else None for source in inputs]


def _require_unchanged(inputs: Sequence[Input], before: list[object]) -> None:
    for source, old, new in zip(inputs, before, _stamps(inputs), strict=True):
        if old != new:
            raise DataError(
                f"{name_of(source)} changed while it was read. Start again once it is complete."
            )


def _content_digest(file: File) -> str:
    stamp = _, _, size, _, changed = _stamp(file)
    # A write within the clock's resolution would leave the stamp as it is.
    if size < REMEMBER_FROM_BYTES or time.time() - changed / 1e9 < _SETTLE_SECONDS:
        return _hash(file)
    memo = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(repr(stamp).encode())
    with suppress(OSError):
        return memo.read_text("ascii")
    digest = _hash(file)
    memo.parent.mkdir(exist_ok=True)
    partial = memo.with_suffix(f".{os.urandom(8).hex()}")
    partial.write_text(digest, "ascii")
    partial.replace(memo)
    return digest


def _hash(file: File) -> str:
    digest = xxhash.xxh3_128()
    try:
        with file.path.open("rb") as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
    except OSError as error:
        raise _unreadable(file, error) from None
    return digest.hexdigest()


def _unreadable(file: File, error: OSError) -> DataError:
    return DataError(f"Cannot read {file.name}: {error.strerror}. Check its permissions.")
