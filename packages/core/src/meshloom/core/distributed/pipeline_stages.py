"""Which blocks each pipeline stage runs, and how it recomputes them."""

import itertools
from dataclasses import dataclass

from meshloom.core.distributed.parallel_dims import ParallelDims
from meshloom.core.recipe.sections import Recompute, StageSection

_SPLITTING = ("zero_bubble", "zbv", "dualpipev")


@dataclass(frozen=True)
class StagePlan:
    """The blocks of one stage. The first stage adds the embedding, and the last the head."""

    index: int
    first: bool
    last: bool
    blocks: dict[int, Recompute]
    """By position in the model."""
    start: int = 0
    """The blocks in the stages before."""
    splits_backward: bool = False
    """Whether the gradients of inputs and of weights are formed apart, which rules out fusing.
    A stage that recomputes does not split: torch would recompute once for each trained tensor."""

    @property
    def stop(self) -> int:
        return self.start + len(self.blocks)


def plan_stages(
    layout: ParallelDims, layers: int, given: list[StageSection] | None, default: Recompute
) -> list[StagePlan]:
    """Follow `parallel.stages`, or split evenly. The last stage, with the head, gets least."""
    count = layout.stage_count
    sections = given or [
        StageSection(layers=layers // count + (index < layers % count)) for index in range(count)
    ]
    starts = itertools.accumulate((section.layers for section in sections), initial=0)
    may_split, plans = layout.pp > 1 and layout.schedule in _SPLITTING, []
    for index, (section, start) in enumerate(zip(sections, starts, strict=False)):
        blocks = _blocks(section, start, default)
        splits = may_split and set(blocks.values()) <= {"none"}
        plans.append(StagePlan(index, index == 0, index == count - 1, blocks, start, splits))
    return plans


def _blocks(section: StageSection, start: int, default: Recompute) -> dict[int, Recompute]:
    kinds = section.recompute or default
    return dict(enumerate(kinds if isinstance(kinds, list) else [kinds] * section.layers, start))
