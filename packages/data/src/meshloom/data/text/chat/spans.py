"""Lays a conversation's turns out as examples, each with the spans that the assistant writes.

A turn is trained in the conversation's own text if that starts with the turn's prompt and goes on
with its reply. Any other turn gets an example of its own, which earlier turns may share.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate

from meshloom.data.text.chat.template import REASONING_KEYS, ChatTemplate, Message, Tools
from meshloom.data.text.chat.turns import Completion, completions
from meshloom.data.text.rows import RowError

Span = tuple[int, int]
_MAX_FRAMES = 1024
_CHECK_LENGTH_EVERY = 16
_MARK = "Qzmark{}z"


@dataclass(slots=True)
class MarkedText:
    """An example's text, and the character spans of the replies that are trained in it."""

    text: str
    spans: list[Span]
    messages: int
    """How many of the conversation's messages it has."""
    seam: bool = False
    """Whether its last prompt ends between two line breaks, which must not become one token."""


@dataclass(slots=True)
class RenderedChat:
    """A conversation's text as the template writes it, and its examples."""

    text: str
    examples: list[MarkedText]
    flags: list[str] = field(default_factory=list)
    is_plain: bool = True
    """Whether the labels are on the messages' own text and their end markers, in `text` alone."""


@dataclass(frozen=True)
class _Frame:
    """The text that a template puts around plain messages with given roles."""

    gaps: list[str]
    margins: dict[int, Span]
    """For each trained reply, how much of the gaps before and after it is trained."""
    is_plain: bool

    def fit(self, contents: list[str], text: str) -> RenderedChat | None:
        pieces = [""] * (2 * len(contents) + 1)
        pieces[::2], pieces[1::2] = self.gaps, contents
        if "".join(pieces) != text:
            return None
        ends = list(accumulate(map(len, pieces)))
        spans = [(ends[2 * i] - a, ends[2 * i + 1] + b) for i, (a, b) in self.margins.items()]
        return RenderedChat(text, [MarkedText(text, spans, len(contents))], [], self.is_plain)


class SpanFinder:
    """Renders conversations with one template, and finds the replies.

    Args:
        template: The template with its variables.
        is_overlong: Says whether a text has more tokens than an example may.
        joins_breaks: Whether the tokenizer has one token for two line breaks.
    """

    def __init__(
        self, template: ChatTemplate, is_overlong: Callable[[str], bool], joins_breaks: bool
    ) -> None:
        self.template, self._is_overlong, self._joins_breaks = template, is_overlong, joins_breaks
        self._frames: dict[tuple[object, ...], _Frame | None] = {}
        keys = {*template.sandbox.keys, *REASONING_KEYS, "tool_calls", "function_calls"}
        self._meaningful = keys - {"role", "content"}

    def __call__(
        self, messages: list[Message], tools: Tools, turns: Mapping[int, Sequence[str]]
    ) -> RenderedChat:
        """Render `messages`. `turns` has each turn to train, with any parts of it that are not."""
        text = self.template.render(messages, tools)
        # Most rows differ from an earlier one only in their contents, which saves many renderings.
        if not tools and not any(turns.values()) and all(map(self._is_plain, messages)):
            frame = self._frame([message["role"] for message in messages], turns)
            if frame and (found := frame.fit([message["content"] for message in messages], text)):
                return found
        return self._find(messages, tools, turns, text)

    def _is_plain(self, message: Message) -> bool:
        content, tags = message["content"], self.template.reasoning_tags
        if not isinstance(content, str) or (tags and tags.closing.strip() in content):
            return False
        return len(message) == 2 or self._meaningful.isdisjoint(message)

    def _frame(self, roles: list[str], turns: Mapping[int, Sequence[str]]) -> _Frame | None:
        key = (*roles, *turns)
        if key not in self._frames and len(self._frames) < _MAX_FRAMES:
            self._frames[key] = None
            with suppress(RowError):
                self._frames[key] = self._learn_frame(roles, turns)
        return self._frames.get(key)

    def _learn_frame(self, roles: list[str], turns: Mapping[int, Sequence[str]]) -> _Frame | None:
        marks = [_MARK.format(index) for index in range(len(roles))]
        messages = [{"role": r, "content": mark} for r, mark in zip(roles, marks, strict=True)]
        text = self.template.render(messages)
        found = self._find(messages, None, turns, text)
        if found.flags or [(e.text, e.seam) for e in found.examples] != [(text, False)]:
            return None
        if len(found.examples[0].spans) != len(turns):
            return None
        gaps, margins, end = [], {}, 0
        spans = dict(zip(turns, found.examples[0].spans, strict=True))
        for index, mark in enumerate(marks):
            if (start := text.find(mark, end)) < 0:
                return None
            gaps.append(text[end:start])
            end = start + len(mark)
            if index in spans:
                margins[index] = (start - spans[index][0], spans[index][1] - end)
        return _Frame([*gaps, text[end:]], margins, found.is_plain)

    def _find(
        self, messages: list[Message], tools: Tools, turns: Mapping[int, Sequence[str]], text: str
    ) -> RenderedChat:
        result = RenderedChat(text, [])
        requests = self._requests(messages, tools, turns, result)
        if (tokens := self.template.next_turn_tokens) and messages[-1]["role"] == "assistant":
            result.text += tokens["tool_calls" in messages[-1]]
        whole = MarkedText(result.text, [], len(messages))
        examples = [whole]
        for index, request in reversed(requests):
            seam = self._has_seam(request)
            for example in () if seam else (whole, examples[-1]):
                if (size := self._size_in(example.text, request)) is not None:
                    break
            else:
                own = request.prompt + request.reply + request.trailer
                examples.append(example := MarkedText(own, [], index + 1, seam))
                size = len(request.reply)
            start = len(request.prompt)
            example.spans[:0] = _without(example.text, (start, start + size), turns[index])
            is_bare = not (prefix := self.template.reply_prefix) or not request.reply.startswith(
                prefix
            )
            result.is_plain &= example is whole and is_bare and not request.is_rebuilt
        result.examples = sorted(
            (e for e in examples if e.spans), key=lambda e: (e.messages, e.spans)
        )
        if any(request.omits for _, request in requests) or self._omits(messages, tools, text):
            result.flags.append("omitted")
        return result

    def _requests(
        self,
        messages: list[Message],
        tools: Tools,
        turns: Mapping[int, Sequence[str]],
        result: RenderedChat,
    ) -> list[tuple[int, Completion]]:
        requests: list[tuple[int, Completion]] = []
        for number, index in enumerate(turns, 1):
            try:
                prompt = self.template.render(messages[:index], tools, True)
            except RowError:
                if any(message["role"] == "user" for message in messages[:index]):
                    raise
                result.flags[:] = ["unprompted"]  # A greeting that no server could ask for.
                result.is_plain = False
                continue
            found = completions(self.template, messages, tools, index, prompt)
            requests += [(index, request) for request in found]
            # Each turn costs a rendering of all before it, and those past the cut are not trained.
            if number % _CHECK_LENGTH_EVERY == 0 and self._is_overlong(
                prompt[: self.template.shared(prompt, result.text)]
            ):
                break
        return requests

    def _has_seam(self, request: Completion) -> bool:
        """Whether the prompt opens the reasoning with a line break, and the template adds one."""
        tags = self.template.reasoning_tags
        if not (self._joins_breaks and tags and request.reply.startswith("\n")):
            return False
        return request.prompt.endswith(tags.opening.strip() + "\n")

    def _size_in(self, text: str, request: Completion) -> int | None:
        """Return the size of the reply in `text`, or None if that has another prompt or reply.

        Two differences leave it the same answer: no empty reasoning, and another stop token.
        """
        if not text.startswith(request.prompt):
            return None
        template, replies = self.template, [request.reply]
        if (tags := template.reasoning_tags) and tags.opening.strip() in template.reply_prefix:
            replies.append(request.reply.removeprefix(template.reply_prefix))
        for end in filter(request.reply.endswith, stops := template.reply_stops):
            replies += [reply.removesuffix(end) + other for reply in replies for other in stops]
        return next((len(r) for r in replies if text.startswith(r, len(request.prompt))), None)

    def _omits(self, messages: list[Message], tools: Tools, text: str) -> bool:
        """Return whether the template leaves out a message that is not the assistant's."""
        marked = {
            index: {**message, "content": message["content"] + _MARK.format(index)}
            for index, message in enumerate(messages)
            if message["role"] != "assistant"
            and isinstance(content := message["content"], str)
            and content.strip()
            and (len(content) < 16 or content.strip() not in text)
        }
        if marked:
            with suppress(RowError):
                text = self.template.render(
                    [marked.get(*pair) for pair in enumerate(messages)], tools
                )
                return any(_MARK.format(index) not in text for index in marked)
        return False


def _without(text: str, span: Span, pieces: Sequence[str]) -> list[Span]:
    """Return `span` less every second one of `pieces`, which are its content in order."""
    spans, (start, end), at = [], span, span[0]
    if pieces:  # Reasoning that comes before the content may quote it.
        at = max(at, text.rfind("".join(pieces).strip(), start, end))
    for number, piece in enumerate(pieces):
        found = piece if text.startswith(piece, at) else piece.strip()
        if (first := text.find(found, at, end)) < 0:
            raise RowError(
                "the chat template rewrites a reply of which only a part is trained; train all of "
                "it, or set data.chat_template to one that writes it as it is",
                "template",
            )
        at = first + len(found)
        if number % 2:
            spans.append((start, first))
            start = at
    return [(a, b) for a, b in [*spans, (start, end)] if a < b]
