"""The meshloom trainer. Each command of the CLI is one of these functions.

They are imported on first use, so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshloom.core.recipe.json_schema import recipe_schema as recipe_schema
    from meshloom.core.recipe.loading import load_recipe as load_recipe
    from meshloom.core.recipe.loading import parse_recipe as parse_recipe
    from meshloom.core.recipe.registry import installed_plugins as installed_plugins
    from meshloom.core.recipe.schema import Recipe as Recipe
    from meshloom.core.recipe.starter import init_recipe as init_recipe
    from meshloom.core.workflows.calibrate import measure_cluster as measure_cluster
    from meshloom.core.workflows.checkpoints import convert_checkpoint as convert_checkpoint
    from meshloom.core.workflows.checkpoints import inspect_checkpoint as inspect_checkpoint
    from meshloom.core.workflows.checkpoints import verify_checkpoints as verify_checkpoints
    from meshloom.core.workflows.doctor import diagnose as diagnose
    from meshloom.core.workflows.dry_run import dry_run as dry_run
    from meshloom.core.workflows.evaluate import evaluate as evaluate
    from meshloom.core.workflows.export import export as export
    from meshloom.core.workflows.generate import Conversation as Conversation
    from meshloom.core.workflows.generate import generate as generate
    from meshloom.core.workflows.report import report as report
    from meshloom.core.workflows.scaffold import new_plugin as new_plugin
    from meshloom.core.workflows.summary import summary as summary
    from meshloom.core.workflows.train import TrainResult as TrainResult
    from meshloom.core.workflows.train import train as train

_HOMES = {
    "Conversation": "workflows.generate",
    "Recipe": "recipe.schema",
    "TrainResult": "workflows.train",
    "convert_checkpoint": "workflows.checkpoints",
    "diagnose": "workflows.doctor",
    "dry_run": "workflows.dry_run",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "generate": "workflows.generate",
    "init_recipe": "recipe.starter",
    "inspect_checkpoint": "workflows.checkpoints",
    "installed_plugins": "recipe.registry",
    "load_recipe": "recipe.loading",
    "measure_cluster": "workflows.calibrate",
    "new_plugin": "workflows.scaffold",
    "parse_recipe": "recipe.loading",
    "recipe_schema": "recipe.json_schema",
    "report": "workflows.report",
    "summary": "workflows.summary",
    "train": "workflows.train",
    "verify_checkpoints": "workflows.checkpoints",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
