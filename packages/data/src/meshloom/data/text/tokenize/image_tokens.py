"""Puts a conversation's images where the chat template and the model want them."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from meshloom.data.errors import DataError
from meshloom.data.text.chat.template import ChatTemplate, Message
from meshloom.data.text.rows import IGNORE, RowError
from meshloom.data.text.schema.images import ImageSpan, ImageTokenFormat, StoredImage
from meshloom.data.text.schema.messages import IMAGE
from meshloom.data.text.schema.shapes import LabelledTokens


class ImageExpander:
    """Marks a conversation's images, and expands each mark to the model's tokens for that image."""

    def __init__(self, tokens: ImageTokenFormat, backend: Tokenizer) -> None:
        self._tokens, self._backend = tokens, backend
        added = backend.get_added_tokens_decoder()
        if tokens.token_id not in added:
            raise DataError(
                f"The model marks an image with token {tokens.token_id}, which is no special "
                "token of the tokenizer. Use the model's own tokenizer."
            )
        self._token: str = added[tokens.token_id].content

    def with_images(self, template: ChatTemplate, message: Message) -> Message:
        """Return a message with its images as parts or, for a text template, as their token."""
        if IMAGE not in message["content"]:
            return message
        if not self._takes_parts(template):
            return {**message, "content": message["content"].replace(IMAGE, self._token)}
        parts: list[Message] = []
        for text in message["content"].split(IMAGE):
            parts += [{"type": "image"}, *([{"type": "text", "text": text}] if text else [])]
        return {**message, "content": parts[1:]}

    def _takes_parts(self, template: ChatTemplate) -> bool:
        parts = [{"type": "image"}, {"type": "text", "text": "A"}]
        with suppress(RowError):
            return self._token in template.render([{"role": "user", "content": parts}])
        return False

    def expand(
        self, ids: NDArray[np.integer], labels: NDArray[np.integer], images: Sequence[StoredImage]
    ) -> LabelledTokens:
        """Give each image as many tokens as the model makes of it. None is trained."""
        marks = np.flatnonzero(ids == self._tokens.token_id).tolist()
        if len(marks) != len(images):
            raise RowError(
                f"the row has {len(images)} image(s), and its text {len(marks)} of the token "
                f"{self._token}; remove it from the replies, or check the chat template"
            )
        placed, grown = [], 0
        for mark, image in zip(marks, images, strict=True):
            spelled = self._spell(image)
            start = mark + grown
            ids = np.concatenate([ids[:start], spelled, ids[start + 1 :]])
            ignored = np.full_like(spelled, IGNORE)
            labels = np.concatenate([labels[:start], ignored, labels[start + 1 :]])
            placed.append(ImageSpan(image, start, start + len(spelled)))
            grown += len(spelled) - 1
        return LabelledTokens(ids, labels, placed)

    def _spell(self, image: StoredImage) -> NDArray[np.int32]:
        try:
            text = self._tokens.spell(self._token, image.size)
        except ValueError as error:
            size = "x".join(map(str, image.size))
            raise RowError(f"the model cannot take an image of {size} pixels: {error}") from None
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, np.int32)
