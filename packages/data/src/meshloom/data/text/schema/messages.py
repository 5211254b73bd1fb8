"""Brings OpenAI and ShareGPT turns into the one form that chat templates read."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from meshloom.data.text.limits import MAX_MESSAGES
from meshloom.data.text.rows import RowError, quote
from meshloom.data.text.schema.columns import plain_name
from meshloom.data.text.schema.values import as_list, as_text, is_missing, parse_json

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
    "function_call": ("function_call", "tool_call"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "bytes", "path", "url")
_FLAG_KEYS = ("weight", "loss", "train", "loss_weight")
_READ = {*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, *_FLAG_KEYS}
_READ |= {"tool_calls", "function_call", "name", "tool_call_id"}
_TEMPLATE_KEYS = ("functions", "function_calls", "tools", "tool_responses")
_plain = lru_cache(maxsize=1024)(plain_name)

IMAGE = "\ufdd2"
"""Stands for an image in a message's content. Unicode keeps it for a program's own use."""


@dataclass
class Chat:
    """A conversation. Each message has `role` and a string as `content`.

    It may have `tool_calls` and its reasoning, in one form whatever the file's. Keys that mean
    nothing here are kept as the file has them, for the template to read.
    """

    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None
    context_only: set[int] = field(default_factory=set)
    """The indices of assistant messages that are context only."""
    images: list[Any] = field(default_factory=list)
    """For each `IMAGE`, what the row gives as that image; None if a column is to supply it."""
    untrained: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """For a reply that is trained only in part: the character ranges of `content` that are not."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the template. They outrank `data.template_options`."""

    def add_message(self, role: str, content: str) -> None:
        """Add a plain message."""
        self.messages.append({"role": role, "content": content})

    def extend(self, turns: list[Any]) -> None:
        """Add turns as a file has them."""
        if len(self.messages) + len(turns) > MAX_MESSAGES:
            raise RowError(f"the row has more than the limit of {MAX_MESSAGES} messages; split it")
        for turn in turns:
            if not isinstance(turn, dict):
                raise RowError(f"the message {quote(turn)} has no role and content; mend it")
            fields = {_plain(key): value for key, value in turn.items() if value is not None}
            if not _is_trained(fields):
                self.context_only.add(len(self.messages))
            others = {k: v for k, v in turn.items() if v is not None and _plain(k) not in _READ}
            self.messages.append(_message(fields, self.images) | others)

    def mark_context(self, stop: int) -> None:
        """Make the first `stop` messages context only."""
        self.context_only.update(range(stop))


def is_turn(value: Any) -> bool:
    """Return whether `value` is a message."""
    return isinstance(value, dict) and any(_plain(key) in _ROLE_KEYS for key in value)


def read_tools(value: Any) -> list[Any] | None:
    """Return tool definitions in OpenAI's form. ShareGPT has them bare, and as JSON text."""
    tools = [parse_json(t, "a tool") if isinstance(t, str) else t for t in as_list(value, "tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("each tool must be a JSON object; mend the tools")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def _message(fields: dict[str, Any], images: list[Any]) -> dict[str, Any]:
    name = _first(fields, _ROLE_KEYS)
    role = _ROLE_OF.get(_plain(name)) if isinstance(name, str) else None
    if role is None:
        cause = f"the unknown role {quote(name)}" if name is not None else "no role"
        raise RowError(f"a message has {cause}; use system, user, assistant or tool")
    content = _first(fields, _CONTENT_KEYS)
    if role == "function_call":
        calls = parse_json(content, "a function call") if isinstance(content, str) else content
        return {"role": "assistant", "content": "", "tool_calls": _calls(calls)}
    message = {"role": role, "content": _content(content, role, images)}
    if content is not None and len(fields) == 2:
        return message
    if role == "assistant":
        message.update(_assistant_fields(fields))
    for key in ("name", "tool_call_id"):
        if not is_missing(fields.get(key)):
            message[key] = as_text(fields[key], key)
    others = set(fields) - {*_ROLE_KEYS, *_FLAG_KEYS}
    if content is None and others and others.isdisjoint(_TEMPLATE_KEYS) and len(message) == 2:
        raise RowError(f"a message has {quote(sorted(others))} but no content; rename the key")
    return message


def _assistant_fields(fields: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    if calls := fields.get("tool_calls") or fields.get("function_call"):
        calls = parse_json(calls, "tool_calls") if isinstance(calls, str) else calls
        result["tool_calls"] = _calls(calls)
    if (reasoning := as_text(_first(fields, _REASONING_KEYS), "the reasoning")).strip():
        result.update(reasoning_content=reasoning, thinking=reasoning)
    return result


def _content(content: Any, role: str, images: list[Any]) -> str:
    if isinstance(content, str):
        return content
    parts = isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)
    if role == "tool" and isinstance(content, dict | list) and not (parts and content):
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        return "".join(_part(part, role, images) for part in content)
    return as_text(content, "a message's content")


def _part(part: Any, role: str, images: list[Any]) -> str:
    if not isinstance(part, dict):
        return as_text(part, "a part of a message")
    if part.get("type") in _IMAGE_PARTS:
        if role == "assistant":
            raise RowError("a reply has an image, which no model can be taught to write; remove it")
        images.append(next(filter(None, map(part.get, _IMAGE_KEYS)), None))
        return IMAGE
    if part.get("type", "text") not in _TEXT_PARTS:
        raise RowError(
            f"a message has a part of type {quote(part.get('type'))}, and only text and "
            "images can be trained on; remove it"
        )
    if "text" not in part:
        raise RowError(f"the part {quote(part)} of a message has no `text`; add it")
    return as_text(part["text"], "a part of a message")


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for call in value if isinstance(value, list) and value else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(function, dict) or not isinstance(name, str) or not name:
            raise RowError(f"the tool call {quote(call)} has no function name; mend it")
        named = {"id": as_text(call["id"], "a call's id")} if call.get("id") else {}
        function = {"name": name, "arguments": _arguments(function)}
        calls.append({**named, "type": "function", "function": function})
    return calls


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments", function.get("parameters"))
    if is_missing(arguments):
        return {}
    if isinstance(arguments, str):  # Or the template's `tojson` would encode it a second time.
        arguments = parse_json(arguments, "a tool call's `arguments`")
    if not isinstance(arguments, dict):
        raise RowError(f"the arguments {quote(arguments)} are not a JSON object; mend them")
    return arguments


def _is_trained(fields: dict[str, Any]) -> bool:
    weight = next((fields[key] for key in _FLAG_KEYS if key in fields), 1)
    if weight not in (0, 1, "0", "1"):
        raise RowError(f"a message has the weight {quote(weight)}; use 0 or 1")
    return weight in (1, "1")
