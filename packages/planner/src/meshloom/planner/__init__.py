"""Cost model, pipeline simulator and balancer, and layout search. Never imports torch.

Names load on first use, so that the command line starts quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshloom.planner.balancing.layer_file import read_layers as read_layers
    from meshloom.planner.balancing.solver import balance as balance
    from meshloom.planner.balancing.solver import score as score
    from meshloom.planner.cost.cluster import read_cluster as read_cluster
    from meshloom.planner.cost.configs import read_model as read_model
    from meshloom.planner.cost.estimate import estimate as estimate
    from meshloom.planner.cost.job import Job as Job
    from meshloom.planner.cost.job import Layout as Layout
    from meshloom.planner.cost.job import LoraSpec as LoraSpec
    from meshloom.planner.errors import PlanError as PlanError
    from meshloom.planner.pipeline.schedules import Schedule as Schedule
    from meshloom.planner.pipeline.simulator import Cell as Cell
    from meshloom.planner.pipeline.simulator import simulate as simulate
    from meshloom.planner.plan import Plan as Plan
    from meshloom.planner.plots import draw as draw
    from meshloom.planner.runs import estimate_runs as estimate_runs
    from meshloom.planner.searching.ranking import search as search

_HOMES = {
    "Cell": "pipeline.simulator",
    "Job": "cost.job",
    "Layout": "cost.job",
    "LoraSpec": "cost.job",
    "Plan": "plan",
    "PlanError": "errors",
    "Schedule": "pipeline.schedules",
    "balance": "balancing.solver",
    "draw": "plots",
    "estimate": "cost.estimate",
    "estimate_runs": "runs",
    "read_cluster": "cost.cluster",
    "read_layers": "balancing.layer_file",
    "read_model": "cost.configs",
    "score": "balancing.solver",
    "search": "searching.ranking",
    "simulate": "pipeline.simulator",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
