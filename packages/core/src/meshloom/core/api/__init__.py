"""The contracts between core and its plugins. Importing this does not import torch.

The names in `__all__` are public, and the manual shows each of them. Those imported with `as` are
for meshloom's own packages, which are released together, and may change in any release.
"""

from meshloom.core.api.autograd import (
    AutogradFeature as AutogradFeature,
    AutogradFunction,
    Draw,
    refuse_double_backward,
)
from meshloom.core.api.callbacks import Callback, Listener, LiveModel, Request, RunView
from meshloom.core.api.checking import (
    Checker,
    Outcome,
    Workbench as Workbench,
    workbench as workbench,
)
from meshloom.core.api.codec import Codec as Codec
from meshloom.core.api.component import (
    API_VERSION,
    Choice as Choice,
    Command,
    Component as Component,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
)
from meshloom.core.api.data import (
    IGNORE,
    ChatTokenizer as ChatTokenizer,
    DataContext,
    DataSource,
    Example,
    Examples,
    Image,
    ImageTokens,
    PreparedData,
    Tokenizer,
    images_of as images_of,
)
from meshloom.core.api.errors import RunError, UserError, did_you_mean, listing
from meshloom.core.api.kernels import (
    Groups as Groups,
    Kernel as Kernel,
    KernelTable as KernelTable,
    PackedSequences as PackedSequences,
)
from meshloom.core.api.model import (
    Anatomy,
    Config,
    Dimensions,
    Experts,
    Init,
    KeyMap,
    MicroBatch,
    ModelFamily,
    Split,
    columns,
    rows,
)
from meshloom.core.api.planner import Forecast, Machine, Planner, Planning, Workload
from meshloom.core.api.services import (
    by_parameter as by_parameter,
    count_rows as count_rows,
    data_context as data_context,
    load_recipe as load_recipe,
    load_tokenizer,
    open_model as open_model,
    verified as verified,
)
from meshloom.core.api.serving import ServedModel, ServingFormat
from meshloom.core.api.shortcuts import Factored as Factored, Factors as Factors, Kernels, Shortcuts
from meshloom.core.api.training import (
    Accelerator,
    Loss,
    Objective,
    Optimizer,
    ParamShard,
    Predictions,
    Purpose as Purpose,
)
from meshloom.core.api.transforms import (
    ActivationObserver as ActivationObserver,
    Adapter as Adapter,
    InitContext as InitContext,
    ModelSpec,
    NamedWeights as NamedWeights,
    RunStart,
    TensorParallelModule as TensorParallelModule,
    Transform,
)
from meshloom.core.api.vision import Tower, VisionFamily
from meshloom.core.api.weights import (
    DEFAULT_SHARD_SIZE as DEFAULT_SHARD_SIZE,
    BlockQuantized as BlockQuantized,
    Box,
    CheckpointFormat,
    Computed as Computed,
    ExportDtype as ExportDtype,
    LazyTensor,
    ModelExport as ModelExport,
    StoredModel,
    StoredTraining,
    StoredWeights,
    Weights,
)

__all__ = [
    "API_VERSION",
    "IGNORE",
    "Accelerator",
    "Anatomy",
    "AutogradFunction",
    "Box",
    "Callback",
    "Checker",
    "CheckpointFormat",
    "Command",
    "Config",
    "Count",
    "DataContext",
    "DataSource",
    "Dimensions",
    "Draw",
    "Example",
    "Examples",
    "Experts",
    "Forecast",
    "Fraction",
    "Image",
    "ImageTokens",
    "Init",
    "Kernels",
    "KeyMap",
    "LazyTensor",
    "Listener",
    "LiveModel",
    "Loss",
    "Machine",
    "MicroBatch",
    "ModelFamily",
    "ModelSpec",
    "Natural",
    "NonNegative",
    "Objective",
    "Optimizer",
    "Outcome",
    "ParamShard",
    "Planner",
    "Planning",
    "Positive",
    "Predictions",
    "PreparedData",
    "Request",
    "RunError",
    "RunStart",
    "RunView",
    "Section",
    "ServedModel",
    "ServingFormat",
    "Shortcuts",
    "Split",
    "StoredModel",
    "StoredTraining",
    "StoredWeights",
    "Tokenizer",
    "Tower",
    "Transform",
    "UserError",
    "VisionFamily",
    "Weights",
    "Workload",
    "columns",
    "did_you_mean",
    "listing",
    "load_tokenizer",
    "refuse_double_backward",
    "rows",
]
