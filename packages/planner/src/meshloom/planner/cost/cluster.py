"""Clusters: a YAML file, the name of a preset, or a card's memory and rate."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from meshloom.planner.cost.job import Precision
from meshloom.planner.cost.rates import Rates
from meshloom.planner.errors import PlanError, unknown
from meshloom.planner.files import check_version, read_mapping, validate

GIB = 1 << 30
MAX_DEVICES = 1 << 20
_PRESETS = Path(__file__).parent.parent / "presets"
_CARD_FIGURE = re.compile(r"(\d+(?:\.\d+)?)(gi?b|tflops|gb/s)")
_ANY_CARD = "give a card's memory and its dense bf16 rate, as in 24gb,165tflops"
_Positive = Annotated[float, Field(gt=0)]
_Amount = Annotated[float, Field(ge=0)]
_Devices = Annotated[int, Field(gt=0, le=MAX_DEVICES)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Link(_Strict):
    """The bandwidth and latency of a connection between devices."""

    gb_per_s: _Positive
    """What one device can send, in one direction."""
    latency_us: _Amount


class Cluster(_Strict):
    """The hardware: identical devices in identical nodes. Make one with `read_cluster`."""

    version: Literal[1] = 1
    name: str = "cluster"
    kind: Literal["accelerator", "cpu"] = "accelerator"
    devices: _Devices
    devices_per_node: _Devices
    memory_gib: _Positive
    reserved_gib: _Amount = 0.0
    """What tensors cannot use: the runtime, communication buffers and fragmentation."""
    tflops: dict[Literal["fp32", "bf16", "fp8"], _Positive] = Field(min_length=1)
    """Dense peak by number format; `bf16` stands for fp16 too."""
    half_precision: Literal["bf16", "fp16"] = "bf16"
    """`fp16` for a device that has its `bf16` rate in that format alone."""
    memory_gb_per_s: _Positive
    within_node: Link
    between_nodes: Link
    ring_kernels: bool = True
    """Whether ring attention has fused kernels here. If not, it serves only where Ulysses can't."""
    price_per_device_hour: _Amount | None = None
    rates: dict[str, _Positive] = Field(default_factory=dict)
    """Measured values for fields of `Rates`, which replace the built-in ones."""
    sources: list[str] = Field(default_factory=list)

    @property
    def usable_bytes(self) -> float:
        return (self.memory_gib - self.reserved_gib) * GIB

    @property
    def usual_precision(self) -> Precision:
        """What `train.precision: auto` means here."""
        if "bf16" not in self.tflops:
            return "fp32"
        return "bf16-mixed" if self.half_precision == "bf16" else "16-mixed"

    def rate_of(self, precision: Precision) -> Literal["fp32", "bf16"]:
        """The key of `tflops` for a precision's products. A device without bf16 emulates it."""
        is_emulated = precision.startswith("bf16") and self.half_precision == "fp16"
        return "fp32" if precision == "fp32" or is_emulated else "bf16"

    def peak_flops(self, number_format: Literal["fp32", "bf16", "fp8"]) -> float:
        if number_format not in self.tflops:
            raise PlanError(
                f"The cluster {self.name!r} has no `tflops.{number_format}`. Add it to the "
                "cluster's file, or choose another precision."
            )
        return self.tflops[number_format] * 1e12


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def read_cluster(source: str | Path | Mapping[str, Any], devices: int | None = None) -> Cluster:
    """Read a cluster file or its content, or take a preset such as `h100` or `h100:64`.

    `24gb,165tflops` is a card of that memory and bf16 rate; `,1008gb/s` adds its bandwidth.
    A file may name a `preset` and give only what differs. `devices` replaces the count.
    """
    if isinstance(source, Mapping):
        data, where = dict(source), "The cluster"
    # Unlike Path.is_file, isfile answers for text that is too long to be a file name.
    elif os.path.isfile(source) or str(source).endswith((".yaml", ".yml", ".json")):  # noqa: PTH113
        data, where = read_mapping(source), str(source)
    else:
        name, colon, count = str(source).partition(":")
        data, where = _card(name) or {"preset": name}, str(source)
        if colon and devices is None:
            devices = validate(_Devices, count, f"{where}, devices")
    check_version(data, 1, where)
    if "preset" in data:
        base = _preset(str(data.pop("preset")))
        nested = [k for k in data if isinstance(data[k], dict) and isinstance(base.get(k), dict)]
        data = base | data | {key: base[key] | data[key] for key in nested}
    cluster = validate(Cluster, data, where)
    if devices is not None:
        cluster = _resized(cluster, validate(_Devices, devices, f"{where}, devices"))
    for name in cluster.rates:
        if name not in Rates._fields:
            raise unknown(f"rate in {where}:", name, Rates._fields)
    if cluster.usable_bytes <= 0:
        raise PlanError(f"{where}: reserved_gib must be less than memory_gib.")
    return cluster


def cluster_like(
    device: str, devices: int, per_node: int, memory_gib: float, cores: int | None
) -> Cluster:
    """Describe the devices at hand by the preset that their name suggests, with their own memory.

    With `cores`, they are ranks that divide each node's processor and memory.
    """
    # A number may not run on: an L40 is no L4.
    patterns = {name: name.replace("-", r"\W*") + r"(?!(?<=\d)\d)" for name in preset_names()}
    known = (name for name, pattern in patterns.items() if re.search(pattern, device.lower()))
    preset = read_cluster("cpu" if cores else next(known, "a100"))
    memory = memory_gib / (per_node if cores else 1)
    speed = max(1, cores // per_node) if cores else 1
    changes = {
        "devices": devices,
        "devices_per_node": per_node,
        "memory_gib": memory,
        "reserved_gib": _usual_reserve(memory),
        "tflops": {key: value * speed for key, value in preset.tflops.items()},
    }
    return preset.model_copy(update=changes)


def _resized(cluster: Cluster, devices: int) -> Cluster:
    """More ranks on one host's processor each get less of it."""
    if cluster.kind != "cpu" or cluster.devices > cluster.devices_per_node:
        return cluster.model_copy(update={"devices": devices})
    share = cluster.devices / devices
    changes = {
        "devices": devices,
        "devices_per_node": devices,
        "memory_gib": cluster.memory_gib * share,
        "reserved_gib": min(cluster.reserved_gib, cluster.memory_gib * share / 3),
        "tflops": {key: value * share for key, value in cluster.tflops.items()},
    }
    return cluster.model_copy(update=changes)


def _usual_reserve(memory_gib: float) -> float:
    return min(1.0, memory_gib / 4) + memory_gib / 20


def _card(text: str) -> dict[str, Any] | None:
    """The cluster that `24gb,165tflops` means, or None for text that has no such figure."""
    found = [_CARD_FIGURE.fullmatch(word) for word in text.lower().replace(" ", "").split(",")]
    if not any(found):
        return None
    figures = {x[2].replace("gib", "gb"): float(x[1]) for x in found if x}
    if len(figures) < len(found) or not {"gb", "tflops"} <= figures.keys():
        raise PlanError(
            f"Cannot read the cluster {text!r}: {_ANY_CARD}. The memory's bandwidth may follow, "
            "and a number of cards: 24gb,165tflops,1008gb/s:2."
        )
    memory, rate = figures["gb"], figures["tflops"]
    bandwidth = "" if "gb/s" in figures else "5 GB/s of memory bandwidth for each TFLOP/s, "
    return {
        "name": f"{memory:g} GB card",
        "devices": 1,
        "devices_per_node": 8,
        "memory_gib": memory,
        "reserved_gib": _usual_reserve(memory),
        "tflops": {"fp32": rate / 4, "bf16": rate},
        "memory_gb_per_s": figures.get("gb/s", 5 * rate),
        "within_node": {"gb_per_s": 16, "latency_us": 10},
        "between_nodes": {"gb_per_s": 1.25, "latency_us": 100},
        "sources": [
            f"as given: {text}",
            f"assumed: {bandwidth}fp32 at a quarter of the rate, PCIe 4.0, 10 Gb/s Ethernet",
        ],
    }


@cache
def _preset(text: str) -> dict[str, Any]:
    """`RTX 4090`, `rtx4090` and `4090` all name `rtx-4090`, and `A100 80GB` names `a100`."""

    def bare(name: str) -> str:
        return re.sub(r"[ _-]", "", name.lower()).removeprefix("rtx")

    for name in preset_names():
        if bare(name) == bare(text):
            return read_mapping(_PRESETS / f"{name}.yaml")
    if sized := re.fullmatch(r"(.+?)[ _-]+(\d+) ?gi?b?", text.lower()):
        preset = _preset(sized[1])
        # Cards are sold by a size that ECC and the driver take up to a tenth of.
        if 0.9 <= preset["memory_gib"] / max(int(sized[2]), 1) <= 1.01:
            return preset
        raise PlanError(
            f"The preset {preset['name']} has {preset['memory_gib']:g} GiB, and not {sized[2]}. "
            f"Instead, {_ANY_CARD}."
        )
    refusal = unknown("cluster", text.lower(), preset_names())
    raise PlanError(f"{refusal} Or {_ANY_CARD}, or a YAML file's path.")
