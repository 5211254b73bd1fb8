"""Random weights that are the same however they are sharded."""

import math
from dataclasses import dataclass

import torch

from meshloom.core.api import Box, Init, LazyTensor
from meshloom.core.utils.tensors import derive_seed

# Each run of rows of about this many values has its own seed, so a rank draws only the runs
# that it touches. Changing the number changes every seeded model.
_VALUES_PER_DRAW = 1 << 18


@dataclass
class RandomTensor(LazyTensor):
    """A lazy tensor of seeded random values. A value does not depend on the box that is read."""

    shape: tuple[int, ...]
    init: Init
    seed: int

    def read(self, box: Box) -> torch.Tensor:
        if self.init.distribution == "constant":
            return torch.full([side.stop - side.start for side in box], self.init.value)
        rows = max(_VALUES_PER_DRAW // math.prod(self.shape[1:]), 1)
        first = box[0].start // rows * rows
        runs = [self._draw(start, rows)[:, *box[1:]] for start in range(first, box[0].stop, rows)]
        return torch.cat(runs)[box[0].start - first : box[0].stop - first]

    def _draw(self, start: int, rows: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(derive_seed(self.seed, start))
        values = torch.empty(min(rows, self.shape[0] - start), *self.shape[1:])
        if self.init.distribution == "normal":
            return values.normal_(0, self.init.value, generator=generator)
        return values.uniform_(-self.init.value, self.init.value, generator=generator)
