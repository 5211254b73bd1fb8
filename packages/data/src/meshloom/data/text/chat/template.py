"""Compiles a chat template, and finds its turn markers by rendering probe conversations."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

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
_THOUGHT = "Qzthought"
_THINKING_END = re.compile(r"</([\w:]*(?:think|thought|reason)\w*)>")
_USER = {"role": "user", "content": _ASK}
_ASSISTANT = {"role": "assistant", "content": _REPLY}
_FIRST_CALL = {"name": "qz_call", "arguments": {"key": _VALUE}}
_SECOND_CALL = {"name": "qz_more", "arguments": {"key": _NEXT}}
_CALLS = [{"id": "call00001", "type": "function", "function": _FIRST_CALL}]
_CALL = {"role": "assistant", "content": "", "tool_calls": _CALLS}
_RESULT = {"role": "tool", "content": _NEXT, "tool_call_id": "call00001", "name": "qz_call"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "K"}}}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "D", "parameters": _PARAMETERS},
}


class Tags(NamedTuple):
    """The text that opens and the text that closes a part of a message."""

    opening: str
    closing: str


class ChatTemplate:
    """A compiled chat template, with the text that opens and closes an assistant's reply.

    Args:
        sandbox: The compiled Jinja text.
        variables: The special tokens and the user's `template_options`.
        added_tokens: The tokenizer's added tokens, as text.
    """

    def __init__(
        self, sandbox: Sandbox, variables: Mapping[str, Any], added_tokens: Collection[str] = ()
    ) -> None:
        self.sandbox, self.variables = sandbox, variables
        self._end_token = variables.get("eos_token")
        self._wants_parts = self._wants_json_arguments = self._wants_no_empty_content = False
        self._learn_message_form()
        chat = self._probe([_USER, _ASSISTANT, {**_USER, "content": _NEXT}])
        final = self._probe([_USER, _ASSISTANT])
        if _REPLY not in final:
            raise DataError(self._why_unusable())
        written = "\0".join([sandbox.literals, chat, final])
        self.tokens = [token for token in added_tokens if token.strip() and token in written]
        """The tokenizer's added tokens that this template writes."""
        longest_first = sorted(self.tokens, key=len, reverse=True)
        self._delimiter = re.compile("|".join([*map(re.escape, longest_first), TAG]))
        self._atom = re.compile(rf"{self._delimiter.pattern}|\w+|.", re.DOTALL)
        before = _between(final, _ASK, _REPLY)
        prompt = _between(self._probe([_USER], prompt=True), _ASK)
        shared = self.shared(prompt, before)
        self.reply_prefix = before[shared:]
        """What a plain reply has before it and the prompt has not, such as empty reasoning."""
        self.prompt_suffix = prompt[shared:]
        """What the generation prompt ends with and a plain reply has not before it."""
        at_end, before_user = _between(final, _REPLY), _between(chat, _REPLY, _NEXT)
        self.closings = self._closings(at_end, before_user, prompt)
        """The texts that end a reply. Empty if the template writes none."""
        closing = next(filter(at_end.startswith, self.closings), "")
        self.trailer = at_end[len(closing) :]
        """What follows the last reply's closing, where a served model has stopped."""
        call = _between(self._probe([_USER, _CALL]), _VALUE)
        self.next_turn_tokens = None if self.closings else self._next_turn_tokens(before_user, call)
        """Where nothing closes a reply: the tokens that open the user's and the tool's turn."""
        closes_alike = any(closing in call for closing in self.closings)
        self.call_end = "" if closes_alike else "".join(self._delimiter.findall(call)[-1:])
        """What ends a turn with tool calls, unless that is one of `closings`."""
        thoughts = dict.fromkeys(REASONING_KEYS, _VALUE)
        inside = _between(self._probe([_USER, {**_ASSISTANT, **thoughts}]), _VALUE, _REPLY)
        self.reply_stops = [closing for closing in self.closings if closing not in inside]
        """The closings that stop a served model. Another may also end its reasoning."""
        self.end_markers = self._end_markers()
        """The texts after which a served model should stop."""

    @cached_property
    def renders_tools(self) -> bool:
        """Whether the template writes the tool definitions."""
        return _NAME in self._probe([_USER, _ASSISTANT], [_TOOL])

    @cached_property
    def renders_one_call(self) -> bool:
        """Whether the template writes only one of a turn's tool calls."""
        second = {"id": "call00002", "type": "function", "function": _SECOND_CALL}
        text = self._probe([_USER, {**_CALL, "tool_calls": [*_CALLS, second]}])
        return (_VALUE in text) != (_NEXT in text)

    @cached_property
    def renders_calls(self) -> bool:
        """Whether the template writes tool calls."""
        return "qz_call" in self._probe([_USER, _CALL])

    @cached_property
    def text_follows_result(self) -> bool:
        """Whether a calling turn's text is written after the result of its call."""
        text = self._probe([_USER, {**_CALL, "content": _REPLY}, _RESULT])
        return _REPLY in _between(text, _NEXT)

    @cached_property
    def result_tags(self) -> Tags | None:
        """The tags that the template puts around a tool's result, such as `<tool_response>`."""
        text = self._probe([_USER, _CALL, _RESULT])
        found = re.search(rf"<(\w+)>\s*{_NEXT}\s*</\1>", text)
        return Tags(f"<{found[1]}>", f"</{found[1]}>") if found else None

    @cached_property
    def reasoning_tags(self) -> Tags | None:
        """What encloses reasoning, with its white space. None if the template knows none."""
        for turn in (_ASSISTANT, _CALL):
            text = self._probe([_USER, {**turn, **dict.fromkeys(REASONING_KEYS, _THOUGHT)}])
            before, found, after = text.partition(_THOUGHT)
            opening = list(self._delimiter.finditer(before))[-1:]
            closing = re.match(rf"\s*(?:{self._delimiter.pattern})\s*", after)
            if found and opening and closing:
                return Tags(before[opening[0].start() :], closing[0])
        if named := _THINKING_END.search(self.sandbox.literals.replace("<think>", "</think>")):
            return Tags(f"<{named[1]}>\n", f"\n</{named[1]}>\n\n")
        return None

    @cached_property
    def nests_reasoning(self) -> bool:
        """Whether reasoning typed in a reply would follow the template's own empty block."""
        if not (tags := self.reasoning_tags):
            return False
        typed = {**_ASSISTANT, "content": _THOUGHT.join(tags) + _REPLY}
        apart = {**_ASSISTANT, **dict.fromkeys(REASONING_KEYS, _THOUGHT)}
        texts = [_between(self._probe([_USER, turn]), _ASK) for turn in (typed, apart)]
        first, second = (text.count(tags.closing.strip()) for text in texts)
        return _THOUGHT in texts[1] and first > second

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Return the text of a conversation; with `prompt`, up to where a reply would start."""
        if self._wants_parts:
            messages = list(map(_in_parts, messages))
        if self._wants_json_arguments or self._wants_no_empty_content:
            messages = [self._call_turn(m) if "tool_calls" in m else m for m in messages]
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        return self.sandbox.render({**self.variables, **given})

    def shared(self, expected: str, text: str, start: int = 0) -> int:
        """Return how much of `expected` is at `start` of `text`, in whole words and delimiters."""
        if text.startswith(expected, start):
            return len(expected)
        size = 0
        while (step := expected.find("\n", size + 256) + 1) and text.startswith(
            expected[size:step], start + size
        ):
            size = step  # Whole lines compare much faster.
        for atom in self._atom.finditer(expected, size):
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
        before, longer = (text.partition(_VALUE)[0] for text in (without, with_content))
        self._wants_no_empty_content = _VALUE in without and len(before) < len(longer)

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

    def _end_markers(self) -> list[str]:
        if not self.closings:
            return list(self.next_turn_tokens or ())
        return [*self.reply_stops, self.call_end] if self.call_end else self.reply_stops

    def _why_unusable(self) -> str:
        cause = "it leaves out the assistant's message"
        try:
            self._wants_parts = False
            self.render([_USER, _ASSISTANT])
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
