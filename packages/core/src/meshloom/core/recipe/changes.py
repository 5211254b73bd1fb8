"""Which differences between two recipes matter to a run."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import xxhash

from meshloom.core.api import Choice, UserError
from meshloom.core.recipe.schema import Recipe

FREE_ON_RESUME = (
    "train.steps",
    "train.epochs",
    "train.micro_batch_tokens",
    "train.recompute",
    "train.compile",
    "train.fuse",
    "train.profile",
    "train.share_prefixes",
    "train.accelerator",
    "train.cluster",
    "train.eval_every",
    "train.skip_non_finite",
    "train.fast_dev_run",
    "parallel",
    "checkpoint",
    "callbacks",
    "output",
)
"""Keys that change no step's result. Components add theirs with `free_on_resume`."""

# These may move: the weights' identity and the data's fingerprint are checked in their place.
_LOCATIONS = ("model.source", "model.tokenizer")


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _flatten(child, f"{path}.{key}" if path else str(key))
    elif value is not None:
        yield path, value


def _under(key: str, prefixes: list[str]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def _free(recipe: Recipe) -> list[str]:
    chosen = [(name, value) for name, value in recipe if isinstance(value, Choice)]
    return [*FREE_ON_RESUME, *(f"{n}.{key}" for n, c in chosen for key in c.free_on_resume)]


def _chosen(recipe: Recipe) -> dict[str, Any]:
    """The keys that are not at their defaults, so that a release with more keys has the same."""
    return dict(_flatten(recipe.model_dump(mode="json", by_alias=True, exclude_defaults=True)))


def _is_newer(key: str, stored: Mapping[str, Any]) -> bool:
    """Whether the release that stored a recipe had the key's section, and not the key."""
    name, _, rest = key.partition(".")
    if name not in stored:
        return True
    return bool(rest) and isinstance(stored[name], Mapping) and _is_newer(rest, stored[name])


def is_allowed(recipe: Recipe, key: str) -> bool:
    """Whether `checkpoint.allow_changes` covers `key`."""
    allowed = recipe.checkpoint.allow_changes
    return allowed if isinstance(allowed, bool) else _under(key, allowed)


def check_changes(recipe: Recipe, stored: Mapping[str, Any], *, has_moved: bool) -> list[str]:
    """Refuse a resume that changes what it may not. Return the changes that were allowed.

    `has_moved` says that the model or the tokenizer is no longer where it was.
    """
    old, new = dict(_flatten(stored)), dict(_flatten(recipe.as_dict()))
    free = [*_free(recipe), *(_LOCATIONS if has_moved else ())]
    chosen = _chosen(recipe)
    free += [key for key in new if key not in chosen and _is_newer(key, stored)]
    changes = {
        key: f"{key}: {json.dumps(old.get(key))} -> {json.dumps(new.get(key))}"
        for key in {**old, **new}
        if old.get(key) != new.get(key) and not _under(key, free)
    }
    if refused := [key for key in changes if not is_allowed(recipe, key)]:
        lines = "".join(f"\n  {changes[key]}" for key in refused)
        raise UserError(
            f"{recipe.output} holds a run with another recipe:{lines}\nChoose another output to "
            "start a new run, or continue this one with "
            f"'checkpoint.allow_changes=[{','.join(refused)}]'."
        )
    return list(changes.values())


def default_output(recipe: Recipe) -> str:
    """runs/NAME. The name stays the same when only keys that are free on resume change."""
    values = _chosen(recipe)
    free = [*FREE_ON_RESUME, "data.eval"]
    fixed = {key: value for key, value in values.items() if not _under(key, free)}
    digest = xxhash.xxh3_64_hexdigest(json.dumps(fixed, sort_keys=True).encode())[:8]
    data = values.get("data.train")
    model = PurePath(recipe.model.source or str(recipe.model.family)).name
    name = f"{model[:48]}-{PurePath(data).stem[:32] if isinstance(data, str) else 'mixture'}"
    return f"runs/{re.sub(r'[^A-Za-z0-9._-]+', '_', name).strip('.')}-{digest}"
