"""Lay a recipe's rotary settings over a model's own.

transformers has two spellings of them. Given both, it passes one over without a word, and a
mapping that replaces the stored one loses the model's `rope_theta` to the class's default.
"""

from typing import Any

from meshloom.core import api

_MAPPINGS = ("rope_parameters", "rope_scaling")
_SCALARS = ("rope_theta", "partial_rotary_factor")
KEYS = (*_MAPPINGS, *_SCALARS)

_OF_ANY_TYPE = (*_SCALARS, "mrope_section", "mrope_interleaved")
_FULL = "full_attention"


def applied(own: api.Config, overrides: api.Config) -> dict[str, Any]:
    """The `rope_parameters` that result from the model's `own`."""
    changes = [overrides[key] for key in _MAPPINGS if key in overrides]
    for change in [*changes, {key: overrides[key] for key in _SCALARS if key in overrides}]:
        own = _changed(own, {"rope_type": "default"} if change is None else change)
    return dict(own)


def _changed(own: api.Config, change: object) -> api.Config:
    if not isinstance(change, dict):
        raise TypeError(f"rotary settings are a mapping or null, and not {change!r}")
    if any(isinstance(value, dict) for value in own.values()):
        return _by_layer_type(own, change)
    change = {"rope_type" if key == "type" else key: value for key, value in change.items()}
    if change.get("rope_type") not in (None, own.get("rope_type")):
        own = {key: value for key, value in own.items() if key in _OF_ANY_TYPE}
    return {**own, **change}


def _by_layer_type(own: api.Config, change: dict[str, Any]) -> api.Config:
    """What names no type of layer is for those with full attention, as in transformers 4."""
    if not change.keys() <= own.keys():
        if _FULL not in own or not change.keys().isdisjoint(own):
            raise ValueError(f"the keys of rope_parameters must be among {api.listing(own)}")
        change = {_FULL: change}
    return {**own, **{kind: _changed(own[kind] or {}, part) for kind, part in change.items()}}
