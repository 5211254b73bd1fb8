"""Tokenizes files into a shard folder."""

import dataclasses
import datetime
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from meshloom.data.errors import DataError
from meshloom.data.progress import progress_bar
from meshloom.data.reading.reader import ShardReader
from meshloom.data.storage.paths import expand_user
from meshloom.data.text.options import TextOptions, as_json
from meshloom.data.text.readers.class_names import class_names
from meshloom.data.text.readers.files import DataFile
from meshloom.data.text.readers.formats import read_rows
from meshloom.data.text.readers.in_memory import rows_folder
from meshloom.data.text.readers.shard_rows import read_samples
from meshloom.data.text.readers.streams import FileStream
from meshloom.data.text.rows import Row
from meshloom.data.text.schema.images import pack_images
from meshloom.data.text.tokenize.examples import (
    EncodedBatch,
    Kind,
    RowBatch,
    RowEncoder,
    TokenizedRow,
)
from meshloom.data.text.tokenize.packing import DocumentPacker
from meshloom.data.text.tokenize.report import RowReport
from meshloom.data.text.tokenize.selection import RowSelection, count_rows
from meshloom.data.text.tokenize.workers import encode_all
from meshloom.data.writing.writer import ShardWriter

METADATA_KEY = "meshloom.text"
VERSION = 2
"""Version 2 added `starts` to rows of token ids."""
BATCH_CHARS = 2**18
_BATCH_ROWS = 4096

Input = DataFile | ShardReader


def name_of(source: Input) -> str:
    """Return what messages call an input."""
    return source.name if isinstance(source, DataFile) else source._name


def folder_of(source: Input, options: TextOptions) -> Path | None:
    """Return where the relative paths of an input's images start first."""
    if options.image_root:
        return expand_user(options.image_root).absolute()
    if isinstance(source, DataFile):
        folder = source.path.parent.absolute()
        return Path.cwd() if folder == rows_folder() else folder
    return None if "://" in source.url else Path(source.url).absolute()


def write_examples(
    inputs: Sequence[Input],
    encoder: RowEncoder,
    writer: ShardWriter,
    workers: int | None = None,
    progress: bool = False,
    *,
    embed_images: bool = False,
) -> None:
    """Write the examples of `inputs`, and their description as the writer's metadata.

    Image files are referred to by their paths, unless `embed_images` has them copied in.
    """
    total = sum(i.path.stat().st_size if isinstance(i, DataFile) else len(i) for i in inputs)
    # Without a terminal the bar is one line at the end, which says nothing of a short wait.
    show = progress and (sys.stderr.isatty() or total > 2**24)
    with progress_bar("Tokenizing", total, show) as advance:
        reading = _BatchReader(inputs, encoder, advance)
        store = _ExampleWriter(writer, encoder, reading.report, embed_images)
        with closing(encode_all(encoder, reading.batches(), workers)) as results:
            for encoded in results:
                store.add(encoded)
        store.finish()
    names = [name_of(source) for source in inputs]
    if not writer.rows:
        raise DataError(_why_nothing_is_left(reading.report, names))
    chat = reading.kind in ("chat", "preference")
    writer.metadata[METADATA_KEY] = {
        "version": VERSION,
        "kind": reading.kind,
        "files": names,
        "report": dataclasses.asdict(reading.report),
        "notes": list(_template_notes(encoder)) if chat else [],
        "tokenizer": encoder.tokenizer.name,
        "vocabulary": encoder.tokenizer.vocabulary_digest,
        "template": encoder.tokenizer.template_digest if chat else None,
        "options": as_json(encoder.options),
        "examples": writer.rows,
        **store.summary(),
    }


class _BatchReader:
    """Cuts the inputs into batches, and settles from the first rows what kind they are."""

    def __init__(
        self, inputs: Sequence[Input], encoder: RowEncoder, advance: Callable[[int], None]
    ) -> None:
        self._inputs, self._encoder, self._advance = inputs, encoder, advance
        self.report = RowReport()
        self.kind: Kind | None = None
        self._selection = RowSelection(encoder.options, self._count, name_of(inputs[0]))

    def _count(self) -> int:
        options = self._encoder.options
        return sum(
            count_rows(
                read_samples(file)
                if isinstance(file, ShardReader)
                else read_rows(FileStream(file.path, file.name, options))
            )
            for file in self._inputs
        )

    def batches(self) -> Iterator[RowBatch]:
        for number, source in enumerate(self._inputs):
            if self._selection.is_done:
                return
            folder = folder_of(source, self._encoder.options)
            has_labels = self._encoder.options.target
            classes = (
                class_names(source.path) if has_labels and isinstance(source, DataFile) else {}
            )
            for rows in self._rows(number, source):
                self.kind = self.kind or self._encoder.kind_of(rows)
                yield RowBatch(number, name_of(source), rows, self.kind, folder, classes)

    def _rows(self, number: int, file: Input) -> Iterator[list[Row]]:
        if isinstance(file, ShardReader):
            for rows in _batched(self._selection.of(read_samples(file))):
                yield rows
                self._advance(len(rows))
            return
        source, done = FileStream(file.path, file.name, self._encoder.options), 0
        for rows in _batched(self._selection.of(read_rows(source))):
            yield rows
            self._advance(step := max(0, source.position - done))
            done += step
        self._advance(file.path.stat().st_size - done)
        self.report.file_notes += [[number, note] for note in source.notes]


def _batched(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += row.size
        # An oversized row is reported at once, not after reading to its end.
        if size >= BATCH_CHARS or len(batch) >= _BATCH_ROWS or _is_too_large(row):
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _is_too_large(row: Row) -> bool:
    return not row.size and getattr(row.value, "reason", None) == "too_large"


class _ExampleWriter:
    """Writes examples, and keeps the figures that would otherwise take a pass over them."""

    def __init__(
        self, writer: ShardWriter, encoder: RowEncoder, report: RowReport, embed: bool
    ) -> None:
        self._writer, self._report, self._embed = writer, report, embed
        self._image_tokens, self._image_count = encoder.tokenizer.images, 0
        self._packer = DocumentPacker(encoder.options)
        tokenizer = encoder.tokenizer
        narrow = tokenizer.vocab_size <= 2**16 and not tokenizer.is_bytes  # That takes any id.
        self._id_type = np.uint16 if narrow else np.int32
        self._digest = xxhash.xxh3_128()
        self._tokens = self._longest = self._longest_part = self._largest_id = 0

    def add(self, encoded: EncodedBatch) -> None:
        self._report.add(encoded.report)
        self._largest_id = max(self._largest_id, encoded.largest_id)
        for record in encoded.records:
            if record.labels is None:
                for sample in self._packer.add(encoded.file, record):
                    self._write(sample)
            else:
                self._write(_sample(encoded.file, record) | self._image_fields(record))

    def _image_fields(self, record: TokenizedRow) -> dict[str, Any]:
        if self._image_tokens is None:
            return {}
        self._image_count += len(record.images)
        self._digest.update("".join(image.digest for image in record.images).encode())
        return pack_images(record.images, embed=self._embed)

    def finish(self) -> None:
        for sample in self._packer.flush():
            self._write(sample)

    def summary(self) -> dict[str, Any]:
        image_format = self._image_tokens if self._image_count else None
        return {
            "images": self._image_count,
            "image_tokens": image_format.fingerprint if image_format else None,
            "digest": self._digest.hexdigest(),
            "tokens": self._tokens,
            "longest": self._longest,
            "longest_part": self._longest_part,
            "largest_id": self._largest_id,
        }

    def _write(self, sample: dict[str, Any]) -> None:
        for value in sample.values():
            if isinstance(value, np.ndarray) and len(value):
                self._digest.update(struct.pack("<q", len(value)) + value.tobytes())
        self._digest.update(sample.get("fields", "").encode())
        size = max(len(sample["input_ids"]), len(sample.get("rejected_input_ids", ())))
        part = int(sample["documents"].max()) if "documents" in sample else size
        if len(starts := sample.get("starts", ())):
            part = int(np.diff([0, *starts, size]).max())
        self._longest, self._longest_part = max(self._longest, size), max(self._longest_part, part)
        self._tokens += len(sample["input_ids"])
        sample["input_ids"] = sample["input_ids"].astype(self._id_type)
        self._writer.write(sample)


def _sample(file: int, record: TokenizedRow) -> dict[str, Any]:
    sample: dict[str, Any] = {"input_ids": record.input_ids, "labels": record.labels}
    if record.starts is not None:
        sample["starts"] = np.array(record.starts, np.int32)
    if record.fields is not None:
        sample["fields"] = record.fields
    if record.rejected:
        sample["rejected_input_ids"] = record.rejected.input_ids
        sample["rejected_labels"] = record.rejected.labels
    return {**sample, "file": file, "line": record.line, "starts_row": record.starts_document}


def _template_notes(encoder: RowEncoder) -> Iterator[str]:
    if not encoder.tokenizer.has_own_template:
        yield (
            "The tokenizer has no chat template, so the default one is used and exported: "
            '"User:\\n...END\\nAssistant:\\n...END\\n", with the end token as END.'
        )
    if not encoder.labeller.ends_replies:
        yield (
            "The chat template writes nothing after the last reply, so that reply teaches the "
            "model nothing about stopping. Consider a template that ends each turn with a token."
        )
    dated = any("strftime_now" in source for source in encoder.tokenizer.templates.values())
    if dated and not encoder.options.template_date:
        yield (
            "The chat template can write the date. To get the same examples on another day "
            f"without the cache, set data.template_date={datetime.date.today()}."
        )


def _why_nothing_is_left(report: RowReport, names: list[str]) -> str:
    what = names[0] + (f" and {len(names) - 1} more files" if len(names) > 1 else "")
    if not report.rows:
        return f"There are no rows in {what}. Check that it is the right file, with a header."
    remedy = "Raise data.max_length." if "too_long" in report.dropped else "Mend the rows."
    return " ".join([f"No row is left in {what}.", *report.notes(names), remedy])
