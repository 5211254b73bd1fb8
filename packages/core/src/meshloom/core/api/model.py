"""What a model family declares, and what a transform may rewrite."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    Protocol,
    Self,
    TypeVar,
    runtime_checkable,
)

from meshloom.core.api.codec import Codec
from meshloom.core.api.component import Choice, Component
from meshloom.core.api.data import Example, Tokenizer
from meshloom.core.api.shortcuts import Kernels, Shortcuts
from meshloom.core.api.weights import LazyTensor, StoredWeights, Weights

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup

Config = Mapping[str, Any]
"""A model's whole config as JSON, like the content of a config.json."""

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Split:
    """How tensor parallelism cuts a parameter."""

    dim: int
    """The dimension that is divided among the tensor-parallel ranks."""
    fused: int | tuple[int, ...] = 1
    """For several tensors that are concatenated along `dim`, such as a fused QKV: their number if
    they are equal in size, or else their relative sizes. Each is cut separately."""


def columns(
    *layers: str, fused: int | tuple[int, ...] = 1, transposed: bool = False
) -> dict[str, Split]:
    """Cut linear layers by output. `transposed` is for weights stored as [in, out]."""
    weight, bias = Split(int(transposed), fused), Split(0, fused)
    return {f"{n}.weight": weight for n in layers} | {f"{n}.bias": bias for n in layers}


def rows(*layers: str, transposed: bool = False) -> dict[str, Split]:
    """Cut linear layers by input, so that each rank's output is a partial sum."""
    return {f"{name}.weight": Split(int(not transposed)) for name in layers}


@dataclass(frozen=True)
class Experts:
    """The names of a block's mixture of experts. A block that lacks these modules is dense."""

    module: str
    """The experts, called with the tokens [tokens, hidden], the chosen experts [tokens, k] and
    their weights [tokens, k]. Dimension 0 of each parameter is the expert."""
    router: str
    """The router. It returns a tuple that starts with the logits [tokens, experts] and ends with
    the chosen experts [tokens, k]."""
    count: str = "num_experts"
    """The attribute of `module` that holds the number of experts."""


@dataclass(frozen=True)
class Anatomy:
    """The names of a model's modules. Core derives every kind of parallelism from them.

    `embedding`, `blocks`, `norm`, `head`, `positions` and `idle` are paths from the model.
    `attention`, `mlp`, `splits`, `widths` and `experts` are paths from a block.
    """

    embedding: str
    blocks: str
    """A `ModuleList`. A block takes the hidden state as its first argument, and returns the
    next."""
    norm: str
    """The last module before the head."""
    head: str
    attention: str
    mlp: str
    positions: tuple[str, ...] = ()
    """Embeddings other than the tokens' that are added before the first block."""
    splits: Mapping[str, Split] = field(default_factory=dict)
    """How tensor parallelism cuts each parameter. A name that a block lacks is ignored. Without
    any, the model cannot use tensor parallelism."""
    widths: tuple[str, ...] = ()
    """Integer attributes that tensor parallelism must divide, along with the weights."""
    experts: Experts | None = None
    lora_targets: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    """The layers that LoRA adapts when the recipe names none."""
    idle: tuple[str, ...] = ()
    """Modules that `forward` never runs. The first stage keeps them, so that they are exported."""
    stored_buffers: tuple[str, ...] = ()
    """Endings of the buffers that are loaded, saved and exported like weights. Each rank holds
    them whole and in fp32, and they must not change in training."""
    generic: bool = False
    """Whether the model runs its own attention instead of `MicroBatch.attend`. A micro-batch is
    then one document, and the model can use only data parallelism."""


@dataclass(frozen=True)
class KeyMap:
    """How keys on disk differ from the names of the parameters."""

    optional_prefix: str = ""
    """A prefix that the keys lack when the model was saved without its head."""
    obsolete: tuple[str, ...] = ()
    """Endings of keys that old checkpoints hold and that are not weights."""
    stacked: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Parameters [experts, rows, columns] that are stored one expert at a time. It maps the ending
    of the parameter's name to the endings of an expert's keys, with `{}` for the expert's number.
    Several keys are concatenated by rows."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Maps consecutive dotted parts of a parameter's name to their spelling on disk. The first
    entry that matches is applied, after `stacked`."""
    optional_parts: tuple[str, ...] = ()
    """Dotted parts that the keys of some checkpoints have, and those of others do not."""
    unused: tuple[str, ...] = ()
    """Regular expressions for stored weights that the model has no use for. They are reported."""

    def on_disk(self, name: str) -> str:
        """Return the key on disk of a name in the model."""
        dotted = f".{name}."
        old = next((old for old in self.renamed if f".{old}." in dotted), None)
        return dotted.replace(f".{old}.", f".{self.renamed[old]}.", 1)[1:-1] if old else name

    def of_expert(self, name: str, expert: int | str) -> list[str]:
        """Return one expert's keys on disk, or none if the parameter `name` is not stacked."""
        ending = next((end for end in self.stacked if f".{name}".endswith(f".{end}")), "")
        patterns = self.stacked.get(ending, ())
        return [self.on_disk(name.removesuffix(ending) + key.format(expert)) for key in patterns]


@dataclass(frozen=True)
class Dimensions:
    """The sizes that decide which layouts and data a model can take."""

    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    positions: int | None = None
    """The longest sequence, for models that cannot run past it."""
    experts: int = 0
    balance_coefficient: float = 0.0
    """The weight of the experts' load-balancing loss."""
    sigmoid_router: bool = False
    """Whether routers score each expert by a sigmoid, and not all by a softmax."""


@dataclass(frozen=True)
class Init:
    """The distribution of a parameter that is not loaded. Every layout draws the same values."""

    distribution: Literal["normal", "uniform", "constant"]
    value: float
    """The standard deviation of `normal`, the bound of `uniform`, or the constant."""


class MicroBatch(Protocol):
    """The examples of one forward pass, packed into one sequence without padding."""

    input_ids: Tensor
    """The token ids that this rank holds, [1, tokens]."""
    position_ids: Tensor
    """Each token's position in its own document, [1, tokens]."""
    examples: Sequence[Example]
    """The whole examples, also where this rank holds only some of their tokens."""
    held: slice
    """The part of the packed sequence that this rank holds under context parallelism."""

    @property
    def lengths(self) -> Sequence[int]:
        """The length of each packed document. It raises if documents share a prefix."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        dropout: float,
        window: int | None = None,
    ) -> Tensor:
        """Run causal attention within each document. Collective over the context-parallel ranks.

        Args:
            query: [1, heads, tokens, size].
            key: [1, key-value heads, tokens, size], as is `value`.
            scale: Multiplies the scores. None means `size ** -0.5`.
            dropout: The probability of dropping an attention weight.
            window: The most tokens that a token sees, itself included.

        Returns:
            [1, tokens, heads, size].
        """


class ModelFamily(Component):
    """An architecture, registered under the `model_type` of its config.json.

    A subclass names the model's modules in `anatomy`, and implements `configure`, `dimensions`,
    `build`, `init` and `forward`. Core then shards, loads, trains and exports the model. The other
    methods are optional.
    """

    anatomy: ClassVar[Anatomy]
    keys: ClassVar[KeyMap] = KeyMap()
    tiny: ClassVar[Config] = {}
    """A config that is small enough for tests."""

    @abstractmethod
    def configure(self, stored: Config, overrides: Config, tokenizer: Tokenizer | None) -> Config:
        """Return the whole config as JSON, or raise `UserError` for a wrong override.

        Args:
            stored: The source's config.json. It is empty for a model that starts from random.
            overrides: The recipe's `model.config`.
            tokenizer: Supplies the vocabulary's size. It is given only when nothing is stored.
        """

    def specialised(self, config: Config) -> ModelFamily:
        """Return the family that builds `config`, if `anatomy` or `keys` depend on it."""
        return self

    @abstractmethod
    def dimensions(self, config: Config) -> Dimensions:
        """Return the sizes of a config that `configure` made."""

    @abstractmethod
    def build(self, config: Config) -> nn.Module:
        """Construct the model, with its weights tied. Called on the meta device."""

    @abstractmethod
    def init(self, config: Config, name: str, shape: tuple[int, ...]) -> Init:
        """Say how a parameter starts when it is not loaded."""

    def own_start(self, config: Config, seed: int) -> Weights:
        """Return the random starting values that no `Init` describes, by parameter name."""
        return {}

    def buffers(self, model: nn.Module) -> Mapping[str, Tensor]:
        """Compute, by name, every buffer of a model that was built on the meta device."""
        return {}

    @abstractmethod
    def forward(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        """Run the model up to and including `anatomy.norm`, and return [1, tokens, hidden].

        Attention must go through `batch.attend`, which keeps the packed documents apart. Collective
        over the ranks that shard the model.
        """

    def shortcuts(self, model: nn.Module) -> Shortcuts:
        """Declare the optimisations that leave the result of a model from `build` unchanged."""
        return Shortcuts()

    def fuse(self, block: nn.Module, kernels: Kernels) -> None:
        """Make a block's attention use `kernels`. No name or parameter may change."""

    def head(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        """Return the function from hidden states [tokens, hidden] to logits [tokens, vocabulary].

        The function is called for a slice of the tokens at a time. Under tensor parallelism the
        head holds a slice of the vocabulary.
        """
        return model.get_submodule(self.anatomy.head)

    def decoder(self, model: nn.Module) -> Callable[[Tensor], Tensor] | None:
        """Return a function from new tokens [1, tokens] to their hidden states, for generation.

        The function keeps its own cache of keys and values. Without one, generation runs the whole
        sequence again for each token.
        """
        return None

    def exported_config(self, config: Config) -> Config:
        """Return the config as it is exported, with the keys that older readers need."""
        return config

    def wrapper_prefixes(self, source: Config) -> Mapping[str, str]:
        """Map the start of a module's name to that in the larger model which `source` describes.

        It is empty unless the family builds only the language model of that source.
        """
        return {}

    def reference_logits(self, folder: Path, input_ids: Tensor) -> Tensor | None:
        """Load an exported model with the library that defines it, and run it in fp32."""
        return None


class Adapter(Protocol):
    """The parameters that a transform added to a frozen model, which are exported on their own."""

    @property
    def merged_config(self) -> Config:
        """The entries of the model's config that merging changes."""

    def save(self, weights: Weights, folder: Path, base: str) -> None:
        """Write the added parameters among `weights` to `folder`. `base` names the base model."""

    def merge(self, weights: Weights) -> Weights:
        """Return the parameters of the plain model that computes the same."""


@runtime_checkable
class TensorParallelModule(Protocol):
    """A transform's module that communicates with the other tensor-parallel ranks."""

    def set_tp_group(self, group: ProcessGroup) -> None:
        """Take the process group. Called once, and only under tensor parallelism."""


class ActivationObserver(Protocol):
    """Runs the untrained model on the first training examples, to measure its activations."""

    def __call__(
        self, functions: Mapping[str, Callable[[Sequence[Tensor]], _Result]], tokens: int
    ) -> dict[str, _Result]:
        """Return each function's result, as the main rank computed it. Collective.

        Args:
            functions: By module name. Each is called with that module's input, one [tokens,
                features] for each example. Its result must hold no tensor off the CPU.
            tokens: Whole examples are run until they have this many tokens.
        """


@dataclass(frozen=True)
class InitContext:
    """What an initializer is given. It is the same on every rank and every layout."""

    weights: Weights
    """The starting values so far, by parameter name."""
    seed: int
    observe: ActivationObserver


@dataclass
class ModelSpec:
    """A model on the meta device, with the rules by which core shards, fills and exports it.

    Core builds one from the family, and each of the recipe's transforms then changes it.
    """

    family: ModelFamily
    config: Config
    module: nn.Module
    source: str | None
    """The pretrained model that training starts from, or None for random weights."""
    splits: dict[str, Split]
    """How tensor parallelism cuts each parameter, by its full name."""
    added: dict[str, Init | LazyTensor] = field(default_factory=dict)
    """The starting values of the parameters that transforms added. Frozen or not, these are
    held in fp32 and stored in checkpoints."""
    with_dropout: set[str] = field(default_factory=set)
    """Modules that run in training mode even when the model's own dropout is off."""
    adapter: Adapter | None = None
    """Exports the added parameters without the base model."""
    initializers: list[Callable[[InitContext], Weights]] = field(default_factory=list)
    """Functions that return new starting values for added, trainable or `rewritten` parameters.
    They are called in order, and only when a run starts from step 0."""
    lr_factors: dict[str, float] = field(default_factory=dict)
    """Multiples of the learning rate, by parameter name."""
    disable_adapter: Callable[[nn.Module], AbstractContextManager[None]] | None = None
    """Takes a copy of `module`, and returns a context in which that copy computes what it did at
    step 0. DPO then needs no second model as its reference."""
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    codecs: dict[str, Codec] = field(default_factory=dict)
    """Frozen parameters that the ranks hold as bytes. `module` and all `Weights` keep their plain
    shapes, and their modules must compute with either form."""
    rewritten: set[str] = field(default_factory=set)
    """Frozen parameters whose values an initializer changes. Checkpoints store them, and an
    adapter's export includes its base model."""


@dataclass(frozen=True)
class NamedWeights(StoredWeights):
    """A stored model's tensors under the names of its parameters."""

    spec: ModelSpec | None = None
    """The model. It is None if the tensors fit no family, and so have kept their keys on disk."""


@dataclass(frozen=True)
class RunStart:
    """What a transform may look at before a new run is built."""

    spec: ModelSpec
    """The model before any transform."""
    stored: Weights
    """The source's tensors by parameter name. If the vocabulary has grown, they lack its rows."""
    labels: Callable[[], Collection[int]]
    """Returns the tokens that the data trains. It reads up to several million of them."""


class Transform(Choice):
    """A rewrite of the model before it is sharded, such as LoRA.

    A subclass implements `build`, which runs on every rank and sees the whole model on the meta
    device. It may freeze parameters, add parameters or replace modules.
    """

    enable: bool = True

    @abstractmethod
    def build(self, spec: ModelSpec) -> None:
        """Change `spec` in place. The parameters that it already has keep their names."""

    def settled(self, start: RunStart) -> tuple[Self, Config]:
        """Return these settings with all that follows from the weights and the data of a new run,
        and the entries of the model's config that must change. The run stores both."""
        return self, {}

    def resumed(self, stored: Mapping[str, Any]) -> Self:
        """Return these settings with what `settled` put into `stored`, a run's own section."""
        return self
