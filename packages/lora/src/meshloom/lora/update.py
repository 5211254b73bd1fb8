"""One layer's low-rank update, and the weight that results from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meshloom.core import api
from meshloom.lora.layers import SMALLEST_NORM


def lazy(tensor: Tensor) -> api.LazyTensor:
    return api.Computed(tuple(tensor.shape), tensor.__getitem__)


@dataclass(frozen=True)
class LoraUpdate:
    """One layer's update `scale * B A`, with A [rank, inputs] and B [outputs, rank].

    With DoRA, each row of the adapted weight is then scaled to its `magnitude` [outputs]. For
    fused experts, A and B have a first dimension [experts].
    """

    a: Tensor
    b: Tensor
    scale: float
    magnitude: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs], or [experts, outputs, inputs]."""
        return *self.b.shape[:-1], self.a.shape[-1]

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    def swapped(self) -> "LoraUpdate":
        """The update of the transposed weight."""
        return LoraUpdate(self.b.mT, self.a.mT, self.scale)

    def merged(self, base: api.LazyTensor, transposed: bool) -> api.LazyTensor:
        """The adapted weight in fp32, computed only for the parts that are read."""

        def added(outputs: slice, inputs: slice) -> Tensor:
            weight = base.read((inputs, outputs)).T if transposed else base.read((outputs, inputs))
            return weight.float().add(self.b[outputs] @ self.a[:, inputs], alpha=self.scale)

        def read(box: api.Box) -> Tensor:
            outputs, inputs = reversed(box) if transposed else box
            if self.magnitude is None:
                values = added(outputs, inputs)
            else:
                rows = added(outputs, slice(0, self.shape[1]))
                norms = torch.linalg.vector_norm(rows, dim=1).clamp_min(SMALLEST_NORM)
                values = rows[:, inputs] * (self.magnitude[outputs] / norms).unsqueeze(1)
            return values.T.contiguous() if transposed else values.contiguous()

        def read_experts(box: api.Box) -> Tensor:
            experts, outputs, inputs = box
            a, b = self.a[experts, :, inputs], self.b[experts, outputs]
            return base.read(box).float().baddbmm(b, a, alpha=self.scale)

        return api.Computed(base.shape, read if self.a.dim() == 2 else read_experts)
