"""The contracts of a step: objectives, optimizers and accelerators."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from meshloom.core.api.component import Choice, Component, NonNegative
from meshloom.core.api.data import Example, PreparedData, Target, Tokenizer
from meshloom.core.api.kernels import KernelTable
from meshloom.core.api.model import MicroBatch, ScoreHead
from meshloom.core.api.sampling import LabelScorer, Rollout, RolloutPlan, Sampling

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

Purpose = Literal["adapter", "fine-tuning", "pretraining"]
"""The kind of run, which decides the default learning rate."""


class Predictions(Protocol):
    """The model's output for one micro-batch, from which an objective computes its loss.

    The logits are never held whole, so an objective asks for a reduction of them. Each method that
    returns a tensor is collective over the ranks that share the micro-batch: call the same methods
    in the same order for every micro-batch, also for one without labels.
    """

    @property
    def label_count(self) -> int:
        """The number of labels that this rank holds."""

    def cross_entropy(self) -> torch.Tensor:
        """The next-token loss, summed over this rank's labels. A scalar."""

    def divergence(self, temperature: float, beta: float = 0.0) -> torch.Tensor:
        """KL(teacher, model) at `temperature`, times its square, summed over this rank's labels.

        A `beta` of 1 gives KL(model, teacher), and one between the two the Jensen-Shannon
        divergence in which the teacher has that weight.
        """

    def label_log_probabilities(self, sampling: Sampling | None = None) -> torch.Tensor:
        """The log-probability of each of this rank's labels, as `sampling` draws: [labels]."""

    def label_values(self, name: str) -> torch.Tensor:
        """The examples' `extras["label_values"][name]`, for this rank's labels: [labels]."""

    def document_sums(self, values: torch.Tensor) -> torch.Tensor:
        """Add up [labels] by document, over all ranks and with a gradient: [documents]."""

    def scores(self) -> torch.Tensor:
        """The outputs of the objective's `head`, in fp32: [documents, outputs]."""

    def document_means(self, values: torch.Tensor) -> torch.Tensor:
        """Replace each of [labels] by its document's mean over all ranks, without a gradient."""

    def log_probabilities(self) -> torch.Tensor:
        """The log-probability of each document's labels, summed over all ranks: [documents]."""

    def reference_log_probabilities(self) -> torch.Tensor:
        """The same for the model as it was at step 0, without a gradient: [documents]."""

    def document_labels(self) -> torch.Tensor:
        """The number of labels in each document: [documents]."""

    @property
    def share(self) -> float:
        """One over the number of context-parallel ranks.

        Each of these ranks gets the values of whole documents. Multiply a loss that is made of such
        values, and its weight, by this share, so that each document counts once.
        """

    def record(self, name: str, total: torch.Tensor, /) -> None:
        """Add a scalar to the sum `name`, which must be in the objective's `recorded`."""


Loss = Callable[[Predictions, MicroBatch], tuple["torch.Tensor", float]]
"""Returns a micro-batch's loss sum, a scalar, and its weight, such as the number of labels. A step
minimises the sum of all its loss sums over the sum of all their weights."""

LogRatios = Callable[[Sequence[Example]], "NDArray[np.float64]"]
"""Returns, for each document, the log-probability of its labels less the reference model's. It
computes no gradient, and is collective."""


@dataclass(frozen=True)
class Evaluation:
    """What an objective makes of its head's scores on all of `data.eval`."""

    metrics: Mapping[str, Any] = field(default_factory=dict)
    """JSON that joins the evaluation's line of metrics.jsonl."""
    details: Mapping[str, Any] | None = None
    """JSON for the run folder's classification.json, which the report shows."""


class Objective(Choice):
    """The loss that training minimises, chosen by the recipe's `objective.type`.

    A subclass declares its recipe keys as fields, and implements `build`. Its loss must be a sum
    and never a mean, so that the result does not depend on how a step is split into micro-batches.
    """

    pairs: ClassVar[bool] = False
    """Whether each example is two documents: a chosen answer, then a rejected one."""
    target: ClassVar[Target | None] = None
    """What each example has as `extras["target"]`. The loss's weight must then count examples."""
    lr_factor: ClassVar[float] = 1.0
    """The factor by which `optimizer.lr: auto` is multiplied."""
    recorded: ClassVar[tuple[str, ...]] = ()
    """The names of the sums that `Predictions.record` adds to. Each goes into the metrics, divided
    by the step's weight."""

    @property
    def head(self) -> ScoreHead | None:
        """The head whose `Predictions.scores` the loss uses, in place of the vocabulary's."""
        return None

    def settled(self, data: PreparedData, source: ScoreHead | None) -> Self:
        """Return these settings with what only the data tells, or raise `UserError` for bad data.

        `source` is the head that the model has already. The run stores the result.
        """
        return self

    def resumed(self, stored: Mapping[str, Any]) -> Self:
        """Return these settings with what `settled` put into `stored`, a run's own section."""
        return self

    def prepared(self, examples: Sequence[Example], log_ratios: LogRatios) -> Sequence[Example]:
        """Return a step's examples with what depends on the whole step. All ranks call it.

        `log_ratios` needs `needs_reference`. What it is asked must follow from `examples` alone.
        """
        return examples

    @property
    def needs_whole_step(self) -> bool:
        """Whether training calls `prepared`, for which every rank must read the whole step."""
        return type(self).prepared is not Objective.prepared

    def evaluation(
        self, examples: Sequence[Example], scores: NDArray[np.float64], tokenizer: Tokenizer
    ) -> Evaluation:
        """Judge the `head`'s scores [documents, outputs] of the evaluation's examples."""
        return Evaluation()

    @property
    def needs_reference(self) -> bool:
        """Whether it asks for the log-probabilities of the model as it was at step 0."""
        return False

    @property
    def teacher_source(self) -> str | None:
        """The folder or Hub id of the teacher, if the loss calls `Predictions.divergence`."""
        return None

    @property
    def rollouts(self) -> RolloutPlan | None:
        """What to sample, if the model is trained on its own replies to the data's prompts."""
        return None

    def examples(
        self, groups: Sequence[Sequence[Rollout]], score: LabelScorer
    ) -> Sequence[Example]:
        """Turn a step's replies, by prompt, into the examples to train on. All ranks call it."""
        return [rollout.example() for group in groups for rollout in group]

    def anchored(self) -> Self:
        """Return a copy whose local paths are absolute, to be stored with the run."""
        return self

    @abstractmethod
    def build(self) -> Loss:
        """Return the loss function. It is also called for micro-batches without a label."""


class ParamShard(Protocol):
    """A rank's shard of a parameter, for an optimizer that needs whole matrices, such as Muon."""

    @property
    def in_block(self) -> bool:
        """Whether the parameter belongs to one of the language model's blocks."""

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the run's matrix products."""

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this rank's values of a tensor that is sharded like the parameter."""

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gather such a tensor, with zeros for the experts of other ranks. Collective."""

    def add_(self, whole: torch.Tensor, alpha: float) -> None:
        """Add this rank's part of `alpha * whole` to the parameter."""


class Optimizer(Choice):
    """The rule by which gradients change the weights, chosen by the recipe's `optimizer.type`.

    A subclass sets `auto_lr`, and implements `state_tensors` and `build`. Core clips the gradients,
    sets the learning rate of each step, and saves and reshards the state.
    """

    lr: NonNegative | Literal["auto"] = "auto"
    """The peak learning rate."""
    max_grad_norm: NonNegative | None = 1.0
    """Gradients are scaled down to this global norm. Null or 0: never."""
    weight_decay: NonNegative = 0.0
    """Applies to matrices; never to biases and norms."""

    auto_lr: ClassVar[dict[Purpose, float]]
    """The learning rate that `lr: auto` stands for, for each kind of run."""
    state_block: ClassVar[int] = 1
    """The neighbours in a matrix's row that share a value of state, such as a scale. A layout that
    would part them is refused, unless the row is shorter than this."""

    @property
    @abstractmethod
    def state_tensors(self) -> float:
        """The most state for each parameter, in fp32 tensors of its size. AdamW has 2."""

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Return the optimizer over this rank's parameters.

        Its state must be tensors. Each is a scalar, or has its parameter's shape and is sharded
        with it, or is a plain tensor with a value for each `state_block` of this rank's rows. State
        in uint8 is restored so, and the rest in fp32, unless `defaults` has a `state_dtype`.

        Args:
            groups: torch's parameter groups. Each has `params`, `lr`, `weight_decay`, and `parts`,
                which is a `ParamShard` for each parameter.
        """


class Accelerator(Component):
    """A kind of device, chosen by the recipe's `train.accelerator`.

    The rest of core names no device. A subclass sets the class variables that have no default, and
    implements the abstract methods. None of its methods is collective.
    """

    device_type: ClassVar[str]
    """The `type` of its `torch.device`."""
    backend: ClassVar[str]
    """The backend for `init_process_group`. It must carry CPU tensors too. Empty if the device has
    no collectives."""
    micro_batch_tokens: ClassVar[int]
    """What `train.micro_batch_tokens: auto` means here."""
    logits_per_slice: ClassVar[int]
    """The most logits that the loss holds at once."""
    generated_sequences: ClassVar[int] = 256
    """The most replies that a rank generates at once, if its memory allows."""
    shared: ClassVar[bool] = False
    """Whether any number of ranks may use the one device, dividing its memory."""
    interface_variables: ClassVar[tuple[str, ...]] = ()
    """The environment variables that choose the network interface of the device's collectives."""
    needs: ClassVar[str] = ""
    """What must be installed before any device is found, for the message when none is."""

    @abstractmethod
    def count(self) -> int:
        """Return the number of devices on this host, which may be 0."""

    @abstractmethod
    def build(self, local_rank: int, local_world_size: int) -> torch.device:
        """Select and set up this process's device."""

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Copy a micro-batch's tensor to the device, if possible without waiting for it."""
        return tensor.to(device, non_blocking=True)

    def kernels(self, device: torch.device) -> KernelTable:
        """Return the kernels of `device`. A dry run passes the CPU, and gives them fake tensors."""
        return KernelTable()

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
