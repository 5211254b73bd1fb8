"""Decides from a row's column names what each column is for."""

import difflib
import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from meshloom.data.text.rows import RowError, quote

Shape = Literal["messages", "prompt", "preference", "text", "tokens"]

COLUMN_NAMES: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialogue", "dialog"),
    "prompt": ("prompt", "question", "instruction", "query", "problem", "user", "human"),
    "input": ("input", "context"),
    "response": ("response", "completion", "answer", "output", "solution", "assistant", "reply"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "images": ("images", "image"),
    "template_options": ("chat_template_kwargs", "template_options"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("text",),
    "input_ids": ("input_ids", "token_ids"),
    "labels": ("labels",),
    "loss_mask": ("loss_mask", "completion_mask", "assistant_masks"),
    "attention_mask": ("attention_mask",),
}
"""The keys of `data.columns`, and the column names that are taken for each."""

UNUSED = "; not used: "

_LAST_RESORT = {"prompt": ("input", "inputs"), "response": ("target", "targets", "outputs")}
_CONTEXT = ("system", "tools", "images", "template_options")
_SHAPES: dict[Shape, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "tokens": (("input_ids",), ("labels", "loss_mask", "attention_mask")),
    "preference": (("chosen", "rejected"), ("prompt", "input", "history", *_CONTEXT)),
    "messages": (("messages",), _CONTEXT),
    "prompt": (("prompt", "response"), ("input", "history", *_CONTEXT)),
    "text": (("text",), ()),
}
"""The required and the optional parts of each shape. The first shape that fits is taken."""

_ANSWER_LIKE = re.compile(
    r"(^|_)(labels?|category|class|intent|sentiment|summary|translation)($|_)"
)
_METADATA = re.compile(
    r"^$|^unnamed|(^|_)(id|idx|index|no|url|source|meta|metadata|title|date|timestamp|created"
    r"|lang|language|path|file|name|score|length|count|author|license|split|notes?|comments?)($|_)"
)


@dataclass(frozen=True)
class ColumnMapping:
    """A row's shape, and the column that holds each of its parts."""

    shape: Shape
    columns: Mapping[str, str]
    unused: tuple[str, ...]

    def __str__(self) -> str:
        used = ", ".join(f"{part}: {column}" for part, column in self.columns.items())
        return f"{used}{UNUSED}{_listed(list(self.unused))}" if self.unused else used


def plain_name(name: str) -> str:
    """Return a column or role name without regard to letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff\u200b").strip().casefold())


def map_columns(
    names: Iterable[str], given: Mapping[str, str], *, images: bool = False
) -> ColumnMapping:
    """Return the layout of a row with these column names. `given` is `data.columns`.

    Without `images`, no column is taken for images unless `given` says so.
    """
    names = list(names)
    chosen = {part: _find(column, names) for part, column in given.items()}
    free = [name for name in names if name not in chosen.values()]
    found = {
        part: [chosen[part]] if part in chosen else _matching(free, known)
        for part, known in COLUMN_NAMES.items()
    }
    if not images and "images" not in chosen:
        found["images"] = []
    for part, known in _LAST_RESORT.items():
        found[part] = found[part] or _matching(free, known)
    found["input"] = [name for name in found["input"] if name not in found["prompt"]]
    for shape, (required, optional) in _SHAPES.items():
        parts = [*required, *optional]
        if shape == "preference" and ("messages" in chosen or not found["prompt"]):
            parts = [*required, "messages", *_CONTEXT]
        if all(found[part] for part in required) and set(chosen) <= set(parts):
            columns = {part: _only(part, found, names) for part in parts if found[part]}
            unused = tuple(name for name in names if name not in columns.values())
            if shape == "text" and not chosen and _may_hold_answers(unused):
                raise _unclear(names, "`text` could be raw text or a prompt", found)
            return ColumnMapping(shape, columns, unused)
    raise _unclear(names, "they make no known shape", found)


def is_header(names: Iterable[str], given: Mapping[str, str]) -> bool:
    """Return whether these cells look like column names."""
    known = {plain_name(name) for name in given.values()}.union(*COLUMN_NAMES.values())
    return any(plain_name(name) in known for name in names)


def _matching(names: list[str], known: tuple[str, ...]) -> list[str]:
    return [name for name in names if plain_name(name) in known]


def _find(column: str, names: list[str]) -> str:
    if column in names:
        return column
    if len(alike := _matching(names, (plain_name(column),))) == 1:
        return alike[0]
    close = difflib.get_close_matches(column, names, n=1)
    hint = f"did you mean {quote(close[0])}?" if close else "name one of them"
    raise RowError(
        f"data.columns names {quote(column)}, but the columns are {_listed(names)}; {hint}"
    )


def _only(part: str, found: Mapping[str, list[str]], names: list[str]) -> str:
    if len(found[part]) > 1:
        raise RowError(
            f"the columns are {_listed(names)}, and the {part} could be any of "
            f"{_listed(found[part])}; say which with a setting such as "
            f"{_line({part: found[part][0]})}"
        )
    return found[part][0]


def _may_hold_answers(others: tuple[str, ...]) -> bool:
    plain = [plain_name(name) for name in others]
    turn_names = COLUMN_NAMES["prompt"] + COLUMN_NAMES["response"]
    if any(_ANSWER_LIKE.search(name) or name in turn_names for name in plain):
        return True
    return sum(not _METADATA.search(name) for name in plain) == 1 and len(plain) <= 3


def _unclear(names: list[str], cause: str, found: Mapping[str, list[str]]) -> RowError:
    likely = [name for name in names if not _METADATA.search(plain_name(name))] or names
    if not likely:
        return RowError("the row has no columns", "empty")
    answers = found["response"] or [n for n in likely if _ANSWER_LIKE.search(plain_name(n))]
    prompts = found["prompt"] + found["text"] + [name for name in likely if name not in answers]
    remedy = f"{_line({'text': (found['text'] + likely)[0]})} for raw text"
    if prompts and (others := [name for name in answers + likely if name != prompts[0]]):
        pair = _line({"prompt": prompts[0], "response": others[0]})
        remedy = f"{pair} to train on answers, or {remedy}"
    elif found["prompt"] or found["response"]:
        remedy = f"the missing {'response' if found['prompt'] else 'prompt'} column, or {remedy}"
    if not any(found.values()):
        cause += " (a table needs a header row)"
    return RowError(f"the columns are {_listed(names)}, and {cause}; add {remedy}")


def _line(columns: Mapping[str, str]) -> str:
    def as_yaml(name: str) -> str:
        return name if re.fullmatch(r"[A-Za-z_]\w{3,}", name) else json.dumps(name[:60])

    pairs = ", ".join(f"{part}: {as_yaml(name)}" for part, name in columns.items())
    return shlex.quote(f"data.columns={{{pairs}}}")  # to be pasted into a command


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return ", ".join(map(quote, names[:30])) + more
