"""Tell other tools' configs by their keys."""

from collections.abc import Mapping
from typing import Any, Literal

Tool = Literal["Axolotl", "LLaMA-Factory", "LLaMA-Factory v1", "TRL", "DeepSpeed"]

_SIGNS: dict[Tool, set[str]] = {
    "Axolotl": {"base_model"},
    "LLaMA-Factory v1": {"train_dataset"},
    "LLaMA-Factory": {"stage", "finetuning_type", "template", "dataset", "cutoff_len"},
    "TRL": {"model_name_or_path", "dataset_name", "per_device_train_batch_size"},
    "DeepSpeed": {
        "zero_optimization",
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_clipping",
    },
}


def tool_of(values: Mapping[str, Any]) -> Tool | None:
    """The first tool of which `values` have a key. No recipe has any of these keys."""
    if isinstance(values.get("model"), dict) or "data" in values:
        return None  # a recipe with a stray key
    return next((tool for tool, signs in _SIGNS.items() if signs & values.keys()), None)
