"""This package's examples and tokenizer, in the forms that the trainer asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.core import api
from meshloom.data.plugin.errors import as_user_errors
from meshloom.data.text.dataset.corpus import TextExample
from meshloom.data.text.dataset.load import TextData
from meshloom.data.text.dataset.order import ExampleOrder
from meshloom.data.text.options import TextOptions
from meshloom.data.text.rows import printable
from meshloom.data.text.schema.images import StoredImage
from meshloom.data.text.schema.messages import IMAGE, Chat
from meshloom.data.text.schema.values import check_unicode
from meshloom.data.text.tokenize.labels import ChatLabeller
from meshloom.data.text.tokenize.tokenizer import TextTokenizer, save_tokenizer


def as_prepared_data(
    data: TextData, tokenizer: TextTokenizer, options: TextOptions
) -> api.PreparedData:
    """Return `data` for the trainer."""
    return api.PreparedData(
        train=ExamplesAdapter(data.train, options.pairs),
        eval=ExamplesAdapter(data.eval, options.pairs) if data.eval else None,
        tokenizer=TokenizerAdapter(tokenizer, options),
        chat=any(part.corpus.kind in ("chat", "preference") for part in data.train.parts),
        longest=max(corpus.longest_part for corpus in data.corpora),
        largest_id=max(corpus.largest_id for corpus in data.corpora),
        report=data.summary(),
        notes=[printable(note) for note in data.notes],
        modified=data.modified,
    )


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
        if self._pairs:
            return list(map(_as_pair, examples))
        return [
            api.Example(e.input_ids, e.labels, e.documents, e.origin, _adapt_images(e.extras))
            for e in examples
        ]


def _as_pair(example: TextExample) -> api.Example:
    rejected = example.extras["rejected"]
    ids, labels = (
        np.concatenate([getattr(example, k), rejected[k]]) for k in ("input_ids", "labels")
    )
    return api.Example(
        ids, labels, (len(example.input_ids), len(rejected["input_ids"])), example.origin
    )


@dataclass(frozen=True)
class _ImageAdapter:
    """Presents a `StoredImage` as the trainer's type of image."""

    image: StoredImage

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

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
            ids = self._tokenizer.backend.encode(check_unicode(text), add_special_tokens=False).ids
        # A model needs a token to start from, and after an end token a document begins.
        return self._tokenizer.started(ids) or [self._tokenizer.end_id]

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

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.backend.decode(list(ids), skip_special_tokens=True))

    def save(self, folder: Path) -> None:
        with as_user_errors():
            save_tokenizer(self._tokenizer, folder)
