"""Refuse a config whose counts no real model has, before any code loops over them."""

import re
from collections.abc import Iterator

from meshloom.core import api

_LAYERS = re.compile(r"(\w+_)?(n|num)_(\w+_)?(layers?|blocks|stages)|(\w+coder_)?layers|depths?")
_EXPERTS = re.compile(r"(\w+_)?(n|num)_(\w+_)?experts?")
# The first pattern that matches a key counts. Each limit is far above every published model.
_LIMITS = {
    _LAYERS: 1 << 10,
    _EXPERTS: 1 << 14,
    re.compile(r"(\w+_)?heads?|(\w+_)?head_(dim|size)|image_size|num_codebooks"): 1 << 16,
    re.compile(r"\w*vocab_size\w*"): 1 << 26,
    re.compile(r"\w*(hidden|intermediate)_size\w*|n_embd|n_inner|d_model|\w+_(dim|rank)"): 1 << 22,
    re.compile(r"max_position_embeddings|n_positions|n_ctx|max_seq_len"): 1 << 31,
}
_MAX_EXPERTS_IN_ALL = 1 << 18
_MAX_NESTING = 16


def check_limits(*configs: api.Config) -> None:
    """Check a model's config, or the parts from which one will be made."""
    counts = [count for config in configs for count in _counts(config, ())]
    for path, value in counts:
        limit = next((n for key, n in _LIMITS.items() if key.fullmatch(path[-1][:100])), value)
        if value > limit:
            raise api.UserError(
                f"The model's config has {'.'.join(path)}={value}, above the limit of {limit:,}. "
                "Correct it in config.json or model.config."
            )
    layers, experts = (
        max((value for path, value in counts if key.fullmatch(path[-1][:100])), default=0)
        for key in (_LAYERS, _EXPERTS)
    )
    if layers * experts > _MAX_EXPERTS_IN_ALL:
        raise api.UserError(
            f"The model's config has {layers} layers of {experts} experts, above the limit of "
            f"{_MAX_EXPERTS_IN_ALL:,} experts in all. Correct it in config.json or model.config."
        )


def _counts(config: api.Config, within: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], float]]:
    if len(within) > _MAX_NESTING:
        raise api.UserError(f"The model's config is nested more than {_MAX_NESTING} levels deep.")
    for key, value in config.items():
        path = (*within, str(key))
        if isinstance(value, dict):
            yield from _counts(value, path)
        for entry in value if isinstance(value, list) else [value]:
            if isinstance(entry, int | float):
                yield path, entry
