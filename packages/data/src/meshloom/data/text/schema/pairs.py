"""Finds the two answers of a preference pair where a row has no prompt and answer columns."""

import os
import re
from contextlib import suppress
from typing import Any

from meshloom.data.text.rows import RowError
from meshloom.data.text.schema.dialects import RANKINGS, RankingForm
from meshloom.data.text.schema.values import as_list, at_path

_OPENING = re.compile(r"\s*(System|Human|User):")
# Backwards. Chinese and Japanese have no spaces, so each of their characters is a word.
_LAST_WORD = re.compile(r"[^\s\u2e80-\u9fff\uff00-\uffef]*\s*")
_CONVERSATIONS = ("messages", "contents")


def transcript_turns(text: str) -> list[dict[str, str]] | None:
    """Return the turns of a text such as "Human: ... Assistant: ...", or None if it is none."""
    if not _OPENING.match(text) or "\nAssistant:" not in text:
        return None
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    _, *pieces = re.split(f"{gap}(System|Human|User|Assistant): ?", gap + text.lstrip())
    return [{"role": r, "content": c} for r, c in zip(pieces[::2], pieces[1::2], strict=True)]


def shared_start(chosen: str, rejected: str) -> int:
    """Return the length of the whole words that both texts start with, short of the last."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are no paths)
    rest = _LAST_WORD.match(shared[::-1])
    return len(shared) - (rest.end() if rest else 0)


def with_ranked_answers(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row whose answers come as a list with verdicts, with `chosen` and `rejected`."""
    for form in RANKINGS:
        if form.key in row and (pair := _pair(row[form.key], form)):
            return {key: value for key, value in row.items() if key != form.key} | pair
        for key in _CONVERSATIONS:
            if not (turns := row.get(key)) or not isinstance(turns, list | str):
                continue
            if isinstance(turns, str) and form.key in turns:
                turns = _as_entries(turns) or turns
            if isinstance(last := turns[-1], dict) and (pair := _pair(last.get(form.key), form)):
                return {**row, key: turns[:-1], **pair}
    return row


def _as_entries(cell: Any) -> list[Any]:
    with suppress(RowError):
        return as_list(cell, "the answers")
    return []


def _pair(cell: Any, form: RankingForm) -> dict[str, Any]:
    if not cell or len(entries := _as_entries(cell)) != 2:
        return {}
    pair = {}
    for entry in entries:
        verdict, answer = at_path(entry, form.verdict), at_path(entry, form.answer)
        if answer is not None and verdict in (form.preferred, form.rejected):
            turn = answer if isinstance(answer, dict) else {"role": "assistant", "content": answer}
            pair["chosen" if verdict == form.preferred else "rejected"] = turn
    return pair if len(pair) == 2 else {}
