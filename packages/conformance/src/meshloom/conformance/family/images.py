"""A data source of token rows with images of noise, which needs no model's tokenizer."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from meshloom.conformance import runs
from meshloom.core import api

# By row. The second step has no image and the third has one, so that some rank has none.
_SIZES = {0: [(20, 33)], 2: [(40, 12), (16, 16)], 5: [(9, 28)], 2 * runs.BATCH_SIZE: [(31, 24)]}


@dataclasses.dataclass(frozen=True)
class _Noise:
    size: tuple[int, int]

    def open(self) -> Any:
        import numpy as np
        from PIL import Image

        pixels = np.random.default_rng(self.size).integers(256, size=(*self.size[::-1], 3))
        return Image.fromarray(pixels.astype(np.uint8))


@dataclasses.dataclass(frozen=True)
class _Rows:
    examples: Sequence[api.Example]
    fingerprint: str = "picture_probe"

    def __len__(self) -> int:
        return len(self.examples)

    def read(self, epoch: int, start: int, stop: int) -> Sequence[api.Example]:
        return self.examples[start:stop]


class ImageProbe(api.DataSource):
    """For the conformance checks of a family with a vision tower."""

    def build(self, context: api.DataContext) -> api.PreparedData:
        if context.images is None:
            raise api.UserError("data.type=picture_probe needs a model that takes images.")
        rows = runs.token_rows(runs.STEPS * runs.BATCH_SIZE, vocabulary=100)
        examples = [_example(r, _SIZES.get(n, []), context.images) for n, r in enumerate(rows)]
        longest = max(len(example.input_ids) for example in examples)
        largest = max(int(example.input_ids.max()) for example in examples)
        tokenizer = self.tokenizer(context)
        return api.PreparedData(_Rows(examples), None, tokenizer, False, longest, largest)

    def tokenizer(self, context: api.DataContext) -> api.Tokenizer:
        files: api.DataSource = api.workbench().load_plugin("data", "files")(train="unused")
        return files.tokenizer(dataclasses.replace(context, images=None))


def _example(
    row: dict[str, list[int]], sizes: Sequence[tuple[int, int]], images: api.ImageTokens
) -> api.Example:
    import numpy as np

    text = [token + (token == images.token_id) for token in row["input_ids"]]
    start = [t for size in sizes for t in (text[0], *[images.token_id] * images.count(size))]
    labels = [api.IGNORE] * (len(start) + 1) + text[1:]
    extras = {"images": [_Noise(size) for size in sizes]} if sizes else {}
    return api.Example(np.array(start + text), np.array(labels), extras=extras)
