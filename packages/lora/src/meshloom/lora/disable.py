"""Run a model as if it had no adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from meshloom.lora.layers import LoraEmbedding, LoraLinear


@contextmanager
def adapter_disabled(model: nn.Module) -> Iterator[None]:
    """Set every scale to zero within the block. That also drops an offset, such as PiSSA's."""
    scales: list[tuple[dict[str, Any], str]] = []
    for module in model.modules():
        if isinstance(module, LoraLinear | LoraEmbedding):
            scales.append((vars(module), "scale"))
        of_experts = vars(module).get("lora_scales", {})
        scales += [(of_experts, name) for name in of_experts]
    before = [holder[name] for holder, name in scales]
    try:
        for holder, name in scales:
            holder[name] = 0.0
        yield
    finally:
        for (holder, name), scale in zip(scales, before, strict=True):
            holder[name] = scale
