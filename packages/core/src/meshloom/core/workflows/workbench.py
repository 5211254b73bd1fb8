"""The trainer's parts, as the conformance kit drives them."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshloom.core import api
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.distributed import launcher
from meshloom.core.distributed.context import init_distributed
from meshloom.core.distributed.meshes import Meshes
from meshloom.core.distributed.parallel_dims import ParallelDims
from meshloom.core.distributed.rank_info import RankInfo, choose_accelerator
from meshloom.core.model.published import published
from meshloom.core.recipe import registry
from meshloom.core.recipe.loading import parse_recipe, with_overrides
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup import inference
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.setup.trained_model import find_checkpoint
from meshloom.core.utils.console import errors_only
from meshloom.core.workflows import export as exporting, train as training

_KINDS: dict[str, registry.Kind[Any]] = {kind.name: kind for kind in registry.KINDS}


class CoreWorkbench:
    """Implements `api.Workbench`."""

    def plugin_names(self, kind: str) -> list[str]:
        return _KINDS[kind].names()

    def load_plugin(self, kind: str, name: str) -> Any:
        return _KINDS[kind].load(name)

    def recipe(self, values: Mapping[str, Any], overrides: Sequence[str]) -> Recipe:
        return parse_recipe(with_overrides(values, overrides))

    def spec(self, recipe: Recipe) -> api.ModelSpec:
        with errors_only():
            return set_up_run(recipe, 1).spec

    def store(self, spec: api.ModelSpec, tensors: Mapping[str, Tensor], folder: Path) -> None:
        lazy = {name: api.Computed(tuple(t.shape), t.__getitem__) for name, t in tensors.items()}
        folder.mkdir()
        limit = exporting.parse_size(api.DEFAULT_SHARD_SIZE)
        model = published(spec, spec.config, {}, lazy)
        exporting.write_model(model, folder, "float32", limit)

    def pack(self, examples: Sequence[api.Example]) -> api.MicroBatch:
        return PackedBatch(examples, Meshes(ParallelDims(), 0, "cpu"), torch.device("cpu"))

    def logits(self, source: str) -> Callable[[Tensor], Tensor]:
        with errors_only():
            return inference.load_source(source, exact=True).logits

    def checkpoint_tensors(self, location: Path, prefix: str) -> api.Weights:
        return find_checkpoint(str(location)).tensors(prefix)

    def train(self, recipe: Recipe) -> None:
        with errors_only():
            training.train(recipe)

    def train_on_ranks(self, count: int, recipes: Sequence[Recipe]) -> list[str | None]:
        errors: list[str | None] = []
        while waiting := recipes[len(errors) :]:
            with tempfile.TemporaryDirectory(prefix="meshloom-") as folder, errors_only():
                finished = str(Path(folder, "finished"))
                try:
                    launcher.run_ranks(count, _train_each, waiting, finished)
                    errors += [None] * len(waiting)
                except (api.UserError, api.RunError) as error:
                    # A failure ends the ranks, so the recipes after it get new ones.
                    done = min(dist.FileStore(finished, -1).add("count", 0), len(waiting) - 1)
                    errors += [None] * done + [str(error)]
        return errors

    def preload(self, modules: Sequence[str]) -> None:
        launcher.preload([__name__, "meshloom.core.model.pipeline", *modules])

    def run_on_ranks(
        self, count: int, accelerator: str, timeout: float, function: Callable[..., Any]
    ) -> list[Any]:
        name, _ = choose_accelerator(accelerator, count)
        return launcher.run_ranks(count, _connected, name, timeout, function)


def _train_each(rank_info: RankInfo, recipes: Sequence[Recipe], finished: str) -> None:
    store = dist.FileStore(finished, -1)
    for index, recipe in enumerate(recipes):
        fresh = dataclasses.replace(rank_info, store_file=f"{rank_info.store_file}-{index}")
        training._train(fresh, recipe)
        # The main rank exports alone. The others wait, or their next failure would be this one's.
        if rank_info.rank == 0:
            store.add("count", 1)
            store.set(str(index), "")
        store.wait([str(index)])


def _connected(rank_info: RankInfo, name: str, timeout: float, function: Callable[..., Any]) -> Any:
    _, accelerator = choose_accelerator(name, rank_info.local_world_size)
    with init_distributed(rank_info, accelerator, timeout, needs_group=True) as ranks:
        return function(ranks.device)
