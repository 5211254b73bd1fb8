"""Brings the parts of a message, in any dialect, into one form."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshloom.data.text.rows import RowError, quote
from meshloom.data.text.schema.dialects import DIALECTS, FLAGS, PartForm, gathered
from meshloom.data.text.schema.tools import read_calls
from meshloom.data.text.schema.values import as_flag, as_text, at_path, folded, is_missing

_TYPED = gathered((folded(tag), form) for d in DIALECTS for tag, form in d.typed.items())
_KEYED = gathered((folded(key), form) for d in DIALECTS for key, form in d.keyed)


class Part(NamedTuple):
    """A piece of a message."""

    kind: str
    """text, reasoning, call, result or image."""
    value: Any
    """The text, the call in OpenAI's form, the result's own parts, or the image."""
    trained: bool = True
    keys: Mapping[str, str] = {}
    """For a result, the `name` and `tool_call_id` of its message."""


def read_parts(content: Any) -> list[Part]:
    """Return a message's content, which is text, a part or a list of them."""
    if isinstance(content, dict) and "type" in content and form_of(content):
        content = [content]
    if not isinstance(content, list):
        return [Part("text", as_text(content, "a message's content"))]
    return [part for item in content for part in _read(item)]


def read_result(content: Any, typed_only: bool = False) -> list[Part]:
    """Return what a tool answered. Data that is no list of parts becomes JSON text."""

    def is_part(item: Any) -> bool:
        if not (form := form_of(item)):
            return False
        is_bare = sum(value is not None for value in item.values()) == 1
        return "type" in item or form.kind == "result" or (is_bare and not typed_only)

    if isinstance(content, list) and content and all(map(is_part, content)):
        return read_parts(content)
    return [Part("text", _dumped(content))]


def text_of(content: Any, what: str) -> str:
    """Return text that may come in parts, or as a message of its own."""
    if isinstance(content, dict):
        content = at_path(content, "parts|content") or content
    if not isinstance(content, list | dict):
        return as_text(content, what)
    parts = read_parts(content)
    if any(part.kind != "text" for part in parts):
        raise RowError(f"{what} holds more than text; move the rest into a message")
    return "".join(part.value for part in parts)


def form_of(item: Any) -> PartForm | None:
    """Return the form of a part, or None if no dialect has it."""
    if not isinstance(item, dict):
        return None
    if isinstance(tag := at_path(item, "type"), str):
        forms = list(_TYPED.get(folded(tag), ()))
    else:
        # A table gives each part the keys of all others, as nulls.
        keys = map(folded, [key for key, value in item.items() if value is not None] or item)
        forms = [form for key in keys for form in _KEYED.get(key, ())]
    forms = [form for form in forms if not form.when or at_path(item, form.when)]
    filled = (form for form in forms if at_path(item, form.value) is not None)
    return next(filled, forms[0] if forms else None)


def is_trained(fields: Mapping[str, Any], is_reply: bool = True) -> bool:
    """Return whether the loss flags of a message or of a part let it be trained."""
    verdicts = set()
    for key in FLAGS.keys() & fields.keys():
        if is_missing(value := fields[key]):
            continue
        if (flag := as_flag(value)) is None:
            raise RowError(f"a message has the {key} {quote(value)}; use 0 or 1")
        if flag and not is_reply and FLAGS[key].any_role:
            raise RowError(
                f"`{key}` asks to train a message that is not the assistant's, and only replies "
                "are trained; set it to 0 there"
            )
        verdicts.add(flag == FLAGS[key].trains_if)
    if len(verdicts) > 1:
        raise RowError("a message has two loss flags that disagree", "contradictory")
    return False not in verdicts


def unseen(what: str) -> RowError:
    """Return the error for a message that shows something other than text and images."""
    return RowError(
        f"a message has {what}, and only text and images can be trained on; put it into words"
    )


def _read(item: Any) -> list[Part]:
    if not isinstance(item, dict):
        return [Part("text", as_text(item, "a part of a message"))]
    form = form_of(item)
    if not form or form.kind == "media":
        tag = item.get("type")
        raise unseen(f"a part of type {quote(tag)}" if tag else f"the part {quote(item)}")
    value, trained = at_path(item, form.value), is_trained(item)
    name, call_id = at_path(item, form.name), at_path(item, form.id)
    match form.kind:
        case "text" if value is None and "text" not in item:
            raise RowError(f"the part {quote(item)} of a message has no `text`; add it")
        case "text" | "reasoning":
            return [Part(form.kind, text_of(value, "a part of a message"), trained)]
        case "json":
            return [Part("text", _dumped(value), trained)]
        case "call":
            call = {"name": name, "arguments": value, "id": call_id} if form.name else value
            return [Part("call", call, trained) for call in read_calls(call)]
        case "result":
            given = {"name": name, "tool_call_id": call_id}
            keys = {key: as_text(text, key) for key, text in given.items() if text}
            return [Part("result", read_result(value), keys=keys)]
        case "image":
            if not str(mime := at_path(item, form.mime) or "image").startswith("image"):
                raise unseen(f"a file of type {quote(mime)}")
            is_encoded = form.base64 and isinstance(value, str)
            return [Part("image", f"data:;base64,{value}" if is_encoded else value or None)]
    return []


def _dumped(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, "a tool's result")
