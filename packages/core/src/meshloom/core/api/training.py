"""The contracts of a step: objectives, optimizers and accelerators."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from meshloom.core.api.component import Choice, Component, NonNegative
from meshloom.core.api.model import MicroBatch

if TYPE_CHECKING:
    import torch

Purpose = Literal["adapter", "fine-tuning", "pretraining"]


class Predictions(Protocol):
    """The model's output for one micro-batch. Logits exist only a slice at a time."""

    @property
    def label_count(self) -> int:
        """The labels that this rank holds."""

    def cross_entropy(self) -> torch.Tensor:
        """The sum, over those labels, of the next-token loss."""

    def divergence(self, temperature: float) -> torch.Tensor:
        """The sum, over those labels, of KL(teacher, model) at `temperature`, times its square."""

    def log_probabilities(self) -> torch.Tensor:
        """Of the labels of each document of each example, whichever ranks hold them."""

    def reference_log_probabilities(self) -> torch.Tensor:
        """The same, of the model as the run started."""

    def document_labels(self) -> torch.Tensor:
        """How many labels each of those documents has."""

    @property
    def share(self) -> float:
        """All context ranks get whole documents. Multiply their loss and its weight by this."""

    def record(self, name: str, total: torch.Tensor, /) -> None:
        """Add to one of the objective's `recorded` sums."""


Loss = Callable[[Predictions, MicroBatch], tuple["torch.Tensor", float]]
"""Returns a loss sum and its weight. The engine divides by the weight of the whole step."""


class Objective(Choice):
    """What is minimised."""

    pairs: ClassVar[bool] = False
    """Whether each example is two documents: a chosen answer, then a rejected one."""
    lr_factor: ClassVar[float] = 1.0
    """What `optimizer.lr: auto` is multiplied by."""
    recorded: ClassVar[tuple[str, ...]] = ()
    """Sums that go into the metrics, divided by the step's weight."""

    @property
    def needs_reference(self) -> bool:
        """Whether it calls `reference_log_probabilities`."""
        return False

    @property
    def teacher_source(self) -> str | None:
        """The model that `divergence` compares with."""
        return None

    def anchored(self) -> Self:
        """Return a copy whose local paths are absolute, to be stored with the run."""
        return self

    @abstractmethod
    def build(self) -> Loss:
        """Return the loss function. It is also called for micro-batches without a label."""


class ParamShard(Protocol):
    """A rank's part of a parameter, for an optimizer that does not work value by value."""

    @property
    def in_block(self) -> bool:
        """Whether it belongs to one of the language model's blocks."""

    @property
    def compute_dtype(self) -> torch.dtype:
        """That of the run's products."""

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """The plain values that this rank holds of a tensor that is cut like the parameter."""

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """All of such a tensor, with zeros for other ranks' experts. Ranks call this together."""

    def add_(self, whole: torch.Tensor, alpha: float) -> None:
        """Add this rank's part of `alpha * whole` to the parameter."""


class Optimizer(Choice):
    """How gradients change the weights."""

    lr: NonNegative | Literal["auto"] = "auto"
    """The peak learning rate."""
    max_grad_norm: NonNegative | None = 1.0
    """Gradients are scaled down to this global norm. Null or 0: never."""
    weight_decay: NonNegative = 0.0
    """Applies to matrices; never to biases and norms."""

    auto_lr: ClassVar[dict[Purpose, float]]

    @property
    @abstractmethod
    def state_tensors(self) -> int:
        """How many fp32 tensors of a parameter's size its state comes to, at most."""

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Return the optimizer. Each group has `params`, their `parts`, `lr` and `weight_decay`.

        Its state must be tensors: of a parameter's shape, which are sharded with it, or scalar.
        The former are restored in fp32, unless its `defaults` have a `state_dtype`.
        """


@dataclass(frozen=True)
class SequenceLengths:
    """How many queries and keys each sequence has. Its queries are its last tokens."""

    queries: Sequence[int]
    keys: Sequence[int]
    cu_seqlens: torch.Tensor
    """[2, sequences + 1], int32, on the device: the running sums of both, from 0."""


class PackedAttention(Protocol):
    """A device's kernel for causal attention on sequences that lie end to end."""

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        lengths: SequenceLengths,
        scale: float | None,
        window: int | None,
        /,
    ) -> torch.Tensor | None:
        """States are [tokens, heads, size]. Returns None for input that it cannot take."""


class Accelerator(Component):
    """A kind of device. Nothing outside the accelerators names one."""

    device_type: ClassVar[str]
    backend: ClassVar[str]
    """For `init_process_group`. It must carry CPU tensors too."""
    micro_batch_tokens: ClassVar[int]
    """What `train.micro_batch_tokens: auto` means here."""
    logits_per_slice: ClassVar[int]
    """The most logits that the loss holds at once."""
    shared: ClassVar[bool] = False
    """Whether any number of ranks may use the one device, dividing its memory."""
    interface_variables: ClassVar[tuple[str, ...]] = ()
    """The environment variables that choose the network interface of the device's collectives."""
    needs: ClassVar[str] = ""
    """What must be installed before any device is found, for the message when none is."""

    @abstractmethod
    def count(self) -> int:
        """The devices on this host; 0 where there are none."""

    @abstractmethod
    def build(self, local_rank: int, local_world_size: int) -> torch.device:
        """Select and set up this process's device."""

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Copy a micro-batch's tensor to the device, if possible without waiting for it."""
        return tensor.to(device, non_blocking=True)

    def packed_attention(self, device: torch.device) -> PackedAttention | None:
        """Without one, attention runs on one sequence at a time."""
        return None

    def compile_gain(self) -> float:
        """The share of a step that torch.compile is expected to save; 0 if it cannot run here."""
        return 0.0

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        """The data sheet's rate of dense products, for MFU. Without one, `torch.mm` is timed."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """The name of the hardware."""

    @abstractmethod
    def has_fast_bf16(self) -> bool:
        """Whether bf16 products are faster than fp32 ones."""

    def usual_precision(self) -> str:
        """What `train.precision: auto` means here."""
        return "bf16-mixed" if self.has_fast_bf16() else "fp32"

    @abstractmethod
    def memory(self) -> int:
        """One device's memory, in bytes."""

    @abstractmethod
    def peak_memory(self) -> int:
        """The most bytes that this process has held on its device."""
