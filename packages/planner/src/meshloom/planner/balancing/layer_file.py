"""The layer files of SAPP-PPB, the pipeline balancer of MindSpore."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from meshloom.planner.balancing.problem import BalancingProblem, Layer, Option
from meshloom.planner.errors import PlanError
from meshloom.planner.files import read_mapping, validate
from meshloom.planner.pipeline.schedules import Schedule
from meshloom.planner.pipeline.simulator import Cell

_Amount = Annotated[float, Field(ge=0, le=1e15, allow_inf_nan=False)]

# Per kind: its memory field, the prefix of its `_time` and `_coef` fields, the default coefficient.
_FIELDS = {
    "NONE": ("memory_activation", "backward", 0.0),
    "SLCT": ("memory_select_rec", "select_rec", 0.04),
    "COMM": ("memory_select_comm", "select_comm", 0.125),
    "BOTH": ("memory_both_comm_select", "both_comm_select", 0.165),
    "FULL": ("memory_recompute", "recompute", 0.5),
}
_OPTIONAL = [
    name
    for memory, prefix, _ in _FIELDS.values()
    for name in (memory, f"{prefix}_time", f"{prefix}_coef")
]


class _LayerEntry(BaseModel):
    name: str
    type: Literal["HEAD", "BODY", "TAIL"]
    nb_layer: int = Field(ge=0)
    time: _Amount
    memory_parameter: _Amount


def read_layers(
    source: str | Path | Mapping[str, Any], schedule: Schedule, memory_mb: float
) -> BalancingProblem:
    """Return the problem that a layer file, or its parsed content, poses under a schedule."""
    data = source if isinstance(source, Mapping) else read_mapping(source)
    where = "The layer file" if isinstance(source, Mapping) else str(source)
    entries = data.get("layers_description")
    if not isinstance(entries, list):
        raise PlanError(f"{where} needs `layers_description`, a list of layers.")
    groups: dict[str, list[Layer]] = {"HEAD": [], "BODY": [], "TAIL": []}
    for index, raw in enumerate(entries):
        role, layer = _layer(raw, f"{where}, layers_description[{index}]")
        if layer.count:
            groups[role].append(layer)
    names = [layer.name for layer in groups["BODY"]]
    if not names:
        raise PlanError(f"{where} has no layer of type BODY, so there is nothing to place.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise PlanError(f"{where} has two BODY layers named {repeated[0]!r}. Rename one.")
    head, tail = _total(groups["HEAD"]), _total(groups["TAIL"])
    return BalancingProblem(schedule, tuple(groups["BODY"]), head, tail, memory_mb)


def _layer(raw: Any, where: str) -> tuple[str, Layer]:
    entry = validate(_LayerEntry, raw, where)
    given = {name: raw[name] for name in _OPTIONAL if raw.get(name) is not None}
    extra = validate(dict[str, _Amount], given, where)
    if entry.type != "BODY":
        extra.setdefault("memory_activation", 0.0)
    options = {}
    for kind, (memory, prefix, default) in _FIELDS.items():
        if memory in extra:
            backward = 2 * entry.time * (1 + extra.get(f"{prefix}_coef", default))
            options[kind] = Option(extra.get(f"{prefix}_time", backward), extra[memory])
    if not options:
        raise PlanError(f"{where}: {entry.name!r} needs `memory_activation`, in MB.")
    # The file does not say how backward divides; the weight gradient costs about one forward.
    weight = min(entry.time, min(options.values()).backward / 2)
    layer = Layer(entry.name, entry.nb_layer, entry.time, entry.memory_parameter, options, weight)
    return entry.type, layer


def _total(layers: list[Layer]) -> Cell:
    total = np.zeros(len(Cell._fields))
    for layer in layers:
        total += layer.count * np.array(layer.cell("NONE"))
    return Cell(*total.tolist())
