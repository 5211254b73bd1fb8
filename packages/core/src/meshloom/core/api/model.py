"""What a model family declares, and what a transform may rewrite."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar, runtime_checkable

from meshloom.core.api.codec import Codec
from meshloom.core.api.component import Choice, Component
from meshloom.core.api.data import Example, Tokenizer
from meshloom.core.api.shortcuts import Kernels, Shortcuts
from meshloom.core.api.weights import LazyTensor, Weights

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup

Config = Mapping[str, Any]

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Split:
    """How tensor parallelism cuts a parameter."""

    dim: int
    fused: int | tuple[int, ...] = 1
    """The tensors that lie side by side along `dim`, each cut separately: how many equal ones
    there are, or their relative sizes."""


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
    """Where a block's experts are. Blocks that lack these modules are dense."""

    module: str
    """Called as `(tokens, chosen experts, their weights)`; dimension 0 of each parameter is the
    expert."""
    router: str
    """Returns a tuple that starts with the logits and ends with the chosen experts."""
    count: str = "num_experts"
    """The attribute of `module` that holds the number of experts."""


@dataclass(frozen=True)
class Anatomy:
    """The names of a model's parts, from which every kind of parallelism follows."""

    embedding: str
    blocks: str
    """A `ModuleList`. A block takes the hidden state first, and returns the next one."""
    norm: str
    """The last module before the head."""
    head: str
    attention: str
    """Within a block, as are `mlp`, `splits`, `widths` and `experts`."""
    mlp: str
    positions: tuple[str, ...] = ()
    """Embeddings other than the tokens' that are added before the first block."""
    splits: Mapping[str, Split] = field(default_factory=dict)
    """By parameter name; absent ones are passed over. Empty: no tensor parallelism."""
    widths: tuple[str, ...] = ()
    """Integer attributes that tensor parallelism must divide, along with the weights."""
    experts: Experts | None = None
    lora_targets: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    idle: tuple[str, ...] = ()
    """Modules that `forward` never runs. The first stage keeps them, so that they are exported."""
    stored_buffers: tuple[str, ...] = ()
    """Endings of the buffers that are loaded, saved and exported like weights. Each rank holds
    them whole and in fp32, and they must not change in training."""
    generic: bool = False
    """Whether the model runs as it is, and not through `MicroBatch.attend`. A micro-batch is then
    one document, and data parallelism is the only kind."""


@dataclass(frozen=True)
class KeyMap:
    """How keys on disk differ from the names of the parameters."""

    optional_prefix: str = ""
    """Left out by checkpoints of the model without its head."""
    obsolete: tuple[str, ...] = ()
    """Endings of keys that old checkpoints hold and that are not weights."""
    stacked: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """From the ending of a parameter [experts, rows, columns] to the endings of each expert's
    keys, with `{}` for its number. Several keys are joined by rows."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """From a run of a name's dotted parts to what stands for it on disk. The first that occurs
    applies, after `stacked`."""
    optional_parts: tuple[str, ...] = ()
    """Dotted parts that the keys of some checkpoints have, and those of others do not."""
    unused: tuple[str, ...] = ()
    """Regular expressions for stored weights that the model has no use for. They are reported."""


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
    sigmoid_router: bool = False
    """Whether routers score each expert by a sigmoid, and not all by a softmax."""


@dataclass(frozen=True)
class Init:
    """How a parameter starts when it is not loaded. The draw is the same on every layout."""

    distribution: Literal["normal", "uniform", "constant"]
    value: float
    """The deviation, the bound or the constant."""


class MicroBatch(Protocol):
    """Examples laid end to end, without padding."""

    input_ids: Tensor
    """[1, tokens]"""
    position_ids: Tensor
    """[1, tokens], from 0 in each example."""
    examples: Sequence[Example]
    held: slice
    """Which of the tokens of all context-parallel ranks this one has."""

    @property
    def lengths(self) -> Sequence[int]:
        """Of each run of tokens that attend to each other. It raises if prefixes are shared."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        dropout: float,
        window: int | None = None,
    ) -> Tensor:
        """Causal attention within each example, also across context-parallel ranks.

        Takes [1, heads, tokens, size] and returns [1, tokens, heads, size]. With a `window`, a
        token sees that many at most, itself included.
        """


class ModelFamily(Component):
    """An architecture. It is registered under the `model_type` of its config.json."""

    anatomy: ClassVar[Anatomy]
    keys: ClassVar[KeyMap] = KeyMap()
    tiny: ClassVar[Config] = {}
    """A config that is small enough for tests."""

    @abstractmethod
    def configure(self, stored: Config, overrides: Config, tokenizer: Tokenizer | None) -> Config:
        """Return the whole config as JSON, or raise `UserError` for a wrong override.

        `tokenizer` is given when nothing is stored, to supply the vocabulary's size.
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
        """Run the model up to and including `anatomy.norm`, and return [1, tokens, hidden]."""

    def shortcuts(self, model: nn.Module) -> Shortcuts:
        """Say which faster ways give the same result for a model that `build` made."""
        return Shortcuts()

    def fuse(self, block: nn.Module, kernels: Kernels) -> None:
        """Make further parts of a block use `kernels`. No name or parameter may change."""

    def head(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        """Return the function from what `forward` gives to the logits.

        It gets some of the tokens at a time and, under tensor parallelism, a slice of the
        vocabulary's weights.
        """
        return model.get_submodule(self.anatomy.head)

    def decoder(self, model: nn.Module) -> Callable[[Tensor], Tensor] | None:
        """Return a function with a cache of its own, from new tokens to their hidden states.

        Without one, generation runs the whole sequence again for each token.
        """
        return None

    def reference_logits(self, folder: Path, input_ids: Tensor) -> Tensor | None:
        """Load an exported model with the library that defines it, and run it in fp32."""
        return None


class Adapter(Protocol):
    """What a transform added to a frozen model, to be exported without it."""

    @property
    def merged_config(self) -> Config:
        """The entries of the model's config that merging changes."""

    def save(self, weights: Weights, folder: Path, base: str) -> None:
        """Write the added parameters, out of all `weights`. `base` is where the rest is."""

    def merge(self, weights: Weights) -> Weights:
        """Return the parameters of the plain model that computes the same."""


@runtime_checkable
class TensorParallelModule(Protocol):
    """A module of a transform that needs more of a weight than its own slice."""

    def set_tp_group(self, group: ProcessGroup) -> None:
        """Called once, and only under tensor parallelism."""


class ActivationObserver(Protocol):
    """Runs the model, as it starts, on the first training examples. All ranks call it together."""

    def __call__(
        self, functions: Mapping[str, Callable[[Sequence[Tensor]], _Result]], tokens: int
    ) -> dict[str, _Result]:
        """Give each named module's input to its function, as [tokens, features] by example.

        Whole examples are taken until they have `tokens`. The results must hold no tensor off
        the CPU: every rank gets those of the first.
        """


@dataclass(frozen=True)
class InitContext:
    """What a new run starts from. It is the same on every rank and every layout."""

    weights: Weights
    seed: int
    observe: ActivationObserver


@dataclass
class ModelSpec:
    """A model on the meta device, and the rules by which it is sharded, filled and exported."""

    family: ModelFamily
    config: Config
    module: nn.Module
    source: str | None
    """The pretrained model that it starts from."""
    splits: dict[str, Split]
    """By full parameter name."""
    added: dict[str, Init | LazyTensor] = field(default_factory=dict)
    """The starting values of the parameters that transforms added. Frozen or not, these are
    held in fp32 and stored in checkpoints."""
    with_dropout: set[str] = field(default_factory=set)
    """Modules that run in training mode even when the model's own dropout is off."""
    adapter: Adapter | None = None
    initializers: list[Callable[[InitContext], Weights]] = field(default_factory=list)
    """Each returns other starting values for some added, trainable or `rewritten` parameters. They
    are called in order, and never for a run that resumes."""
    lr_factors: dict[str, float] = field(default_factory=dict)
    """Multiples of the learning rate, by parameter name."""
    disable_adapter: Callable[[nn.Module], AbstractContextManager[None]] | None = None
    """Within this, a copy of `module` computes what it did when the run started."""
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    codecs: dict[str, Codec] = field(default_factory=dict)
    """Frozen parameters that the ranks hold as bytes. `module` and all `Weights` keep their plain
    shapes, and their modules must compute with either form."""
    rewritten: set[str] = field(default_factory=set)
    """Frozen parameters to which a starter gives other values. Checkpoints store them, and an
    adapter's export ships its base."""


class Transform(Choice):
    """A rewrite of the model, such as LoRA."""

    enable: bool = True

    @abstractmethod
    def build(self, spec: ModelSpec) -> None:
        """Change `spec` in place. The parameters that it already has keep their names."""
