"""Finds the tokens that cover a span of characters."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from meshloom.data.text.chat.spans import Span

_ONLY_SPLIT = ("ByteLevel", "Digits", "Punctuation", "Split")


def by_offsets(encoding: Encoding, spans: Sequence[Span]) -> list[slice]:
    """Return the tokens that overlap each span, from the tokenizer's own offsets."""
    return [_overlapping(encoding, start, end) for start, end in spans]


def _overlapping(encoding: Encoding, start: int, end: int) -> slice:
    first, last = encoding.char_to_token(start), encoding.char_to_token(end - 1)
    if first is None or last is None:  # A normalizer can drop characters.
        inside = [i for i, (a, b) in enumerate(encoding.offsets) if a < end and b > start]
        return slice(inside[0], inside[-1] + 1) if inside else slice(0)
    while (following := encoding.token_to_chars(last + 1)) and following[0] < end:
        last += 1  # One character can take several tokens.
    return slice(first, last + 1)


class ByteWidths:
    """Places the tokens of a byte-level tokenizer by adding up their sizes.

    Tracking offsets takes the tokenizer a third longer. It is not needed where no step can add to
    the text: if the sizes then sum to the text's, nothing was taken out either.
    """

    def __init__(self, backend: Tokenizer) -> None:
        vocabulary = backend.get_vocab()
        self._widths = np.zeros(max(vocabulary.values()) + 1, np.int32)
        self._widths[list(vocabulary.values())] = list(map(len, vocabulary))
        for number, token in backend.get_added_tokens_decoder().items():
            self._widths[number] = len(token.content.encode())
        self._composes = any(_steps(backend.normalizer, "normalizers"))

    @classmethod
    def of(cls, backend: Tokenizer) -> "ByteWidths | None":
        """Return the widths, or None if this tokenizer is not of the kind."""
        model, splits = backend.model, _steps(backend.pre_tokenizer, "pretokenizers")
        affixes = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix")
        suits = (
            [step["type"] for step in splits].count("ByteLevel") == 1
            and all(s["type"] in _ONLY_SPLIT and not s.get("add_prefix_space") for s in splits)
            and all(step["type"] == "NFC" for step in _steps(backend.normalizer, "normalizers"))
            and type(model).__name__ == "BPE"
            and not any(getattr(model, name) for name in (*affixes, "byte_fallback"))
        )
        return cls(backend) if suits else None

    def place(
        self, ids: NDArray[np.int32], bounds: list[int], texts: Sequence[tuple[str, list[Span]]]
    ) -> list[list[slice] | None]:
        """Return the slices of `ids` that overlap each text's spans; None if its tokens are not it.

        `ids` holds the tokens of all texts, which start at `bounds`.
        """
        starts = np.concatenate([[0], self._widths.take(ids).cumsum(dtype=np.int64)])
        firsts, edges, exact = starts[bounds].tolist(), list[int](), []
        for (text, spans), first, stop in zip(texts, firsts, firsts[1:], strict=False):
            size, spans = self._in_bytes(text, spans)
            exact.append(size == stop - first)
            for start, end in spans:
                edges += (first + start, first + end - 1)
        after = iter(starts.searchsorted(edges, side="right").tolist())
        slices = [[slice(next(after) - 1, next(after)) for _ in spans] for _, spans in texts]
        return [found if fits else None for found, fits in zip(slices, exact, strict=True)]

    def _in_bytes(self, text: str, spans: list[Span]) -> tuple[int, list[Span]]:
        if text.isascii():
            return len(text), spans
        if self._composes and not unicodedata.is_normalized("NFC", text):
            return -1, spans
        return len(text.encode()), [
            (len(text[:a].encode()), len(text[:b].encode())) for a, b in spans
        ]


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return list(state[key]) if state["type"] == "Sequence" else [state]
