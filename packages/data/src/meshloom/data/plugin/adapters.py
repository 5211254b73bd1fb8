"""This package's examples and tokenizer, in the forms that the trainer asks for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.core import api
from meshloom.data.errors import DataError
from meshloom.data.plugin.errors import as_user_errors
from meshloom.data.text.chat.calls import MARK, CallReader, calling_turn
from meshloom.data.text.dataset.corpus import TextExample
from meshloom.data.text.dataset.load import TextData
from meshloom.data.text.dataset.order import ExampleOrder
from meshloom.data.text.options import PromptOptions, TextOptions
from meshloom.data.text.rows import printable
from meshloom.data.text.schema.images import StoredImage
from meshloom.data.text.schema.messages import IMAGE, Chat
from meshloom.data.text.tokenize import scored, tokenizer_files
from meshloom.data.text.tokenize.labels import ChatLabeller
from meshloom.data.text.tokenize.tokenizer import TextTokenizer, save_tokenizer


def as_prepared_data(
    data: TextData, tokenizer: TextTokenizer, options: TextOptions
) -> api.PreparedData:
    """Return `data` for the trainer."""
    joins_pairs = options.pairs or options.scored
    classes = (part.corpus.report.classes for part in data.train.parts)
    return api.PreparedData(
        train=ExamplesAdapter(data.train, joins_pairs),
        eval=ExamplesAdapter(data.eval, joins_pairs) if data.eval else None,
        tokenizer=TokenizerAdapter(tokenizer, options),
        chat=any(part.corpus.kind in ("chat", "preference") for part in data.train.parts),
        longest=max(corpus.longest_part for corpus in data.corpora),
        largest_id=max(corpus.largest_id for corpus in data.corpora),
        report=data.summary(),
        notes=[printable(note) for note in data.notes],
        modified=data.modified,
        classes=next(filter(None, classes), []),
    )


def prompt_options(prompting: api.Prompting | None) -> PromptOptions | None:
    """Return the trainer's request for prompts as this package's options."""
    if prompting is None:
        return None
    tools = list(map(_schema, prompting.tools))
    return PromptOptions(**{**vars(prompting), "tools": tools})


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as schemas

    try:
        return schemas.get_json_schema(function)
    except (schemas.DocstringParsingException, schemas.TypeHintParsingException) as error:
        raise DataError(
            f"The tool {function.__name__} needs a type hint for each argument, and a docstring "
            f"that describes each under `Args:`. {error}"
        ) from None


class ExamplesAdapter:
    """Presents an `ExampleOrder` to the trainer as `api.Examples`."""

    def __init__(self, epochs: ExampleOrder, pairs: bool) -> None:
        self._epochs, self._pairs = epochs, pairs
        self.fingerprint = epochs.fingerprint

    def __len__(self) -> int:
        return len(self._epochs)

    def read(self, epoch: int, start: int, stop: int) -> Sequence[api.Example]:
        with as_user_errors():
            examples = self._epochs.read(epoch, start, stop)
        return [
            _as_pair(e)
            if self._pairs and "rejected" in e.extras
            else api.Example(e.input_ids, e.labels, e.documents, e.origin, _adapt_images(e.extras))
            for e in examples
        ]


def _as_pair(example: TextExample) -> api.Example:
    rejected = example.extras["rejected"]
    ids, labels = (
        np.concatenate([getattr(example, k), rejected[k]]) for k in ("input_ids", "labels")
    )
    extras = {key: value for key, value in example.extras.items() if key != "rejected"}
    if "images" in extras:
        extras["images"] = [*extras["images"]] * 2
    documents = len(example.input_ids), len(rejected["input_ids"])
    return api.Example(ids, labels, documents, example.origin, _adapt_images(extras))


@dataclass(frozen=True)
class _ImageAdapter:
    """Presents a `StoredImage` as the trainer's type of image."""

    image: StoredImage

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    @property
    def digest(self) -> str:
        return self.image.digest

    def open(self) -> Any:
        with as_user_errors():
            return self.image.open()


def _adapt_images(extras: dict[str, Any]) -> dict[str, Any]:
    if "images" not in extras:
        return extras
    return {**extras, "images": [_ImageAdapter(image) for image in extras["images"]]}


class TokenizerAdapter:
    """An `api.Tokenizer`, which encodes a prompt as the training data was."""

    def __init__(self, tokenizer: TextTokenizer, options: TextOptions) -> None:
        self._tokenizer, self._options = tokenizer, options

    @cached_property
    def _labeller(self) -> ChatLabeller:
        return ChatLabeller(self._tokenizer, self._options)

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.vocab_size

    @property
    def stop_ids(self) -> Sequence[int]:
        with as_user_errors():
            return self._labeller.stop_ids

    def encode_prompt(self, text: str, *, chat: bool) -> list[int]:
        if chat:
            return list(self.encode_chat([("user", text)]).input_ids.tolist())
        with as_user_errors():
            return self._tokenizer.to_continue(text)

    def encode_chat(
        self, turns: Sequence[tuple[str, str]], images: Sequence[str] = ()
    ) -> api.Example:
        chat = Chat(images=list(images))
        for index, (role, text) in enumerate(turns):
            is_first_question = index == [role for role, _ in turns].index("user")
            chat.add_message(role, IMAGE * (len(images) * is_first_question) + text)
        with as_user_errors():
            tokens = self._labeller.prompt(chat)
        extras = {"images": [span.image for span in tokens.images]} if images else {}
        return api.Example(tokens.input_ids, tokens.labels, extras=_adapt_images(extras))

    @property
    def pad_id(self) -> int:
        return int(self._tokenizer.backend.token_to_id(self._tokenizer.pad_token) or 0)

    def encode_text(self, text: str) -> api.Example:
        with as_user_errors():
            tokens = scored.encode_texts(self._tokenizer.framing, [text])
        return api.Example(tokens.input_ids, tokens.labels)

    def encode_exchange(
        self, prompt: Sequence[api.Message], reply: Sequence[api.Message]
    ) -> api.Example:
        if not self._tokenizer.has_own_template:  # as TRL trains such a model
            text = "".join(message["content"] for message in (*prompt, *reply))
            return self.encode_text(text + self._tokenizer.special_tokens["eos_token"])
        with as_user_errors():
            tokens = scored.encode_chat(self._labeller, Chat([*prompt, *reply]))
        return api.Example(tokens.input_ids, tokens.labels)

    @property
    def _tools(self) -> list[Any]:
        return list(self._options.prompts.tools) if self._options.prompts else []

    @cached_property
    def _calls(self) -> CallReader:
        template = self._labeller.template(self._tools)
        reader = CallReader(template, self._tools)
        if not template.renders_tools:
            raise DataError(
                "The chat template leaves out the tools' definitions, so the model would not know "
                "of them. Use a model that was trained with tools, or set data.chat_template."
            )
        return reader

    def read_turn(self, ids: Sequence[int]) -> api.Message:
        backend = self._tokenizer.backend
        with as_user_errors():
            before, calls = self._calls(backend.decode(list(ids), skip_special_tokens=False))
        shown = backend.encode(before, add_special_tokens=False).ids if calls else ids
        return calling_turn(calls, self.decode(shown).strip() if calls else self.decode(shown))

    def encode_results(self, turn: api.Message, results: Sequence[api.Message]) -> list[int]:
        # What the model wrote is not rendered again. A stand-in for it has the same functions.
        calls = [(call["function"]["name"], {"key": MARK}) for call in turn["tool_calls"]]
        messages = [{"role": "user", "content": "?"}, calling_turn(calls)]
        with as_user_errors():
            template = self._labeller.template(self._tools)
            blank = [{**result, "content": "?"} for result in results]
            before = template.render([*messages, *blank], self._tools, True).rpartition(MARK)[0]
            ids = self._labeller.prompt(Chat([*messages, *results], self._tools)).input_ids.tolist()
        start = len(self._tokenizer.backend.encode(before, add_special_tokens=False).ids)
        ends = (at for at in range(start, len(ids)) if ids[at] in self.stop_ids)
        if (end := next(ends, None)) is None:
            raise api.UserError(
                "The chat template writes no stop token after a tool call, so the model would not "
                "wait for the result. Set data.chat_template."
            )
        return list(ids[end + 1 :])

    def decode(self, ids: Sequence[int]) -> str:
        shown = [one for one in ids if one not in self._hidden_ids]
        return str(self._tokenizer.backend.decode(shown, skip_special_tokens=False))

    @cached_property
    def _hidden_ids(self) -> set[int]:
        """The special tokens, but for the user's own: a reward may look for those."""
        own, added = self._tokenizer.new_tokens, self._tokenizer.backend.get_added_tokens_decoder()
        special = {id_ for id_, token in added.items() if token.special}
        shown = {id_ for id_ in special if added[id_].content in own}
        return special - (shown and shown.difference(self.stop_ids))

    def save(self, folder: Path) -> None:
        with as_user_errors():
            save_tokenizer(self._tokenizer, folder)
            pad = self._tokenizer.pad_token
            if self._options.scored and pad != self._tokenizer.special_tokens.get("pad_token"):
                tokenizer_files.set_in_config(folder, pad_token=pad)
