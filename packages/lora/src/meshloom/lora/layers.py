"""The adapted layers."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from meshloom.core import api
from meshloom.lora.codec import BlockCodec
from meshloom.lora.matmul import quantized_linear

SMALLEST_NORM = 1e-12
"""A pruned row of a weight is all zero, and DoRA divides by its length."""


def can_adapt(module: nn.Module) -> bool:
    is_scaled = type(module).__name__.endswith("ScaledWordEmbedding")
    return is_linear(module) or type(module) is nn.Embedding or is_scaled


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores its weight as [in, out]."""
    return type(module).__name__ == "Conv1D"


class FrozenLinear(nn.Module):
    """A frozen linear layer, whose weight is quantised once `codec` is set.

    Args:
        base: The `nn.Linear` or Conv1D to replace. Its parameters are kept, under the same names.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    codec: BlockCodec | None = None

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        for name, value in vars(base).items():  # sizes that the model may read
            if type(value) is int:
                setattr(self, name, value)
        self.weight = base.get_parameter("weight")
        self.register_parameter("bias", getattr(base, "bias", None))
        self.transposed = is_transposed(base)

    def _matrix(self) -> Tensor:
        if self.codec and self.weight.dtype == torch.uint8:
            return self._decoded(self.weight, torch.float32)
        return self.weight.T if self.transposed else self.weight

    def _decoded(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        assert self.codec
        weight = self.codec.decode(data, dtype)
        return weight.T if self.transposed else weight

    def factors(self) -> api.Factors | None:
        """Implements `api.Factored`."""
        if self.weight.dtype == torch.uint8:
            return api.Factors(self.weight, self.bias, decode=self._decoded)
        return api.Factors(self._matrix(), self.bias)

    def _linear(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        if not (self.codec and self.weight.dtype == torch.uint8):  # calibration has plain values
            return functional.linear(rows, self._matrix(), bias)
        output = quantized_linear(rows, self.weight, self.codec)
        return output if bias is None else output + bias.to(output.dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        output = self._linear(hidden.flatten(0, -2), self.bias)
        result: Tensor = output.unflatten(0, hidden.shape[:-1])
        return result


class LoraLinear(FrozenLinear):
    """A linear layer with a trained low-rank update: `base(x) + scale * B A x`.

    It maps [..., inputs] to [..., outputs]. A is [rank, inputs], and B is [outputs, rank].

    Args:
        base: The layer to replace.
        rank: The inner size of the update.
        scale: The update's multiplier, usually alpha / rank.
        dropout: The probability of dropping an input of the update, in training.
    """

    def __init__(self, base: nn.Module, rank: int, scale: float, dropout: float) -> None:
        super().__init__(base)
        self.scale, self.dropout = scale, dropout
        outputs, inputs = self._matrix().shape
        self.lora_A = nn.Parameter(torch.empty(rank, inputs))
        self.lora_B = nn.Parameter(torch.empty(outputs, rank))

    def factors(self) -> api.Factors | None:
        """Implements `api.Factored`."""
        if type(self) is not LoraLinear or (self.training and self.dropout):
            return None
        frozen = super().factors()
        if frozen is None or not self.scale:  # switched off
            return frozen
        return api.Factors(
            frozen.weight, self.bias, self.lora_A, self.lora_B, self.scale, frozen.decode
        )

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2)
        # The weight is frozen, so autograd neither forms its gradient nor needs this result,
        # and the update can be added in place.
        output = self._linear(rows, self.bias)
        low = functional.linear(functional.dropout(rows, self.dropout, self.training), self.lora_A)
        output.addmm_(low * self.scale, self.lora_B.T.to(output.dtype))
        result: Tensor = output.unflatten(0, hidden.shape[:-1])
        return result


class ExtendedLoraLinear(LoraLinear):
    """A `LoraLinear` with an offset, with DoRA's magnitudes, or with both.

    Args:
        args: Those of `LoraLinear`.
        offset: Subtract the initial update `B0 A0`, which PiSSA, OLoRA and CorDA take out of the
            weight. That computes the same, and the weight stays as its source stores it.
        dora: Train the length of each row of the adapted weight, as a parameter [outputs].
        split_by_input: Whether tensor parallelism splits the weight's inputs. With `dora`,
            `forward` is then collective over the tensor-parallel group.
    """

    lora_A0: nn.Parameter | None
    lora_B0: nn.Parameter | None
    lora_magnitude: nn.Parameter | None

    def __init__(self, *args: Any, offset: bool, dora: bool, split_by_input: bool) -> None:
        super().__init__(*args)
        for name, like in {"lora_A0": self.lora_A, "lora_B0": self.lora_B}.items():
            frozen = nn.Parameter(torch.empty_like(like), requires_grad=False)
            self.register_parameter(name, frozen if offset else None)
        magnitude = nn.Parameter(torch.empty(len(self.lora_B)))
        self.register_parameter("lora_magnitude", magnitude if dora else None)
        self._split_by_input = split_by_input
        self._tp_group: dist.ProcessGroup | None = None

    def set_tp_group(self, group: dist.ProcessGroup) -> None:
        self._tp_group = group if self._split_by_input else None

    def forward(self, hidden: Tensor) -> Tensor:
        drops = self.training and self.dropout > 0
        dropped = functional.dropout(hidden, self.dropout) if drops else hidden
        output = self._frozen(hidden)
        update = self._low_rank(dropped, self.lora_A, self.lora_B)
        if self.lora_magnitude is not None:
            gain = self.lora_magnitude / self._row_norms()
            direction = update + (self._frozen(dropped) if drops else output)
            # Near 1, half precision could not tell one gain from the next.
            update = update + (gain - 1).to(output.dtype) * direction
        output = output + update
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _low_rank(self, hidden: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return functional.linear(functional.linear(hidden, a) * self.scale, b)

    def _frozen(self, hidden: Tensor) -> Tensor:
        output: Tensor = self._linear(hidden.flatten(0, -2), None).unflatten(0, hidden.shape[:-1])
        if self.lora_A0 is None or self.lora_B0 is None:
            return output
        return output - self._low_rank(hidden, self.lora_A0, self.lora_B0)

    def _row_norms(self) -> Tensor:
        """Return the adapted weight's row norms [outputs]. DoRA treats them as constants."""
        with torch.no_grad(), torch.autocast(self.weight.device.type, enabled=False):
            a, b = self.lora_A.float(), self.lora_B.float()
            if self.lora_A0 is not None and self.lora_B0 is not None:
                a, b = torch.cat([a, self.lora_A0]), torch.cat([b, -self.lora_B0], dim=1)
            squares = self._matrix().float().addmm(b, a, alpha=self.scale).square_().sum(1)
            if self._tp_group is not None:
                dist.all_reduce(squares, group=self._tp_group)
            return squares.sqrt().clamp_min(SMALLEST_NORM)


class LoraEmbedding(nn.Module):
    """An embedding with a trained low-rank update. It maps ids [...] to [..., hidden].

    A is [rank, vocabulary], and B is [hidden, rank]. The arguments are as in `LoraLinear`. If
    `base` multiplies its rows by an `embed_scale`, as Gemma's does, the update is scaled too.
    """

    def __init__(self, base: nn.Embedding, rank: int, scale: float) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = base.num_embeddings, base.embedding_dim
        self.weight, self.padding_idx, self.scale = base.weight, base.padding_idx, scale
        self.lora_A = nn.Parameter(torch.empty(rank, base.num_embeddings))
        self.lora_B = nn.Parameter(torch.empty(base.embedding_dim, rank))
        self.embed_scale: Tensor | float | None
        if isinstance(factor := getattr(base, "embed_scale", None), Tensor):
            self.register_buffer("embed_scale", factor, persistent=False)
        else:
            self.embed_scale = factor

    def forward(self, ids: Tensor) -> Tensor:
        rows = functional.embedding(ids, self.weight)
        low = functional.embedding(ids, self.lora_A.T, self.padding_idx)
        rows = rows + functional.linear(low * self.scale, self.lora_B).to(rows.dtype)
        if isinstance(self.embed_scale, Tensor):
            return rows * self.embed_scale.to(rows.dtype)
        return rows if self.embed_scale is None else rows * self.embed_scale
