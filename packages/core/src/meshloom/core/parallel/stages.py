"""Which blocks each pipeline stage runs, and how it recomputes them."""

import itertools
from dataclasses import dataclass

from meshloom.core.parallel.layout import Layout
from meshloom.core.recipe.sections import Recompute, StageSection


@dataclass(frozen=True)
class StagePlan:
    """One stage. The first also has the embedding, and the last the final norm and the head."""

    index: int
    first: bool
    last: bool
    blocks: dict[int, Recompute]
    """By position in the model."""
    start: int = 0
    """The blocks in the stages before."""

    @property
    def stop(self) -> int:
        return self.start + len(self.blocks)


def plan_stages(
    layout: Layout, layers: int, given: list[StageSection] | None, default: Recompute
) -> list[StagePlan]:
    """Follow `parallel.stages`, or split evenly. The last stage, with the head, gets least."""
    count = layout.stage_count
    sections = given or [
        StageSection(layers=layers // count + (index < layers % count)) for index in range(count)
    ]
    starts = itertools.accumulate((section.layers for section in sections), initial=0)
    return [
        StagePlan(index, index == 0, index == count - 1, _blocks(section, start, default), start)
        for index, (section, start) in enumerate(zip(sections, starts, strict=False))
    ]


def _blocks(section: StageSection, start: int, default: Recompute) -> dict[int, Recompute]:
    kinds = section.recompute or default
    return dict(enumerate(kinds if isinstance(kinds, list) else [kinds] * section.layers, start))
