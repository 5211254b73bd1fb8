"""The meshloom trainer. Each command of the CLI is one of these functions.

They are imported on first use, so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshloom.core.calibrate import measure_cluster as measure_cluster
    from meshloom.core.doctor import diagnose as diagnose
    from meshloom.core.recipe.json_schema import recipe_schema as recipe_schema
    from meshloom.core.recipe.loading import load_recipe as load_recipe
    from meshloom.core.recipe.loading import parse_recipe as parse_recipe
    from meshloom.core.recipe.schema import Recipe as Recipe
    from meshloom.core.recipe.starter import init_recipe as init_recipe
    from meshloom.core.registry import installed_plugins as installed_plugins
    from meshloom.core.reporting import report as report
    from meshloom.core.run.checkpoints import convert_checkpoint as convert_checkpoint
    from meshloom.core.run.checkpoints import inspect_checkpoint as inspect_checkpoint
    from meshloom.core.run.checkpoints import verify_checkpoints as verify_checkpoints
    from meshloom.core.run.dry_run import dry_run as dry_run
    from meshloom.core.run.evaluating import evaluate as evaluate
    from meshloom.core.run.exporting import export as export
    from meshloom.core.run.generating import Conversation as Conversation
    from meshloom.core.run.generating import generate as generate
    from meshloom.core.run.summary import summary as summary
    from meshloom.core.run.training import TrainResult as TrainResult
    from meshloom.core.run.training import train as train
    from meshloom.core.scaffold import new_plugin as new_plugin

_HOMES = {
    "Conversation": "run.generating",
    "Recipe": "recipe.schema",
    "TrainResult": "run.training",
    "convert_checkpoint": "run.checkpoints",
    "diagnose": "doctor",
    "dry_run": "run.dry_run",
    "evaluate": "run.evaluating",
    "export": "run.exporting",
    "generate": "run.generating",
    "init_recipe": "recipe.starter",
    "inspect_checkpoint": "run.checkpoints",
    "installed_plugins": "registry",
    "load_recipe": "recipe.loading",
    "measure_cluster": "calibrate",
    "new_plugin": "scaffold",
    "parse_recipe": "recipe.loading",
    "recipe_schema": "recipe.json_schema",
    "report": "reporting",
    "summary": "run.summary",
    "train": "run.training",
    "verify_checkpoints": "run.checkpoints",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
