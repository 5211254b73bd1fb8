"""Compiles a chat template, and finds its turn markers by rendering probe conversations."""

import datetime
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from meshloom.data.errors import DataError
from meshloom.data.text.chat.sandbox import Sandbox
from meshloom.data.text.rows import RowError

Message = dict[str, Any]
Tools = list[Any] | None

REASONING_KEYS = ("reasoning_content", "thinking")
"""Templates read a message's reasoning under either name."""

TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\]"
"""What a delimiter looks like when the tokenizer has no token for it."""

_ASK, _REPLY, _NEXT, _VALUE, _NAME = "Qzask", "Qzreply", "Qznext", "Qzvalue", "qz_tool"
_USER = {"role": "user", "content": _ASK}
_ASSISTANT = {"role": "assistant", "content": _REPLY}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": "call00001",
            "type": "function",
            "function": {"name": "qz_call", "arguments": {"key": _VALUE}},
        }
    ],
}
_RESULT = {"role": "tool", "content": _NEXT, "tool_call_id": "call00001", "name": "qz_call"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "K"}}}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "D", "parameters": _PARAMETERS},
}


class ChatTemplate:
    """A compiled chat template, with the text that opens and closes an assistant's reply.

    Args:
        source: The Jinja text.
        variables: The special tokens and the user's `template_options`.
        added_tokens: The tokenizer's added tokens, as text.
        date: The date for templates that write one.
    """

    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        added_tokens: Collection[str] = (),
        date: datetime.date | None = None,
    ) -> None:
        self._sandbox = Sandbox(source, variables, date or datetime.date.today())
        self._end_token = variables.get("eos_token")
        self._wants_parts = self._wants_json_arguments = self._wants_no_empty_content = False
        self._learn_message_form()
        chat = self._probe([_USER, _ASSISTANT, {**_USER, "content": _NEXT}])
        final = self._probe([_USER, _ASSISTANT])
        if _REPLY not in final:
            raise DataError(self._why_unusable())
        written = "\0".join([self._sandbox.literals, chat, final])
        self.tokens = [token for token in added_tokens if token.strip() and token in written]
        """The tokenizer's added tokens that this template writes."""
        longest_first = sorted(self.tokens, key=len, reverse=True)
        self._delimiter = re.compile("|".join([*map(re.escape, longest_first), TAG]))
        self._atom = re.compile(rf"{self._delimiter.pattern}|\w+|.", re.DOTALL)
        before = _between(final, _ASK, _REPLY)
        prompt = _between(self._probe([_USER], prompt=True), _ASK)
        self.reply_prefix = before[self.shared(prompt, before) :]
        """What lies between the generation prompt and a plain reply, such as empty reasoning."""
        at_end, before_user = _between(final, _REPLY), _between(chat, _REPLY, _NEXT)
        self.closings = self._closings(at_end, before_user, prompt)
        """The texts that end a reply. Empty if the template writes none."""
        call = _between(self._probe([_USER, _CALL]), _VALUE)
        self.calls_close_alike = any(closing in call for closing in self.closings)
        """Whether a turn with tool calls ends with one of `closings` too."""
        self.next_turn_tokens = None if self.closings else self._next_turn_tokens(before_user, call)
        """Where nothing closes a reply: the tokens that open the user's and the tool's turn."""
        self.end_markers = self._end_markers(call)
        """The texts after which a served model should stop."""
        self.renders_tools = _NAME in self._probe([_USER, _ASSISTANT], [_TOOL])

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Return the text of a conversation; with `prompt`, up to where a reply would start."""
        if self._wants_parts:
            messages = list(map(_in_parts, messages))
        if self._wants_json_arguments or self._wants_no_empty_content:
            messages = [self._call_turn(m) if "tool_calls" in m else m for m in messages]
        return self._sandbox.render(messages, tools, prompt)

    def shared(self, expected: str, text: str, start: int = 0) -> int:
        """Return how much of `expected` is at `start` of `text`, in whole words and delimiters."""
        if text.startswith(expected, start):
            return len(expected)
        size = 0
        for atom in self._atom.finditer(expected):
            if not text.startswith(atom[0], start + size):
                break
            size = atom.end()
        return size

    def _closings(self, at_end: str, before_user: str, prompt: str) -> tuple[str, ...]:
        # What the two have in common belongs to the reply, not to the next turn or to the end.
        common = at_end[: self.shared(at_end, before_user)]
        always_prompts = prompt == _between(self._probe([_USER]), _ASK) == at_end
        if always_prompts and (first := self._delimiter.search(common)):
            return (common[: first.end()],)
        if common.strip():
            return (self._through_end_token(common),)
        if not at_end.strip():
            return (common,) if common else ()
        if common and at_end.strip() == self._end_token:
            return (at_end.rstrip(), common)
        inner = self._delimiter.match(before_user)
        return (self._through_end_token(at_end), *([inner[0]] if inner else []))

    def _through_end_token(self, closing: str) -> str:
        if self._end_token and self._end_token in closing:
            return closing[: closing.index(self._end_token) + len(self._end_token)]
        return closing.rstrip()

    def _probe(self, messages: list[Any], tools: Tools = None, prompt: bool = False) -> str:
        # Some templates insist on a system message.
        for opening in ([], [{"role": "system", "content": "Qzsystem"}]):
            with suppress(RowError):
                return self.render([*opening, *messages], tools, prompt)
        return ""

    def _learn_message_form(self) -> None:
        text = self._probe([_USER, _ASSISTANT])
        self._wants_parts = _ASK not in text or _REPLY not in text
        text = self._probe([_USER, _CALL])
        self._wants_json_arguments = _VALUE not in text or repr({"key": _VALUE}) in text
        # Some templates fail without `content`, and others write a block for an empty one.
        with_content = self._probe([_USER, _CALL])
        self._wants_no_empty_content = True
        without = self._probe([_USER, _CALL])
        self._wants_no_empty_content = _VALUE in without and len(without) < len(with_content)

    def _call_turn(self, message: Message) -> Message:
        message = _with_json_arguments(message) if self._wants_json_arguments else dict(message)
        if self._wants_no_empty_content and not message["content"]:
            del message["content"]
        return message

    def _next_turn_tokens(self, before_user: str, call: str) -> tuple[str, str] | None:
        result = _between(self._probe([_USER, _CALL, _RESULT]), _VALUE, _NEXT)
        user = self._delimiter.match(before_user)
        tool = self._delimiter.match(result.removeprefix(call)) or user
        return (user[0], tool[0]) if user and tool and user[0] in self.tokens else None

    def _end_markers(self, call: str) -> list[str]:
        if not self.closings:
            return list(self.next_turn_tokens or ())
        thoughts = dict.fromkeys(REASONING_KEYS, _VALUE)
        inside = _between(self._probe([_USER, {**_ASSISTANT, **thoughts}]), _VALUE, _REPLY)
        markers = [closing for closing in self.closings if closing not in inside]
        return markers if self.calls_close_alike else markers + self._delimiter.findall(call)[-1:]

    def _why_unusable(self) -> str:
        cause = "it leaves out the assistant's message"
        try:
            self._sandbox.render([_USER, _ASSISTANT], None)
        except RowError as error:
            cause = error.message.partition(": ")[2]
        return (
            f"The chat template cannot render a question and its answer: {cause}. "
            "Set data.chat_template to a Jinja file that loops over `messages`."
        )


def _in_parts(message: Message) -> Message:
    if isinstance(content := message["content"], list):
        return message
    return {**message, "content": [{"type": "text", "text": content}]}


def _between(text: str, after: str, before: str | None = None) -> str:
    if after not in text:
        return ""
    rest = text.rpartition(after)[2]
    return rest.partition(before)[0] if before else rest


def _with_json_arguments(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls}
