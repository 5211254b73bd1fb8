"""Finds the characters of a rendered conversation that the assistant writes."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from meshloom.data.text.chat.anchors import Anchors, MarkedChat
from meshloom.data.text.chat.template import REASONING_KEYS, ChatTemplate, Message, Tools
from meshloom.data.text.rows import RowError

Span = tuple[int, int]
_MAX_FRAMES = 1024


@dataclass(slots=True)
class RenderedChat:
    """A conversation's rendered text, and the character spans of the assistant's replies."""

    text: str
    spans: dict[int, Span]
    """For the index of each assistant message: its content and its end marker."""
    omits: bool = False
    """Whether the template left out a message or some reasoning."""


@dataclass(frozen=True)
class _Frame:
    """The text that a template puts around plain messages with given roles."""

    gaps: list[str]
    closings: dict[int, int]
    """For each reply, how much of the gap after it is its end marker."""

    def fit(self, contents: list[str], text: str) -> dict[int, Span] | None:
        pieces = [""] * (2 * len(contents) + 1)
        pieces[::2], pieces[1::2] = self.gaps, contents
        if "".join(pieces) != text:
            return None
        ends = list(accumulate(map(len, pieces)))
        return {i: (ends[2 * i], ends[2 * i + 1] + size) for i, size in self.closings.items()}


class SpanFinder:
    """Renders conversations with one template and finds the replies."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._frames: dict[tuple[str, ...], _Frame] = {}
        self._prompts: dict[tuple[str, bool], str] = {}

    def __call__(self, messages: list[Message], tools: Tools = None) -> RenderedChat:
        """Render `messages` and return the text with the span of each reply."""
        rendered = self._find(messages, tools)
        if not (next_turn_tokens := self.template.next_turn_tokens):
            return rendered
        # With nothing to close a reply, a served model stops by opening the next turn itself.
        text, spans = rendered.text, dict(rendered.spans)
        for index, (start, end) in spans.items():
            token = next_turn_tokens["tool_calls" in messages[index]]
            text += token * (end == len(text))
            spans[index] = (start, end + len(token) * text.startswith(token, end))
        return RenderedChat(text, spans, rendered.omits)

    def _find(self, messages: list[Message], tools: Tools) -> RenderedChat:
        text = self.template.render(messages, tools)
        roles = tuple([message["role"] for message in messages])
        contents = [message["content"] for message in messages]
        plain = not tools and sum(map(len, messages)) == 2 * len(messages)
        # Most rows differ from an earlier one only in their contents, which saves a rendering.
        if plain and (frame := self._frames.get(roles)) and (spans := frame.fit(contents, text)):
            return RenderedChat(text, spans)
        marked = MarkedChat(self.template, messages, tools, text)
        found = {
            index: self._span(index, messages, marked, text, bool(tools))
            for index, role in enumerate(roles)
            if role == "assistant"
        }
        spans = {index: span for index, span in found.items() if span}
        if plain and len(self._frames) < _MAX_FRAMES:
            self._remember(roles, contents, marked.anchors, text, spans)
        written = (text[slice(*spans.get(index, (0, 0)))] for index in range(len(messages)))
        return RenderedChat(text, spans, any(map(_omits, messages, marked.anchors, written)))

    def _span(
        self, index: int, messages: list[Message], marked: MarkedChat, text: str, tools: bool
    ) -> Span | None:
        message, anchors = messages[index], marked.anchors[index]
        _require_calls(message, anchors)
        places = anchors.places()
        if not places:
            return None
        first = min(places)
        plain = message["content"] and text.startswith(message["content"], first)
        if not (plain and first == anchors.start):
            key = (messages[index - 1]["role"] if index else "", tools)
            first = self._after_prompt(index, key, marked, text, first)
        return first, self._end(index, message, marked, text, max(places))

    def _after_prompt(
        self, index: int, key: tuple[str, bool], marked: MarkedChat, text: str, first: int
    ) -> int:
        """Return where a served model would take over: after the generation prompt.

        Only the text since the previous message is compared, so it does not matter that earlier
        turns are rendered differently once a later one follows.
        """
        before = bisect_left(marked.places, first)
        previous = marked.places[before - 1] if before else 0
        prompt = self._prompts.get(key)
        if not prompt or not text.startswith(prompt, previous):
            prompt = self._prompts[key] = marked.prompt(index)
        start = previous + self.template.shared(prompt, text, previous)
        if text.startswith(self.template.reply_prefix, start, first):
            start += len(self.template.reply_prefix)
        return min(start, first) if prompt else first

    def _end(self, index: int, message: Message, marked: MarkedChat, text: str, last: int) -> int:
        bound, closings = marked.next_message(index, last), self.template.closings
        typed, start = "", last
        if calls := message.get("tool_calls"):
            typed = json.dumps(calls[-1]["function"]["arguments"], ensure_ascii=False, default=str)
        elif text.startswith(space := message["content"][len(message["content"].rstrip()) :], last):
            # Trailing white space is the reply's own, unless it was trimmed and this is the end.
            start += len(space) * any(text.startswith(c, last + len(space)) for c in closings)
        searchable = not calls or (
            self.template.calls_close_alike
            and all(closing.strip() and closing not in typed for closing in closings)
        )
        hits = [(at, c) for c in closings if (at := text.find(c, start, bound)) >= 0]
        if hits and searchable:
            at, closing = min(hits)
            return at + len(closing)
        last, ending = marked.ending(index, last)
        return last + len(ending[: self.template.shared(ending, text, last)].rstrip())

    def _remember(
        self,
        roles: tuple[str, ...],
        contents: list[str],
        anchors: Sequence[Anchors],
        text: str,
        spans: dict[int, Span],
    ) -> None:
        gaps, closings, end = [], {}, 0
        for index, (content, found) in enumerate(zip(contents, anchors, strict=True)):
            if found.start is None or found.start < end:
                return
            gaps.append(text[end : found.start])
            end = found.start + len(content)
            if index in spans:
                closings[index] = spans[index][1] - end
        frame = _Frame([*gaps, text[end:]], closings)
        if frame.fit(contents, text) == spans and all(c == c.strip() for c in contents):
            self._frames[roles] = frame


def _require_calls(message: Message, anchors: Anchors) -> None:
    calls = len(message.get("tool_calls", ()))
    if len(anchors.calls) < calls:
        what = "ignores tool calls" if not anchors.calls else f"leaves out some of {calls} calls"
        raise RowError(
            f"the row has tool calls, but the chat template {what}; set data.chat_template "
            "to a template that renders them",
            "template",
        )


def _omits(message: Message, anchors: Anchors, written: str) -> bool:
    """Return whether the template left out some of a message. `written` is its span's text."""
    if REASONING_KEYS[0] in message and anchors.reasoning is None:
        return True
    if anchors.start is None and anchors.end is not None and written:
        # Reasoning inside the content was split off: written anew, or else dropped.
        return len("".join(written.split())) < len("".join(message["content"].split()))
    return anchors.start is None and anchors.end is None and bool(message["content"].strip())
