"""Joins documents and cuts them into examples of `max_length` tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshloom.data.text.options import TextOptions
from meshloom.data.text.tokenize.examples import TokenizedRow


class DocumentPacker:
    """Joins tokenized documents in order, and cuts them into examples of `max_length` tokens."""

    def __init__(self, options: TextOptions) -> None:
        self._options = options
        self._pieces: list[NDArray[np.integer]] = []
        self._lengths: list[int] = []
        self._size, self._origin = 0, (0, 0)

    def add(self, file: int, record: TokenizedRow) -> Iterator[dict[str, Any]]:
        """Yield the examples that `record` completes."""
        if record.starts_document and not self._options.pack:
            yield from self.flush()
        ids = record.input_ids
        apart = record.starts_document and not self._options.attend_across_documents
        while len(ids):
            if not self._size:
                self._origin = (file, record.line)
            if apart or not self._size:
                self._lengths.append(0)
            room = self._options.max_length - self._size
            piece, ids = ids[:room], ids[room:]
            self._pieces.append(piece)
            self._lengths[-1] += len(piece)
            self._size += len(piece)
            if self._size == self._options.max_length:
                yield from self.flush()

    def flush(self) -> Iterator[dict[str, Any]]:
        """Yield what is held as a shorter example."""
        # A part of one token has nothing to predict.
        if self._size > len(self._lengths):
            yield {
                "input_ids": np.concatenate(self._pieces),
                "documents": np.array(self._lengths, np.int32),
                "file": self._origin[0],
                "line": self._origin[1],
            }
        self._pieces, self._lengths, self._size = [], [], 0
