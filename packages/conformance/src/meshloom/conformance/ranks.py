"""Run a function on real ranks."""

import importlib.util
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

from meshloom.core import api

T = TypeVar("T")

# What a training rank would otherwise import for itself. Any that is not installed is passed over.
_SLOW_TO_IMPORT = (
    "meshloom.data.plugin.adapters",
    "meshloom.data.plugin.source",
    "meshloom.lora.transform",
    "meshloom.planner.plan",
    "meshloom.planner.plugin",
    "meshloom.planner.recipes",
    "pyarrow",
    "torch._dynamo",
    "transformers.models.auto.tokenization_auto",
    "transformers.tokenization_utils_tokenizers",
)


def preload(modules: Sequence[str]) -> None:
    """Have ranks start with `modules` imported. Only the first call in a process counts."""
    api.workbench().preload([*_SLOW_TO_IMPORT, *modules])


def run_on_ranks(
    count: int,
    function: Callable[..., T],
    *arguments: Any,
    accelerator: str = "cpu",
    timeout: float = 120,
) -> list[T]:
    """Call `function(device, *arguments)` on `count` fresh ranks, and return the results by rank.

    The ranks share the default process group, on this host's loopback. If one raises, or they
    take more than `timeout` seconds, all are ended and `api.RunError` is raised here.
    """
    name, module = function.__qualname__, sys.modules.get(function.__module__)
    if "<" in name:
        raise api.UserError(f"Ranks cannot import {name}. Define it at the top of a module.")
    preload([])
    file = getattr(module, "__file__", None)
    call = _Call(function.__module__, file, name, pickle.dumps(arguments))
    results = api.workbench().run_on_ranks(count, accelerator, timeout, call)
    return [pickle.loads(result) for result in results]


@dataclass(frozen=True)
class _Call:
    """Values travel as plain pickles: multiprocessing would share the memory of a tensor."""

    module: str
    file: str | None
    name: str
    arguments: bytes

    def __call__(self, device: Any) -> bytes:
        function = attrgetter(self.name)(self._import())
        return pickle.dumps(function(device, *pickle.loads(self.arguments)))

    def _import(self) -> Any:
        try:
            return importlib.import_module(self.module)
        except ModuleNotFoundError:
            # pytest gives test files names under which they cannot be imported.
            spec = importlib.util.spec_from_file_location(self.module, self.file)
            assert spec
            assert spec.loader
            module = sys.modules[self.module] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
