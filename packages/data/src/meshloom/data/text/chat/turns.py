"""Works out what a served model sees before one turn, and what it must write to give that turn.

The prompt is the rendering of the earlier messages with the generation prompt, as a server makes
it. The reply is what the template adds for the turn while that is the newest, up to its end marker.
"""

import re
from dataclasses import dataclass, replace
from typing import NoReturn

from meshloom.data.text.chat.template import (
    REASONING_KEYS,
    TAG,
    ChatTemplate,
    Message,
    Tags,
    Tools,
)
from meshloom.data.text.rows import RowError

_STAND_IN = "Qzstandin7reply"
_MARKUP = re.compile(rf"{TAG}|\s+")
_SURELY_DISTINCT = 64
"""Text of this length is not found in a reply by chance."""
_SWITCH = re.compile("think|reason")


@dataclass(frozen=True, slots=True)
class Completion:
    """One request to a served model: its prompt, and the reply through its end marker."""

    prompt: str
    reply: str
    trailer: str = ""
    """What the template writes after the reply, such as a line break."""
    omits: bool = False
    """Whether the template has no place for the turn's text."""
    is_rebuilt: bool = False
    """Whether the reply is not simply the rest of the template's text after the prompt."""


def completions(
    template: ChatTemplate, messages: list[Message], tools: Tools, index: int, prompt: str
) -> list[Completion]:
    """Return the requests that give message `index`: two if its text follows a tool's result."""
    history, message = messages[:index], messages[index]
    _require_calls(template, message)
    silent = {**message, "content": ""}
    if "tool_responses" in message:  # The results are part of the message.
        call = {key: value for key, value in silent.items() if key != "tool_responses"}
        found = [_Turn(template, history, tools, prompt).complete(call)] * ("tool_calls" in call)
        return found + _after_results(template, history, tools, message, [])
    found = [_Turn(template, history, tools, prompt).complete(message)]
    end, reply = template.call_end, found[0].reply
    if "tool_calls" in message and end and template.text_follows_result and end in reply:
        call_only = reply[: reply.rindex(end) + len(end)]
        if call_only != reply:  # The model has stopped, and goes on once it has the results.
            later = messages[index + 1 :]
            count = next((i for i, m in enumerate(later) if m["role"] != "tool"), len(later))
            rest = _after_results(template, history, tools, message, later[:count]) if count else []
            return [Completion(prompt, call_only, omits=not rest, is_rebuilt=True), *rest]
    return found


def _after_results(
    template: ChatTemplate,
    history: list[Message],
    tools: Tools,
    message: Message,
    results: list[Message],
) -> list[Completion]:
    if not message["content"].strip():
        return []
    prompt = template.render([*history, {**message, "content": ""}, *results], tools, True)
    text = template.render([*history, message, *results], tools)
    prompt = prompt[: template.shared(prompt, text)]
    if message["content"].strip() not in text[len(prompt) :]:
        _refuse(
            "the chat template has no place for a turn's text after the results of its calls; "
            "put the results in messages of the role `tool`, and the text in a turn after them"
        )
    reply = text[len(prompt) :].removesuffix(template.trailer)
    return [Completion(prompt, reply, text[len(prompt) + len(reply) :], is_rebuilt=True)]


def split_reasoning(content: str, tags: Tags) -> tuple[str, str] | None:
    """Return the reasoning that is typed at the start of a reply, and the answer after it."""
    opening, closing = (tag.strip() for tag in tags)
    reasoning, found, answer = content.partition(closing)
    if not found or not content.lstrip().startswith(opening):
        return None
    return reasoning.lstrip().removeprefix(opening).strip(), answer.lstrip("\n")


class _Turn:
    """The place in a conversation where a served model has been given `prompt`."""

    def __init__(
        self, template: ChatTemplate, history: list[Message], tools: Tools, prompt: str
    ) -> None:
        self._template, self._history, self._tools, self._prompt = template, history, tools, prompt
        self._tags = template.reasoning_tags

    def complete(self, message: Message) -> Completion:
        """Return the request that gives `message`, with all of its reasoning."""
        message = self._in_prompts_mode(message)
        text = as_rendered = self._render(message)
        is_left_out = REASONING_KEYS[0] in message and not self._has_reasoning(message, text)
        if is_left_out:
            message = self._with_typed_reasoning(message)
            text = self._render(message)
        text, omits = self._with_whole_content(message, text)
        if omits and is_left_out:
            self._refuse_reasoning()
        continues = text.startswith(self._prompt)
        rest = text[len(self._prompt) :] if continues else self._after_other_prompt(text)
        if self._tags and self._prompt_ends_with(self._tags.opening):
            must_close = not continues or bool(_SWITCH.search(self._tags.opening))
            rest = _inside_reasoning(rest, self._tags, must_close)
        completion = self._ended(rest, "tool_calls" in message)
        return replace(completion, omits=omits, is_rebuilt=not continues or text != as_rendered)

    def _render(self, message: Message) -> str:
        return self._template.render([*self._history, message], self._tools)

    def _newest(self, text: str) -> str:
        """Return the end of `text`, which has nothing of the earlier messages."""
        return text[len(self._prompt.removesuffix(self._template.prompt_suffix)) :]

    def _prompt_ends_with(self, tag: str) -> bool:
        return self._prompt[-256:].rstrip().endswith(tag.strip())

    def _in_prompts_mode(self, message: Message) -> Message:
        """Refuse reasoning after a prompt that has closed it, and drop an empty block there."""
        if not self._tags or not self._prompt_ends_with(self._tags.closing):
            return message
        typed = split_reasoning(message["content"], self._tags)
        if REASONING_KEYS[0] in message or (typed and typed[0]):
            _refuse(
                "the reply has reasoning, and the chat template's prompt tells the model to answer "
                f"without any; {self._switch(self._tags.closing.strip())}"
            )
        return {**message, "content": typed[1]} if typed else message

    def _switch(self, closing: str) -> str:
        """Name the setting under which the prompt lets the model reason."""
        template = self._template
        for name in sorted(filter(_SWITCH.search, template.sandbox.variables)):
            for value, spelled in ((True, "true"), ("thinking", "thinking"), ("high", "high")):
                try:
                    other = ChatTemplate(template.sandbox, {**template.variables, name: value})
                    prompt = other.render(self._history, self._tools, True)
                except RowError:
                    continue
                if not prompt.rstrip().endswith(closing):
                    return f"set 'data.template_options={{{name}: {spelled}}}'"
        return "remove the reasoning, or set data.chat_template to a template that allows it"

    def _has_reasoning(self, message: Message, text: str) -> bool:
        reasoning = message[REASONING_KEYS[0]].strip()
        if len(reasoning) >= _SURELY_DISTINCT and reasoning in self._newest(text):
            return True
        return text != self._render(_without_reasoning(message))

    def _with_typed_reasoning(self, message: Message) -> Message:
        if not self._tags:
            self._refuse_reasoning()
        content = message[REASONING_KEYS[0]].strip().join(self._tags) + message["content"]
        return {**_without_reasoning(message), "content": content}

    def _refuse_reasoning(self) -> NoReturn:
        _refuse(
            "the reply has reasoning, and the chat template has no place for it; put it in the "
            "reply's content between <think> and </think>, remove it, or set data.chat_template "
            "to a template that writes `reasoning_content`"
        )

    def _with_whole_content(self, message: Message, text: str) -> tuple[str, bool]:
        """Put back what the template cuts from a reply. Also say if it has no place for any."""
        content = message["content"].strip()
        if not content or content in self._newest(text):
            return text, False
        before, found, after = self._render({**message, "content": _STAND_IN}).partition(_STAND_IN)
        if not found:
            return text, True
        whole = before + content + after
        # A template may also write typed reasoning anew, with other tags and white space.
        is_cut = len(_MARKUP.sub("", text)) < len(_MARKUP.sub("", whole))
        return whole if is_cut else text, False

    def _after_other_prompt(self, text: str) -> str:
        """Return the turn in `text`, fitted to a prompt with which `text` does not start."""
        template, tags = self._template, self._tags
        rest = text[self._start_of_turn(text) :]
        if tags and self._prompt_ends_with(tags.opening):
            return rest
        if not template.prompt_suffix or not self._prompt.endswith(template.prompt_suffix):
            return rest
        known = next(filter(rest.startswith, (template.prompt_suffix, template.reply_prefix)), None)
        if known is None:
            _refuse_rewriting()
        return rest[len(known) :]

    def _start_of_turn(self, text: str) -> int:
        plain = self._render({"role": "assistant", "content": _STAND_IN})
        head, found, _ = plain.partition(_STAND_IN)
        head = head.removesuffix(self._template.reply_prefix)
        if self._tags and self._prompt_ends_with(self._tags.opening):  # A call may lack the tag.
            head = head.removesuffix(self._tags.opening.strip())
        shared = self._template.shared(head, text)
        # The template may write more before this turn than before a plain one.
        at = text.find(head[shared:], shared)
        if at < 0 or not found:
            _refuse_rewriting()
        return at + len(head) - shared

    def _ended(self, rest: str, calls: bool) -> Completion:
        template = self._template
        reply = rest.removesuffix(template.trailer)
        if calls and template.call_end:
            reply = reply.rstrip()
        if template.next_turn_tokens:  # The model stops by opening the next turn itself.
            return Completion(self._prompt, reply + template.next_turn_tokens[calls])
        return Completion(self._prompt, reply, rest[len(reply) :])


def _inside_reasoning(rest: str, tags: Tags, must_close: bool) -> str:
    """Return a turn as it goes on after a prompt that has opened the reasoning."""
    opening, closing = (re.escape(tag.strip()) for tag in tags)
    if again := re.match(rf"\s*(?:{closing}\s*)?{opening}\n*", rest):
        rest = rest[again.end() :]
    return tags.closing + rest if must_close and tags.closing.strip() not in rest else rest


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def _require_calls(template: ChatTemplate, message: Message) -> None:
    calls = len(message.get("tool_calls", ()))
    unread = message.get("function_calls") and "function_calls" not in template.sandbox.keys
    if unread or (calls and not template.renders_calls):
        what = "ignores tool calls"
    elif calls > 1 and template.renders_one_call:
        what = f"leaves out some of {calls} calls"
    else:
        return
    _refuse(
        f"the row has tool calls, but the chat template {what}; set data.chat_template "
        "to a template that renders them"
    )


def _refuse_rewriting() -> NoReturn:
    _refuse(
        "the chat template rewrites the messages so that the replies cannot be found; "
        "set data.chat_template to one that writes them as they are"
    )


def _refuse(cause: str) -> NoReturn:
    raise RowError(cause, "template")
