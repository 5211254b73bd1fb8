"""Checks the columns that decide whether a row can be trained on: verdicts, weights and media."""

import re
from collections.abc import Mapping
from typing import Any

from meshloom.data.text.rows import RowError, quote
from meshloom.data.text.schema.columns import ColumnMapping
from meshloom.data.text.schema.values import as_flag, as_number, is_boolean, is_missing

_MEDIA = ("images", "videos", "audios", "boxes")
_GROUNDING = re.compile(r"""["']ref["']\s*:""")
_SIDE = frozenset({"label", "weight", *_MEDIA})


def is_filled(cell: Any) -> bool:
    """Return whether a cell holds more than nothing or an empty list."""
    return not is_missing(cell) and cell not in ([], {}, "[]")


def check_side_columns(parts: Mapping[str, Any], mapping: ColumnMapping) -> None:
    """Raise `RowError` for a row that is marked as bad, or that shows what the model cannot see."""
    if _SIDE.isdisjoint(parts):
        return
    if as_flag(label := parts.get("label")) is False:
        _refuse_label(label, mapping)
    if (weight := as_number(parts.get("weight"))) == 0:
        raise RowError("the row has the weight 0", "no_labels")
    if weight not in (None, 1):
        raise RowError(
            f"the column {quote(mapping.columns['weight'])} is {quote(parts['weight'])}, and a "
            f"row's weight can only be 0 or 1; add {mapping.setting(weight=None)} to train on "
            "all rows alike"
        )
    unseen = [part for part in _MEDIA if is_filled(parts.get(part))]
    if mapping.sees_images and mapping.shape not in ("text", "tokens") and "images" in unseen:
        unseen.remove("images")
    # ms-swift writes boxes into the text; a data set for detection only lists them beside it.
    if "boxes" in unseen and not _GROUNDING.search(str(parts["boxes"])):
        unseen.remove("boxes")
    if unseen:
        can_help = unseen == ["images"] and not mapping.sees_images
        with_tower = "set model.vision={} if it has a vision tower, use a vision model, or "
        raise RowError(
            f"the column {quote(mapping.columns[unseen[0]])} holds {unseen[0]}, which the model "
            f"would not be shown; {with_tower * can_help}add "
            f"{mapping.setting(**dict.fromkeys(unseen))} if the text makes sense without them"
        )


def _refuse_label(label: Any, mapping: ColumnMapping) -> None:
    column = mapping.columns["label"]
    if is_boolean(label) or "label" in mapping.options.columns:
        raise RowError(f"its {quote(column)} is {quote(label)}", "undesirable")
    raise RowError(
        f"the column {quote(column)} is {quote(label)}, which could mark a bad answer or name a "
        f"class; add {mapping.setting(label=column)} to drop such rows, or "
        f"{mapping.setting(label=None)} to train on them"
    )
