"""Turns conversations into token ids, with labels on the assistant's turns."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from meshloom.data.text.chat.delimiters import DelimiterEscaper
from meshloom.data.text.chat.spans import Span, SpanFinder
from meshloom.data.text.chat.template import ChatTemplate, Tools
from meshloom.data.text.limits import MAX_IMAGES
from meshloom.data.text.options import TextOptions
from meshloom.data.text.rows import IGNORE, RowError
from meshloom.data.text.schema.images import StoredImage, load_image
from meshloom.data.text.schema.messages import IMAGE, Chat
from meshloom.data.text.schema.shapes import LabelledTokens
from meshloom.data.text.schema.values import check_unicode
from meshloom.data.text.tokenize.image_tokens import ImageExpander
from meshloom.data.text.tokenize.offsets import ByteWidths, by_offsets
from meshloom.data.text.tokenize.tokenizer import TextTokenizer

_LONGEST_TOKEN = 256


@dataclass(slots=True)
class LabelledText:
    """A conversation that is rendered but not yet tokenized."""

    text: str
    spans: list[Span]
    flags: list[str]
    images: Sequence[StoredImage] = ()


class ChatLabeller:
    """Renders with the tokenizer's templates, and tokenizes as `apply_chat_template` does."""

    def __init__(self, tokenizer: TextTokenizer, options: TextOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._added = tokenizer.backend.get_added_tokens_decoder()
        variables = {**tokenizer.special_tokens, **options.template_options}
        names = [token.content for token in self._added.values()]
        self._finders = {
            name: SpanFinder(ChatTemplate(source, variables, names, options.template_date))
            for name, source in tokenizer.templates.items()
            if name in ("default", "tool_use")
        }
        start = tokenizer.special_tokens.get("bos_token")
        self._start_id = tokenizer.backend.token_to_id(start) if start else None

    @cached_property
    def stop_ids(self) -> list[int]:
        """The end token, then the tokens that end a reply in the template."""
        stops = [self._tokenizer.end_id]
        for marker in self._finder(None).template.end_markers:
            last = self._tokenizer.backend.encode(marker, add_special_tokens=False).ids[-1:]
            stops += [number for number in last if number in self._added]
        return list(dict.fromkeys(stops))

    @property
    def ends_replies(self) -> bool:
        """Whether the template writes anything after the last reply."""
        return any(marker.strip() for marker in self._finder(None).template.end_markers)

    def label_text(self, chat: Chat, folder: Path | None = None) -> LabelledText:
        """Render `chat` and choose the spans to train. Images' paths start at `folder`."""
        turns, flags = self._turns_to_train(chat)
        messages, tools, finder = chat.messages, chat.tools, self._finder(chat.tools)
        if self._options.escape_delimiters and (escaped := self._escaper.escape(messages, tools)):
            messages, tools = escaped
            flags.append("escaped")
        rendered = finder(messages, tools)
        images = self._load_images(chat, folder) if chat.images else ()
        if images:
            rendered = self._expander.render(finder.template, messages, tools, rendered)
        if rendered.omits:
            flags.append("omitted")
        if tools and not finder.template.renders_tools:
            flags.append("tools_ignored")
        spans = [rendered.spans[turn] for turn in turns if turn in rendered.spans]
        # What lies beyond any possible `max_length` tokens is not worth its memory.
        reach = _LONGEST_TOKEN * (self._options.max_length + 1024)
        spans = [(start, min(end, reach)) for start, end in spans if start < min(end, reach)]
        text = check_unicode(rendered.text)
        return LabelledText(text if images else text[:reach], spans, flags, images)

    def _load_images(self, chat: Chat, folder: Path | None) -> list[StoredImage]:
        if self._tokenizer.images is None:
            raise RowError("the row has an image, and the model takes none; use a vision model")
        if len(chat.images) > MAX_IMAGES:
            raise RowError(f"the row has more than the limit of {MAX_IMAGES} images; split it")
        if sum(message["content"].count(IMAGE) for message in chat.messages) != len(chat.images):
            raise RowError("it has the noncharacter U+FDD2; remove that")
        return [load_image(image, folder) for image in chat.images]

    @cached_property
    def _expander(self) -> ImageExpander:
        assert self._tokenizer.images
        return ImageExpander(self._tokenizer.images, self._tokenizer.backend)

    def _expanded(
        self, tokens: LabelledTokens | RowError, item: LabelledText
    ) -> LabelledTokens | RowError:
        if not item.images or isinstance(tokens, RowError):
            return tokens
        try:
            return self._expander.expand(tokens.input_ids, tokens.labels, item.images)
        except RowError as error:
            return error

    def tokenize(self, labelled: Sequence[LabelledText]) -> list[LabelledTokens | RowError]:
        """Tokenize the rendered conversations as one batch."""
        texts = ["" if "escaped" in item.flags else item.text for item in labelled]
        backend = self._tokenizer.backend
        encode = backend.encode_batch_fast if self._widths else backend.encode_batch
        encodings = encode(texts, add_special_tokens=False)
        # One array for the batch: a call of NumPy costs as much as tokenizing a word.
        joined, bounds = array("i"), [0]
        for encoding in encodings:
            joined.fromlist(encoding.ids)
            bounds.append(len(joined))
        ids = np.frombuffer(joined, np.int32)
        labels = np.full(len(ids), IGNORE, np.int32)
        placed: Sequence[list[slice] | None] = [None] * len(labelled)
        if self._widths:
            placed = self._widths.place(ids, bounds, [(d.text, d.spans) for d in labelled])
        results: list[LabelledTokens | RowError] = []
        for item, encoding, trained, row in zip(
            labelled, encodings, placed, map(slice, bounds, bounds[1:]), strict=True
        ):
            if trained is None:
                results.append(self._label_alone(item, encoding))
                continue
            for tokens in trained:
                labels[tokens] = ids[tokens]
            results.append(self._with_one_start(ids[row], labels[row]))
        return list(map(self._expanded, results, labelled))

    def prompt(self, chat: Chat) -> LabelledTokens:
        """Return a conversation and the generation prompt, without labels."""
        template = self._finder(None).template
        images = chat.images and self._load_images(chat, None)
        escaped = self._options.escape_delimiters and self._escaper.escape(chat.messages, None)
        messages = escaped[0] if escaped else chat.messages
        if images:
            messages = [self._expander.with_images(template, message) for message in messages]
        text = check_unicode(template.render(messages, None, True))
        if escaped:
            found = self._escaper.restore(self._escaper.encode(text, [])[0])
        else:
            found = self._tokenizer.backend.encode(text, add_special_tokens=False).ids
        ids, labels = np.array(found, np.int32), np.full(len(found), IGNORE, np.int32)
        return self._expander.expand(ids, labels, images) if images else LabelledTokens(ids, labels)

    def _finder(self, tools: Tools) -> SpanFinder:
        return self._finders["tool_use" if tools and "tool_use" in self._finders else "default"]

    @cached_property
    def _escaper(self) -> DelimiterEscaper:
        special = {token.content for token in self._added.values() if token.special}
        written = (finder.template.tokens for finder in self._finders.values())
        return DelimiterEscaper(self._tokenizer.backend, special.union(*written))

    def _turns_to_train(self, chat: Chat) -> tuple[list[int], list[str]]:
        turns = [
            index
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant" and index not in chat.context_only
        ]
        if not turns:
            raise RowError("the conversation has no assistant's turn to train on", "no_labels")
        if self._options.train_on == "last":
            turns = turns[-1:]
        said = [
            index
            for index in turns
            if chat.messages[index]["content"].strip() or "tool_calls" in chat.messages[index]
        ]
        if not said:
            raise RowError("the reply is empty", "empty")
        if any(m["role"] == "user" and not m["content"].strip() for m in chat.messages[: said[-1]]):
            raise RowError("a user's message is empty", "empty")
        return said, ["empty_reply"] if len(said) < len(turns) else []

    @cached_property
    def _widths(self) -> ByteWidths | None:
        return ByteWidths.of(self._tokenizer.backend)

    def _label_alone(self, item: LabelledText, encoding: Encoding) -> LabelledTokens | RowError:
        spans = item.spans
        if "escaped" in item.flags:
            encoding, spans = self._escaper.encode(item.text, spans)
        elif self._widths:  # The batch was encoded without offsets.
            encoding = self._tokenizer.backend.encode(item.text, add_special_tokens=False)
        try:
            found = self._escaper.restore(encoding) if "escaped" in item.flags else encoding.ids
        except RowError as error:
            return error
        ids, labels = np.array(found, np.int32), np.full(len(found), IGNORE, np.int32)
        for tokens in by_offsets(encoding, spans):
            labels[tokens] = ids[tokens]
        return self._with_one_start(ids, labels)

    def _with_one_start(self, ids: NDArray[np.int32], labels: NDArray[np.int32]) -> LabelledTokens:
        """The template writes a start token, and the first message may begin with another."""
        twice = len(ids) > 1 and ids[1] == self._start_id == ids[0]
        return LabelledTokens(ids[1:], labels[1:]) if twice else LabelledTokens(ids, labels)
