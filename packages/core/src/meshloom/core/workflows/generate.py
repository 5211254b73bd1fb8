"""`meshloom generate` as a function."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from meshloom.core import api
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.generation.decoding import decode
from meshloom.core.model import sources
from meshloom.core.recipe.loading import words
from meshloom.core.setup import inference
from meshloom.core.utils.console import log


class Conversation:
    """A loaded model that remembers what was said. `generate` describes the arguments.

    With `base` it is the model that the run `source` started from, with the run's tokenizer.
    """

    def __init__(
        self,
        source: str | Path,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
        chat: bool | None = None,
        base: bool = False,
    ) -> None:
        if not temperature >= 0:
            raise api.UserError(f"The temperature is {temperature}, and should be 0 or more.")
        source = str(source)
        self._chat = _was_trained_on_chats(source) if chat is None else chat
        self._source, self._base = source, base
        self._load(vision=False)
        self._most, self._temperature = max_new_tokens, temperature
        self._generator = torch.Generator().manual_seed(seed)
        self._turns: list[tuple[str, str]] = []
        self._images: list[str] = []

    def _load(self, *, vision: bool) -> None:
        source, recipe = self._source, inference.recipe_for(self._source, vision=vision)
        context = sources.data_context(recipe)
        self._model = (
            inference.load_base(source)
            if self._base
            else inference.load_source(source, vision=vision)
        )
        self._tokenizer, self._sees = recipe.data.tokenizer(context), context.images is not None

    def say(self, text: str, images: Sequence[str | Path] = ()) -> str:
        """Return the reply. Only the first question may have images, and only a chat has a past."""
        if images and self._turns:
            raise api.UserError("Images go with the first question. Start a new conversation.")
        if images and not self._sees and sources.vision_family(sources.open_model(self._source)):
            vars(self).pop("_model", None)  # two models may not fit
            self._load(vision=True)
        turns, files = [*self._turns, ("user", text)], self._images or words(images)
        reply = self._reply(self._encoded(turns, files))
        if self._chat:
            self._turns, self._images = [*turns, ("assistant", reply)], files
        return reply

    def _encoded(self, turns: Sequence[tuple[str, str]], images: Sequence[str]) -> api.Example:
        if len(turns) == 1 and not images:
            ids = np.array(self._tokenizer.encode_prompt(turns[0][1], chat=self._chat), np.int64)
            return api.Example(ids, np.full_like(ids, api.IGNORE))
        if not (self._chat and isinstance(self._tokenizer, api.ChatTokenizer)):
            raise api.UserError("Images and follow-up questions need a chat template. Add --chat.")
        return self._tokenizer.encode_chat(turns, images)

    def _reply(self, prompt: api.Example) -> str:
        tokenizer, advance = self._tokenizer, self._model.next_logits(prompt)

        def next_tokens(replies: Mapping[int, Sequence[int]]) -> list[int]:
            # Rows past the tokenizer's vocabulary only pad the embedding.
            new = torch.tensor([replies[0][-1:] or prompt.input_ids.tolist()])
            return [_pick(advance(new)[: tokenizer.vocab_size], self._temperature, self._generator)]

        positions = self._model.dims.positions
        (reply,) = decode(next_tokens, [prompt], self._most, tokenizer.stop_ids, positions)
        if not reply.stopped:
            log.info("The reply was cut off at %d tokens.", len(reply.tokens))
        return tokenizer.decode(reply.tokens)


def generate(
    source: str | Path,
    prompt: str,
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    chat: bool | None = None,
    images: Sequence[str | Path] = (),
) -> str:
    """Answer `prompt` with a run's newest checkpoint, or with any other `model.source`.

    With `chat` the prompt is a user's turn, and otherwise text to continue. The default follows
    what the run was trained on. A `temperature` of 0 always takes the likeliest token.
    `images` are files that come before the prompt's text.
    """
    speaker = Conversation(
        source, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed, chat=chat
    )
    return speaker.say(prompt, images)


def _was_trained_on_chats(source: str) -> bool:
    """For a run folder, its exports and its checkpoints. Any other model is taken for a chat's."""
    home = RunFolder.around(source)
    return not home or bool(home.facts().get("chat", True))


def _pick(logits: torch.Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    return int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator))
