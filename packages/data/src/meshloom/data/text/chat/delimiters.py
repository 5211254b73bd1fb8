"""Keeps a turn delimiter that is typed inside a message from becoming the delimiter's token.

Before rendering, a break is put into each typed delimiter, so that the whole ones in the text are
the template's or the assistant's. Those are then swapped for aliases of the same length, the breaks
are taken out, and a copy of the tokenizer that knows only the aliases encodes the result.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, cast

from tokenizers import AddedToken, Encoding, Tokenizer

from meshloom.data.text.chat.spans import Span
from meshloom.data.text.chat.template import Message
from meshloom.data.text.rows import RowError

# Unicode keeps these two for a program's own use: text in files does not have them.
_BREAK, _FILLER = "\ufdd0", "\ufdd1"
_BREAKS = re.compile(r"\ufdd0|\\ufdd0")  # The second is what `tojson(ensure_ascii=true)` writes.


class DelimiterEscaper:
    """Escapes `delimiters`, which are added tokens of `backend`."""

    def __init__(self, backend: Tokenizer, delimiters: Collection[str]) -> None:
        self._backend = backend
        names = sorted((name for name in delimiters if len(name) > 1), key=lambda n: (-len(n), n))
        self._aliases = {
            name: _FILLER * (len(name) - 1) + chr(0x100000 + i) for i, name in enumerate(names)
        }
        self._pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def escape(
        self, messages: list[Message], others: list[Any]
    ) -> tuple[list[Message], list[Any]] | None:
        """Return the conversation with breaks in the typed delimiters, or None if it has none.

        `others` is whatever else the row gives the template, such as its tools.
        """
        texts = [m["content"] if len(m) == 2 else _flat(m) for m in map(_typed, messages) if m]
        texts += [_flat(other) for other in others if other]
        if not self._pattern.search("\0".join(texts)):
            return None
        if re.search(f"[{_BREAK}{_FILLER}]|ufdd0", _flat([messages, others])):
            raise RowError("it has the noncharacter U+FDD0 or U+FDD1; remove that")
        return [{**m, **self._break(_typed(m))} for m in messages], self._break(others)

    def encode(self, text: str, spans: Sequence[Span]) -> tuple[Encoding, list[Span]]:
        """Encode an escaped conversation's text. Pass the ids through `restore`."""
        text = self._pattern.sub(lambda match: self._aliases[match[0]], text)
        starts, removed = [], [0]
        for match in _BREAKS.finditer(text):
            starts.append(match.start())
            removed.append(removed[-1] + len(match[0]))
        moved = [
            (start - removed[bisect_left(starts, start)], end - removed[bisect_left(starts, end)])
            for start, end in spans
        ]
        tokenizer = self._alias_tokenizer[0]
        return tokenizer.encode(_BREAKS.sub("", text), add_special_tokens=False), moved

    def restore(self, encoding: Encoding) -> list[int]:
        """Return the real ids of what `encode` gave."""
        ids, (_, real, forged) = encoding.ids, self._alias_tokenizer
        if not forged.isdisjoint(ids):
            raise RowError(
                "a message has a turn delimiter that this tokenizer cannot encode as text; "
                "remove it, or set data.escape_delimiters=false"
            )
        return [real.get(token, token) for token in ids]

    def _break(self, value: Any) -> Any:
        if isinstance(value, str):
            while self._pattern.search(value):  # One delimiter can hold another.
                value = self._pattern.sub(lambda m: m[0][0] + _BREAK + m[0][1:], value)
            return value
        if isinstance(value, dict):
            return {self._break(key): self._break(item) for key, item in value.items()}
        return [self._break(item) for item in value] if isinstance(value, list) else value

    @cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int, int], set[int]]:
        """The copy, the real id of each of its added tokens, and the ids that it must not give."""
        aliased = Tokenizer.from_str(json.dumps(self._without_delimiters()))
        added = self._backend.get_added_tokens_decoder()
        real, unknown = {}, getattr(aliased.model, "unk_token", None)
        for number, token in added.items():
            name = self._aliases.get(token.content, token.content)
            flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": token.normalized}
            aliased.add_tokens([AddedToken(name, single_word=token.single_word, **flags)])
            real[cast(int, aliased.token_to_id(name))] = number
        forged = {aliased.token_to_id(name) for name in self._aliases if name != unknown}
        return aliased, real, {number for number in forged if number is not None}

    def _without_delimiters(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(self._backend.to_str())
        state["added_tokens"] = []
        model = state["model"]
        if model["type"] == "Unigram":  # It would find a delimiter among its own pieces.
            model["vocab"] = [[self._aliases.get(p, p), score] for p, score in model["vocab"]]
        return state


def _typed(message: Message) -> Message:
    """Return the part of a message that the assistant does not write."""
    if message["role"] != "assistant":
        return message
    return {"tool_responses": message["tool_responses"]} if "tool_responses" in message else {}


def _flat(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
