"""How a config describes a `ScoreHead`: by one key while it trains, and in transformers' keys.

transformers' `pad_token_id` cannot be set in training: it would freeze that token's embedding.
"""

import dataclasses
import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from meshloom.core import api

KEY = "meshloom_score_head"
LAYER = "score"
CLASS_ENDING = "ForSequenceClassification"
_THEIR_KEYS = ("id2label", "label2id", "num_labels", "problem_type")


def head_of(config: api.Config) -> api.ScoreHead | None:
    """The head that a run's config or a config.json describes."""
    try:
        values = config.get(KEY) or _as_ours(config)
        return TypeAdapter(api.ScoreHead).validate_python(values) if values else None
    except (ValidationError, AttributeError, KeyError, TypeError):
        raise api.UserError(
            "The classifier's config.json is not valid. Its id2label should name each of the "
            "outputs 0, 1 and so on, and its problem_type should be one of transformers'."
        ) from None


def _as_ours(config: api.Config) -> dict[str, Any] | None:
    if not any(str(name).endswith(CLASS_ENDING) for name in config.get("architectures") or ()):
        return None
    unnamed = {str(at): f"LABEL_{at}" for at in range(config.get("num_labels") or 2)}
    names = config.get("id2label") or unnamed
    problem = config.get("problem_type") or ("single_label" if len(names) > 1 else None)
    return {
        "labels": [str(names[str(at)]) for at in range(len(names))],
        "problem": problem and problem.removesuffix("_classification"),
        "pad_id": (config.get("text_config") or config).get("pad_token_id"),
    }


def with_head(config: api.Config, head: api.ScoreHead | None) -> api.Config:
    """The config of the same model with this head, or with None that over the vocabulary."""
    if head is None:
        return {key: value for key, value in config.items() if key != KEY}
    kept = {key: value for key, value in config.items() if key not in _THEIR_KEYS}
    return kept | {KEY: dataclasses.asdict(head) | {"labels": list(head.labels)}}


def as_published(config: api.Config) -> api.Config:
    """The config with its head, if it has one, as AutoModelForSequenceClassification reads it."""
    if KEY not in config or not (head := head_of(config)):
        return config
    classes = config.get("architectures") or ()
    ending = "_classification" * (head.problem != "regression")
    values = {
        **with_head(config, None),
        "architectures": [
            re.sub(r"(For[A-Z]\w+|LMHeadModel)?$", CLASS_ENDING, c, count=1) for c in classes
        ],
        "id2label": {str(at): name for at, name in enumerate(head.labels)},
        "label2id": {name: at for at, name in enumerate(head.labels)},
        "problem_type": head.problem and head.problem + ending,
        "pad_token_id": head.pad_id,
    }
    if isinstance(text := values.get("text_config"), dict):
        values["text_config"] = text | {"pad_token_id": head.pad_id}
    return values


def kind_of(head: api.ScoreHead) -> str:
    """What messages call a model with this head."""
    return "a classifier" if head.problem else "a reward model"
