"""Brings turns, in any dialect, into the one form that chat templates read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from meshloom.data.text.limits import MAX_MESSAGES
from meshloom.data.text.rows import RowError, quote
from meshloom.data.text.schema.dialects import EXCHANGES, FLAGS, KEYS, ROLE_OF
from meshloom.data.text.schema.parts import (
    Part,
    form_of,
    is_trained,
    read_parts,
    read_result,
    text_of,
    unseen,
)
from meshloom.data.text.schema.tools import read_calls
from meshloom.data.text.schema.values import as_text, is_missing, parse_cell, plain_name

_READ = {key for what, keys in KEYS.items() if what != "template" for key in keys} | set(FLAGS)
_SPEAKER_OF = {"call": "assistant", "reasoning": "assistant", "result": "tool"}
"""The parts that may stand in a conversation by themselves."""

IMAGE = "\ufdd2"
"""Stands for an image in a message's content. Unicode keeps it for a program's own use."""


@dataclass
class _Turn:
    """A message whose content is still in parts."""

    role: str
    parts: list[Part]
    keys: dict[str, Any] = field(default_factory=dict)
    is_fragment: bool = False
    """Whether the file gives it as a call or as reasoning, and not as a whole reply."""

    def kinds(self) -> set[str]:
        return {part.kind for part in self.parts if part.value != ""}

    def continues(self, earlier: "_Turn") -> bool:
        """Whether both are one reply. After a call, a model stops only to wait for results."""
        if not self.role == earlier.role == "assistant":
            return False
        if self.kinds() == {"call"} and (self.is_fragment or "call" in earlier.kinds()):
            return True
        return earlier.is_fragment and earlier.kinds() <= {"reasoning"}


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

    def add_system(self, system: str) -> None:
        """Put a system message first, unless the conversation starts with the same."""
        if not system.strip():
            return
        if self.messages and self.messages[0]["role"] == "system":
            if self.messages[0]["content"] != system:
                raise RowError("the system column and the first message differ; keep one of them")
            return
        self.messages.insert(0, {"role": "system", "content": system})
        self.context_only = {index + 1 for index in self.context_only}
        self.untrained = {index + 1: ranges for index, ranges in self.untrained.items()}

    def extend(self, items: list[Any]) -> None:
        """Add turns as a file has them."""
        self._check_size(len(items))
        if len(plain := list(filter(None, map(_plain_message, items)))) == len(items):
            self.messages += plain
            return
        turns: list[_Turn] = []
        for turn in (turn for item in items for turn in _read(item)):
            if turns and turn.continues(turns[-1]):
                earlier = turns.pop()
                turn.parts, turn.keys = earlier.parts + turn.parts, earlier.keys | turn.keys
            turns.append(turn)
            self._check_size(len(turns))
        for turn in turns:
            self._add(turn)

    def mark_context(self, stop: int) -> None:
        """Make the first `stop` messages context only."""
        self.context_only.update(range(stop))

    def _check_size(self, more: int) -> None:
        if len(self.messages) + more > MAX_MESSAGES:
            raise RowError(f"the row has more than the limit of {MAX_MESSAGES} messages; split it")

    def _add(self, turn: _Turn) -> None:
        kinds, is_reply = turn.kinds(), turn.role == "assistant"
        if is_reply and "image" in kinds:
            raise RowError("a reply has an image, which no model can be taught to write; remove it")
        if not is_reply and kinds - {"text", "image"}:
            raise RowError(
                f"a {turn.role} message has a tool call or reasoning; make it the assistant's"
            )
        pieces, untrained, size = [], [], 0
        for part in turn.parts:
            if part.kind in ("text", "image"):
                pieces.append(piece := part.value if part.kind == "text" else IMAGE)
                untrained += [(size, size + len(piece))] * (piece != "" and not part.trained)
                size += len(piece)
        self.images += [part.value for part in turn.parts if part.kind == "image"]
        message: dict[str, Any] = {"role": turn.role, "content": "".join(pieces)}
        if "call" in kinds:
            message["tool_calls"] = [part.value for part in turn.parts if part.kind == "call"]
        thoughts = [part.value for part in turn.parts if part.kind == "reasoning"]
        set_reasoning(message, "\n\n".join(dict.fromkeys(filter(None, thoughts))))
        said = [part for part in turn.parts if part.value != ""] or turn.parts
        if is_reply and said and not any(part.trained for part in said):
            self.context_only.add(len(self.messages))
        elif is_reply and any(part.kind != "text" and not part.trained for part in said):
            raise RowError(
                "a reply is trained, but not its reasoning or one of its tool calls; give them "
                "the reply's loss flag"
            )
        elif is_reply and untrained:
            self.untrained[len(self.messages)] = untrained
        self.messages.append(message | turn.keys)


def set_reasoning(message: dict[str, Any], reasoning: str) -> None:
    """Give a reply its reasoning, under both of the names that templates read."""
    if reasoning.strip():
        message.update(reasoning_content=reasoning, thinking=reasoning)


def is_turn(value: Any) -> bool:
    """Return whether `value` is an item of a conversation."""
    if not isinstance(value, dict):
        return False
    return any(plain_name(key) in KEYS["role"] for key in value) or bool(_speaker(value))


def _plain_message(item: Any) -> dict[str, Any] | None:
    """Return a message that is only a role and a text. Most are, and this is much faster."""
    if isinstance(item, dict) and len(item) == 2:
        name, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
        if isinstance(name, str) and isinstance(content, str):
            role = ROLE_OF.get(name)
            return {"role": role, "content": content} if role and role != "call" else None
    return None


def _speaker(item: dict[str, Any]) -> str | None:
    """Return the role of an item that names none: a lone part, or Gemini's first question."""
    if "type" in item and (form := form_of(item)):
        return _SPEAKER_OF.get(form.kind)
    return "user" if item.keys() == {"parts"} else None


def _first(fields: dict[str, Any], what: str) -> Any:
    return next((fields[key] for key in KEYS[what] if key in fields), None)


def _read(item: Any) -> Iterator[_Turn]:
    if isinstance(item, str) and item.startswith("{"):
        item = parse_cell(item, "a message")
    if not isinstance(item, dict):
        raise RowError(f"the message {quote(item)} has no role and content; mend it")
    fields = {plain_name(key): value for key, value in item.items() if value is not None}
    if (name := _first(fields, "role")) is not None:
        if (role := ROLE_OF.get(plain_name(name)) if isinstance(name, str) else None) is None:
            raise RowError(
                f"a message has the unknown role {quote(name)}; use system, user, assistant or tool"
            )
        others = {k: v for k, v in item.items() if v is not None and plain_name(k) not in _READ}
        yield from _apart(_turn(role, fields, others))
    elif role := _speaker(item):
        yield from _apart(_Turn(role, read_parts(item.get("parts", item)), is_fragment=True))
    elif keys := next((keys for keys in EXCHANGES if fields.keys() >= set(keys)), None):
        if not is_missing(system := fields.pop("system", None)):
            yield _turn("system", {"content": system}, {})
        yield from _apart(_turn("user", {"content": fields.pop(keys[0])}, {}))
        yield from _apart(_turn("assistant", {"content": fields.pop(keys[1]), **fields}, {}))
    else:
        raise RowError("a message has no role; use system, user, assistant or tool")


def _turn(role: str, fields: dict[str, Any], others: dict[str, Any]) -> _Turn:
    _refuse_unread(fields)
    content, is_call = _first(fields, "content"), role == "call"
    if is_call:
        role, parts = "assistant", [Part("call", call) for call in read_calls(content)]
    elif role == "tool" and content is not None:
        parts = read_result(content, typed_only=True)
    else:
        parts = read_parts(_first(fields, "parts") if content is None else content)
    if images := _first(fields, "images"):
        parts[:0] = [Part("image", i) for i in (images if isinstance(images, list) else [images])]
    if role == "assistant":
        parts.insert(0, Part("reasoning", text_of(_first(fields, "reasoning"), "the reasoning")))
        calls: Any = next(filter(None, map(fields.get, KEYS["calls"])), [])
        parts += [Part("call", call) for call in read_calls([] if is_missing(calls) else calls)]
    if not is_trained(fields, role == "assistant"):
        parts = [part._replace(trained=False) for part in parts]
    named = ("name", "tool_call_id")
    keys = {key: as_text(fields[key], key) for key in named if not is_missing(fields.get(key))}
    turn = _Turn(role, parts, keys | others, is_call)
    is_bare = content is None and not turn.kinds() and not keys
    if is_bare and others and _first(fields, "template") is None:
        raise RowError(f"a message has {quote(sorted(others))} but no content; rename the key")
    return turn


def _refuse_unread(fields: dict[str, Any]) -> None:
    if media := _first(fields, "media"):
        raise unseen(f"the video or sound {quote(media)}")
    if _first(fields, "offsets"):
        raise RowError(
            "a message says by offsets which of its text to train; give its content as parts, "
            'such as {"type": "text", "text": "...", "weight": 0}'
        )
    if _first(fields, "unclear_flag") is not None:
        raise RowError(
            "a message has a `mask`, which could mean either; name it `train` if true means "
            "that the message is trained, or else `masked`"
        )


def _apart(turn: _Turn) -> Iterator[_Turn]:
    """Make each tool's result among a turn's parts a message of its own."""
    if "result" not in turn.kinds():
        yield turn
        return
    for is_result, group in groupby(turn.parts, lambda part: part.kind == "result"):
        if is_result:
            yield from (_Turn("tool", part.value, dict(part.keys)) for part in group)
        elif (rest := _Turn(turn.role, list(group), turn.keys)).kinds():
            yield rest
