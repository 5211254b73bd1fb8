"""Turns a row of any shape into a conversation, a preference pair, raw text or token ids."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshloom.data.text.rows import IGNORE, Passage, RowError, quote
from meshloom.data.text.schema.columns import ColumnMapping, Shape
from meshloom.data.text.schema.images import ImageSpan
from meshloom.data.text.schema.messages import IMAGE, Chat, is_turn, read_tools
from meshloom.data.text.schema.values import as_list, as_object, as_text, is_missing

Parts = Mapping[str, Any]
_TYPED_IMAGE = "<image>"
_WRITTEN_TURNS = re.compile(r"""\s*\[\s*\{(?=.*?["'](role|from)["']\s*:)""", re.DOTALL)


@dataclass(frozen=True)
class PreferencePair:
    """Two conversations that differ in their last reply."""

    chosen: Chat
    rejected: Chat


@dataclass(slots=True)
class LabelledTokens:
    """Token ids and their unshifted labels, both `[tokens]`, with the places of any images."""

    input_ids: NDArray[np.integer]
    labels: NDArray[np.integer]
    images: Sequence[ImageSpan] = ()


Content = Chat | PreferencePair | Passage | LabelledTokens


def read_row(row: Mapping[str, Any], mapping: ColumnMapping) -> Content:
    """Return what `row` holds, or raise `RowError`."""
    parts = {part: row[column] for part, column in mapping.columns.items()}
    if mapping.shape in ("prompt", "preference"):
        parts |= _written_turns(parts)
    return _READERS[mapping.shape](parts)


def _written_turns(parts: Parts) -> Parts:
    """A table holds messages as JSON. One such cell may be text about a chat; two are not."""
    cells = {part: parts.get(part) for part in ("prompt", "response", "chosen", "rejected")}
    written = {p: c for p, c in cells.items() if isinstance(c, str) and _WRITTEN_TURNS.match(c)}
    return {p: as_list(c, f"`{p}`") for p, c in written.items()} if len(written) > 1 else {}


def _turns(value: Any) -> list[Any] | None:
    if isinstance(value, list) and value and all(map(is_turn, value)):
        return value
    return [value] if is_turn(value) else None


def _context(parts: Parts) -> Chat:
    """Return the conversation up to the reply that `response` or `chosen` holds."""
    chat = Chat(tools=read_tools(parts["tools"]) if "tools" in parts else None)
    chat.template_options = as_object(parts.get("template_options"), "chat_template_kwargs")
    if "messages" in parts:
        chat.extend(as_list(parts["messages"], "the conversation"))
    if "history" in parts:
        _add_history(chat, as_list(parts["history"], "the history"))
    if turns := _turns(parts.get("prompt")):
        chat.extend(turns)
        chat.mark_context(len(chat.messages))
    elif "prompt" in parts:
        texts = [as_text(parts.get(part), f"the {part}") for part in ("prompt", "input")]
        if not (prompt := "\n\n".join(text for text in texts if text.strip())):
            raise RowError("the prompt is empty", "empty")
        chat.add_message("user", prompt)
    if "system" in parts:
        _add_system(chat, as_text(parts["system"], "the system message"))
    if "images" in parts or None in chat.images:
        _add_images(chat, parts.get("images"))
    return chat


def _add_images(chat: Chat, column: Any) -> None:
    """A column's images fill the empty image parts, else each `<image>`, else the first turn."""
    is_list = isinstance(column, list) or (isinstance(column, str) and column.startswith("["))
    listed = as_list(column, "the images") if is_list or is_missing(column) else [column]
    asking = [message for message in chat.messages if message["role"] != "assistant"]
    if listed and not chat.images:
        typed = sum(message["content"].count(_TYPED_IMAGE) for message in asking)
        for message in asking:
            message["content"] = message["content"].replace(_TYPED_IMAGE, IMAGE)
        users = [message for message in asking if message["role"] == "user"]
        if users and not typed:
            users[0]["content"] = IMAGE * (typed := len(listed)) + users[0]["content"]
        chat.images = [None] * typed
    if len(listed) != (places := chat.images.count(None)):
        raise RowError(
            f"the messages have places for {places} image(s), and the images column has "
            f"{len(listed)}; make them equal"
        )
    rest = iter(listed)
    chat.images = [next(rest) if image is None else image for image in chat.images]


def _add_history(chat: Chat, history: list[Any]) -> None:
    for item in history:
        if isinstance(item, list) and len(item) == 2:
            chat.extend([{"role": "user", "content": item[0]}])
            item = {"role": "assistant", "content": item[1]}
        chat.extend([item])


def _add_system(chat: Chat, system: str) -> None:
    if not system.strip():
        return
    if chat.messages and chat.messages[0]["role"] == "system":
        if chat.messages[0]["content"] != system:
            raise RowError("the system column and the first message differ; keep one of them")
        return
    chat.messages.insert(0, {"role": "system", "content": system})
    chat.context_only = {index + 1 for index in chat.context_only}


def _messages(parts: Parts) -> Chat:
    chat = _context(parts)
    if not chat.messages:
        raise RowError("the conversation has no messages", "empty")
    return chat


def _answered(parts: Parts, part: str = "response") -> Chat:
    chat, answer = _context(parts), parts[part]
    if turns := _turns(answer):
        whole = Chat(tools=chat.tools, template_options=chat.template_options)
        whole.extend(turns)
        # Preference sets often repeat the prompt inside each answer.
        roles = [message["role"] for message in whole.messages]
        continues = roles[0] == "assistant" and chat.messages
        if "user" in roles and not continues and part != "response":
            if chat.messages and chat.messages[0]["role"] == "system":
                _add_system(whole, chat.messages[0]["content"])
            return whole
        chat.extend(turns)
    elif not chat.messages:
        raise RowError(
            f"`{part}` is text without a prompt column; name the prompt in data.columns, "
            f"or add 'data.columns={{text: {part}}}' for raw text"
        )
    else:
        chat.add_message("assistant", as_text(answer, f"the {part}"))
    return chat


def _preference(parts: Parts) -> PreferencePair:
    pair = PreferencePair(_answered(parts, "chosen"), _answered(parts, "rejected"))
    if pair.chosen.images or pair.rejected.images or not is_missing(parts.get("images") or None):
        raise RowError("a preference pair has an image, and only pairs of text can be trained on")
    shared = 0
    for chosen, rejected in zip(pair.chosen.messages, pair.rejected.messages, strict=False):
        if chosen != rejected:
            break
        shared += 1
    for chat in (pair.chosen, pair.rejected):
        chat.mark_context(min(shared, len(chat.messages) - 1))
    return pair


def _text(parts: Parts) -> Passage:
    text = as_text(parts["text"], "the text")
    if not text.strip():
        raise RowError("the text is empty", "empty")
    return Passage(text)


def _integers(parts: Parts, part: str, size: int | None = None) -> NDArray[np.int64]:
    values = as_list(parts[part], part)
    if not all(isinstance(value, int) and abs(value) < 2**31 for value in values):
        raise RowError(f"{part} is {quote(values)}, not a list of token ids; mend it")
    if size is not None and len(values) != size:
        raise RowError(f"{part} has {len(values)} values for {size} tokens; make them equal")
    return np.array(values, np.int64)


def _tokens(parts: Parts) -> LabelledTokens:
    ids = _integers(parts, "input_ids")
    given = {
        part: _integers(parts, part, len(ids))
        for part in ("labels", "loss_mask", "attention_mask")
        if not is_missing(parts.get(part))
    }
    labels = given.get("labels", ids)
    if "loss_mask" in given:
        labels = np.where(given["loss_mask"] != 0, labels, IGNORE)
    if "attention_mask" in given:
        ids, labels = ids[given["attention_mask"] != 0], labels[given["attention_mask"] != 0]
    if not len(ids):
        raise RowError("the row has no tokens", "empty")
    return LabelledTokens(ids, labels)


_READERS: dict[Shape, Callable[[Parts], Content]] = {
    "messages": _messages,
    "prompt": _answered,
    "preference": _preference,
    "text": _text,
    "tokens": _tokens,
}
