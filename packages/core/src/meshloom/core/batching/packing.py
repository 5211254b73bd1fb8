"""Deal a step's examples out to ranks and micro-batches. Every rank computes the same deal."""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from meshloom.core.api import Dimensions, Example
from meshloom.core.batching import prefixes
from meshloom.core.distributed.parallel_dims import ParallelDims

Deal = list[list[list[Example]]]
"""By data-parallel rank, then by micro-batch."""

_Weigh = Callable[[Sequence[Example]], float]
_KEPT_WIDTHS = 10
"""What a block keeps of a token for the backward pass, in multiples of the hidden size."""


def document_lengths(example: Example) -> Sequence[int]:
    """The lengths of the runs of tokens that attend to each other."""
    return example.documents if len(example.documents) else [len(example.input_ids)]


def documents_of(examples: Sequence[Example]) -> list[Example]:
    """Each run of tokens that attend to each other, as an example of its own."""
    return [
        replace(e, input_ids=e.input_ids[start:stop], labels=e.labels[start:stop], documents=())
        for e in examples
        for start, stop in itertools.pairwise(itertools.accumulate(document_lengths(e), initial=0))
    ]


def sequences_of(examples: Sequence[Example]) -> list[prefixes.Tokens]:
    """The tokens of each run that attend to each other."""
    return [document.input_ids for document in documents_of(examples)]


@dataclass(frozen=True)
class _Scale:
    """Weighs a group of examples. With `share`, a common prefix counts once."""

    size: Dimensions
    share: bool

    def _parts(self, group: Sequence[Example]) -> list[tuple[int, int]]:
        """Each sequence's length, and how much of it is borrowed."""
        lengths = [int(n) for example in group for n in document_lengths(example)]
        found = prefixes.find_shared_prefixes(sequences_of(group)) if self.share else {}
        found = found if prefixes.is_worth_it(found, sum(lengths)) else {}
        return [(n, found[i].length if i in found else 0) for i, n in enumerate(lengths)]

    def time(self, group: Sequence[Example]) -> float:
        # Per token, a block's products take about 24 h² operations and its attention 2 h n.
        wide = 12 * self.size.hidden
        return sum((n - lent) * (1 + (n + lent) / wide) for n, lent in self._parts(group))

    def memory(self, group: Sequence[Example]) -> float:
        """In tokens. A borrowed one keeps a copy of its keys and values, or of its queries too."""
        keys = 2 * self.size.kv_heads / self.size.heads
        return sum(
            n - lent + lent * (keys + 2 * (2 * lent <= n)) / _KEPT_WIDTHS
            for n, lent in self._parts(group)
        )


def assign_micro_batches(
    examples: Sequence[Example],
    layout: ParallelDims,
    budget: int,
    size: Dimensions,
    share: bool = False,
) -> Deal:
    """Balance the cost over ranks, then fill the fewest micro-batches of `budget` tokens.

    All ranks get the same number of micro-batches, some perhaps empty, because they take part
    in the same collectives. An example longer than the budget is a micro-batch of its own, unless
    others fit beside it for less than the step's longest.
    """
    tokens = sum(len(example.input_ids) for example in examples)
    share = share and prefixes.is_worth_it(
        prefixes.find_shared_prefixes(sequences_of(examples)), tokens
    )
    scale = _Scale(size, share)
    if share:
        budget = max(budget, *(len(example.input_ids) for example in examples))
    if layout.shares_samples:
        shares = [list(examples)] * layout.dp
    else:
        shares = _divide(examples, layout.dp, scale.time, share)

    def least(group: Sequence[Example]) -> int:
        capped = (min(len(example.input_ids), budget) for example in group)
        return math.ceil((scale.memory(group) if share else sum(capped)) / budget)

    count = max(map(least, shares))
    while True:
        count = layout.micro_batches(count)
        dealt = [_divide(group, count, scale.memory, share) for group in shares]
        if all(len(b) < 2 or scale.memory(b) <= budget for rank in dealt for b in rank):
            return dealt
        count += 1 + count // 16


def _divide(
    examples: Sequence[Example], bins: int, weigh: _Weigh, share: bool
) -> list[list[Example]]:
    """Evenly or with like examples together, whichever leaves the heaviest bin lighter."""
    ways = [_spread(examples, bins, weigh)]
    if share and bins > 1 and examples:
        ways.append(_cut(examples, bins, weigh))
    return min(ways, key=lambda way: max(map(weigh, way))) if len(ways) > 1 else ways[0]


def _spread(examples: Sequence[Example], bins: int, weigh: _Weigh) -> list[list[Example]]:
    """Put the heaviest example that is left into the lightest bin."""
    filled: list[list[Example]] = [[] for _ in range(bins)]
    loads = [(0.0, index) for index in range(bins)]
    weighed = [(weigh([example]), example) for example in examples]
    for weight, example in sorted(weighed, key=lambda pair: pair[0], reverse=True):
        load, index = loads[0]
        filled[index].append(example)
        heapq.heapreplace(loads, (load + weight, index))
    return filled


def _cut(examples: Sequence[Example], bins: int, weigh: _Weigh) -> list[list[Example]]:
    """Sort by tokens, and cut into runs of which the heaviest is about as light as can be."""
    order = sorted(examples, key=lambda example: prefixes.sort_key(example.input_ids))
    alone = [weigh([example]) for example in order]
    pairs = zip(itertools.pairwise(order), alone, strict=False)
    added = [0.0, *(weigh(pair) - before for pair, before in pairs)]

    def starts(limit: int) -> list[int]:
        found, load = [0], alone[0]
        for index in range(1, len(order)):
            if (load := load + added[index]) > limit:
                found.append(index)
                load = alone[index]
        return found

    limits = range(math.ceil(alone[0] + sum(added)) + 2)
    edges = starts(bisect.bisect_left(limits, True, key=lambda limit: len(starts(limit)) <= bins))
    runs = [order[start:stop] for start, stop in itertools.pairwise([*edges, len(order)])]
    return runs + [[] for _ in range(bins - len(runs))]
