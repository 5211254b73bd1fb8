"""Deal a step's examples out to ranks and micro-batches. Every rank computes the same deal."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from meshloom.core.api import Example
from meshloom.core.parallel.layout import Layout

Deal = list[list[list[Example]]]
"""By data-parallel rank, then by micro-batch."""


def parts_of(example: Example) -> Sequence[int]:
    """The lengths of the runs of tokens that attend to each other."""
    return example.documents if len(example.documents) else [len(example.input_ids)]


def documents_of(examples: Sequence[Example]) -> list[Example]:
    """Each run of tokens that attend to each other, as an example of its own."""
    return [
        replace(e, input_ids=e.input_ids[start:stop], labels=e.labels[start:stop], documents=())
        for e in examples
        for start, stop in itertools.pairwise(itertools.accumulate(parts_of(e), initial=0))
    ]


def deal(examples: Sequence[Example], layout: Layout, budget: int, hidden: int) -> Deal:
    """Balance the cost over ranks, then fill the fewest micro-batches of `budget` tokens.

    All ranks get the same number of micro-batches, some perhaps empty, because they take part
    in the same collectives. An example longer than the budget is a micro-batch of its own.
    """

    def cost(example: Example) -> float:
        # Per token, a block's products take about 24 h² operations and its attention 2 h n.
        return sum(n * (1 + n / (12 * hidden)) for n in parts_of(example))

    shares = _spread(examples, layout.dp, cost)
    if layout.shares_samples:
        shares = [list(examples)] * layout.dp
    count = max(math.ceil(sum(min(_length(e), budget) for e in s) / budget) for s in shares)
    while True:
        count = layout.micro_batches(count)
        dealt = [_spread(share, count, _length) for share in shares]
        if all(len(b) < 2 or sum(map(_length, b)) <= budget for rank in dealt for b in rank):
            return dealt
        count += 1 + count // 16


def _length(example: Example) -> int:
    return len(example.input_ids)


def _spread(
    examples: Sequence[Example], bins: int, cost: Callable[[Example], float]
) -> list[list[Example]]:
    """Put the dearest example that is left into the lightest bin."""
    filled: list[list[Example]] = [[] for _ in range(bins)]
    loads = [(0.0, index) for index in range(bins)]
    for example in sorted(examples, key=cost, reverse=True):
        load, index = loads[0]
        filled[index].append(example)
        heapq.heapreplace(loads, (load + cost(example), index))
    return filled
