"""Lend the model to the callbacks: they run on the first rank, and it lies on all of them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch.distributed as dist

from meshloom.core import api
from meshloom.core.batching.packing import documents_of
from meshloom.core.distributed.context import DistContext
from meshloom.core.generation.greedy import Greedy
from meshloom.core.recipe.schema import Recipe
from meshloom.core.training.forward import Forward

T = TypeVar("T")


class SharedModel:
    """Implements `api.LiveModel`. The first rank sends the others the examples of each pass."""

    def __init__(
        self, forward: Forward, data: api.PreparedData, recipe: Recipe, ranks: DistContext
    ) -> None:
        self.tokenizer, self._data, self._job = data.tokenizer, data, ranks
        self._batch_size, self._pairs = recipe.train.batch_size, recipe.objective.pairs
        self._positions = forward.model.stages[0].size.positions or math.inf
        self._greedy = Greedy(forward, max(data.tokenizer.vocab_size, data.largest_id + 1))

    def lend(self, work: Callable[[], T]) -> T | None:
        """All ranks call this. The first does `work`, and the others take part in its passes."""
        if self._job.is_main:
            result = work()
            self._share([])
            return result
        while examples := self._share([]):
            self._pass(examples)
        return None

    def prompt(self, text: str) -> api.Example:
        ids = np.array(self.tokenizer.encode_prompt(text, chat=self._data.chat), np.int64)
        return api.Example(ids, np.full_like(ids, api.IGNORE))

    def eval_examples(self, limit: int) -> list[api.Example]:
        return list(itertools.islice(self._eval_documents(), limit))

    def _eval_documents(self) -> Iterator[api.Example]:
        if (examples := self._data.eval) is None:
            return
        for start in range(0, len(examples), self._batch_size):
            for example in examples.read(0, start, min(start + self._batch_size, len(examples))):
                yield from documents_of([example])[: 1 if self._pairs else None]

    def predict(self, examples: Sequence[api.Example]) -> list[list[int]]:
        size = self._batch_size
        batches = (list(examples[at : at + size]) for at in range(0, len(examples), size))
        return [tokens for batch in batches for tokens in self._pass(self._share(batch))]

    def generate(self, prompts: Sequence[api.Example], max_new_tokens: int) -> list[list[int]]:
        rooms = [min(self._room(prompt), max_new_tokens) for prompt in prompts]
        replies: list[list[int]] = [[] for _ in prompts]
        going = list(range(len(prompts)))
        while going := [n for n in going if len(replies[n]) < rooms[n]]:
            found = self.predict([_asking(prompts[n], replies[n]) for n in going])
            for n, (token,) in zip(going, found, strict=True):
                if token in self.tokenizer.stop_ids:
                    rooms[n] = 0
                else:
                    replies[n].append(token)
        return replies

    def _room(self, prompt: api.Example) -> float:
        if not 0 < (length := len(prompt.input_ids)) < self._positions:
            raise api.UserError(
                f"A callback's prompt has {length} tokens. It needs at least one, and fewer than "
                f"the model's {self._positions} positions."
            )
        return self._positions - length

    def _share(self, examples: list[api.Example]) -> list[api.Example]:
        """The first rank's examples."""
        box = [examples]
        if self._job.rank_info.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def _pass(self, examples: Sequence[api.Example]) -> list[list[int]]:
        found = self._greedy(examples)
        self._job.heartbeat()
        return found


def _asking(prompt: api.Example, reply: Sequence[int]) -> api.Example:
    """The tokens so far, and a blank with the only label."""
    ids = np.concatenate([prompt.input_ids, [*reply, 0]]).astype(np.int64)
    labels = np.full_like(ids, api.IGNORE)
    labels[-1] = 0
    extras = {**prompt.extras, "open_ended": True}
    return dataclasses.replace(prompt, input_ids=ids, labels=labels, documents=(), extras=extras)
