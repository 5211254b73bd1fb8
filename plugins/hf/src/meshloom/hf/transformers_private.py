"""Every use that this package makes of transformers' private API. Each has a test."""

from collections.abc import Iterator
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from meshloom.core import api


def ignored_keys(model: Any) -> tuple[str, ...]:
    """Regular expressions for the stored tensors that transformers itself passes over."""
    return tuple(sorted(model._keys_to_ignore_on_load_unexpected or ()))


def stored_forms(model: Any) -> Iterator[tuple[str, str, int | None]]:
    """For each tensor that transformers saves of a model on the meta device: its key, the name
    that it is loaded into and, if it is one expert's, its place among that expert's tensors."""
    state = model.state_dict()
    steps = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    for key in loading.revert_weight_conversion(model, dict(state)):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if pattern is None:
            yield key, name if name in state else key, None
            continue
        converter = next(step for step in converters if pattern in step.source_patterns)
        if not _stacks_experts(converter.operations):
            raise api.UserError(f"transformers rearranges the values of {key} as it loads them")
        yield key, name, converter.source_patterns.index(pattern)


def _stacks_experts(operations: list[Any]) -> bool:
    found = [(type(operation), getattr(operation, "dim", None)) for operation in operations]
    stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
    return found in (stacking[:1], stacking)
