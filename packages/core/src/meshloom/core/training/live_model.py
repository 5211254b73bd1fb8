"""The model as callbacks use it: they run on the main rank, and the model lies on all ranks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch.distributed as dist

from meshloom.core import api
from meshloom.core.batching.packing import documents_of
from meshloom.core.distributed.context import DistContext
from meshloom.core.generation.decoding import decode
from meshloom.core.generation.greedy import Greedy
from meshloom.core.model.no_grad import NoGradForward
from meshloom.core.recipe.schema import Recipe
from meshloom.core.training.train_module import TrainModule

T = TypeVar("T")


class SharedModel:
    """Implements `api.LiveModel`. The main rank sends the others the examples of each pass."""

    def __init__(
        self,
        train_module: TrainModule,
        data: api.PreparedData,
        recipe: Recipe,
        ranks: DistContext,
        accelerator: api.Accelerator,
    ) -> None:
        self.tokenizer, self._data, self._ranks = data.tokenizer, data, ranks
        self._batch_size, self._pairs = recipe.train.batch_size, recipe.objective.pairs
        self._positions = train_module.model.dims.positions
        forward = NoGradForward(train_module.model, accelerator.logits_per_slice)
        vocabulary = max(data.tokenizer.vocab_size, data.largest_id + 1)
        self._greedy = Greedy(forward, train_module.batcher, vocabulary)

    def run_on_main(self, work: Callable[[], T]) -> T | None:
        """The main rank does `work`, and the others take part in its passes. Collective."""
        if self._ranks.is_main:
            result = work()
            self._broadcast([])
            return result
        while examples := self._broadcast([]):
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
        return [tokens for batch in batches for tokens in self._pass(self._broadcast(batch))]

    def generate(self, prompts: Sequence[api.Example], max_new_tokens: int) -> list[list[int]]:
        def next_tokens(replies: Mapping[int, Sequence[int]]) -> list[int]:
            examples = [_with_next_label(prompts[n], reply) for n, reply in replies.items()]
            return [token for (token,) in self.predict(examples)]

        stop_ids = self.tokenizer.stop_ids
        replies = decode(next_tokens, prompts, max_new_tokens, stop_ids, self._positions)
        return [reply.tokens for reply in replies]

    def _broadcast(self, examples: list[api.Example]) -> list[api.Example]:
        """The main rank's examples."""
        box = [examples]
        if self._ranks.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def _pass(self, examples: Sequence[api.Example]) -> list[list[int]]:
        found = self._greedy(examples)
        self._ranks.heartbeat()
        return found


def _with_next_label(prompt: api.Example, reply: Sequence[int]) -> api.Example:
    """The tokens so far, and then a placeholder that has the only label."""
    ids = np.concatenate([prompt.input_ids, [*reply, 0]]).astype(np.int64)
    labels = np.full_like(ids, api.IGNORE)
    labels[-1] = 0
    extras = {**prompt.extras, "open_ended": True}
    return dataclasses.replace(prompt, input_ids=ids, labels=labels, documents=(), extras=extras)
