"""Reads a row of token ids, with its labels, its masks and the bounds of its packed documents."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshloom.data.text.rows import IGNORE, RowError, quote
from meshloom.data.text.schema.columns import ColumnMapping
from meshloom.data.text.schema.values import as_list, as_number, is_missing

Integers = NDArray[np.int64]
_MASKS = ("loss_mask", "assistant_mask")
_PER_TOKEN = ("labels", *_MASKS, "attention_mask", "position_ids", "document_ids")


def read_tokens(
    parts: Mapping[str, Any], mapping: ColumnMapping
) -> tuple[Integers, Integers, list[int]]:
    """Return the ids and labels without padding, and where each later document starts."""
    ids = _integers(parts, "input_ids")
    given = {p: _integers(parts, p, len(ids)) for p in _PER_TOKEN if not is_missing(parts.get(p))}
    labels = given.get("labels", ids).copy()
    _refuse_shifted(ids, labels, mapping)
    for part in _MASKS & given.keys():
        if not np.isin(given[part], (0, 1)).all():
            raise RowError(f"{part} has other values than 0 and 1, and tokens have no weights")
        labels[given[part] == 0] = IGNORE
    real = given.get("attention_mask", np.ones_like(ids)) != 0
    ids, labels = ids[real], labels[real]
    if not len(ids):
        raise RowError("the row has no tokens", "empty")
    if not is_missing(length := parts.get("prompt_length")):
        if (size := as_number(length)) is None or not 0 <= size <= len(ids):
            raise RowError(f"prompt_length is {quote(length)} for {len(ids)} tokens; mend it")
        labels[: int(size)] = IGNORE
    # A column without a bound, such as a mask of ones, says nothing against another's.
    found = {tuple(np.flatnonzero(is_new) + 1) for is_new in _bounds(parts, given, real)} - {()}
    if len(found) > 1:
        raise RowError("two columns put the documents' bounds at other places", "contradictory")
    return ids, labels, list(map(int, found.pop())) if found else []


def _integers(parts: Mapping[str, Any], part: str, size: int | None = None) -> Integers:
    values = as_list(parts[part], part)
    if not all(isinstance(v, int | float) and abs(v) < 2**31 and v == int(v) for v in values):
        what = "token ids" if part in ("input_ids", "labels") else "whole numbers"
        raise RowError(f"{part} is {quote(values)}, not a list of {what}; mend it")
    if size is not None and len(values) != size:
        raise RowError(f"{part} has {len(values)} values for {size} tokens; make them equal")
    return np.array(values, np.int64)


def _refuse_shifted(ids: Integers, labels: Integers, mapping: ColumnMapping) -> None:
    differs = ((labels != IGNORE) & (labels != ids))[:-1]
    # Not all: the last label of a packed document may be an end token that the ids lack.
    if 2 * np.count_nonzero(differs & (labels[:-1] == ids[1:])) > np.count_nonzero(differs):
        raise RowError(
            "each label is the next token's id, so the labels are shifted already and training "
            "would shift them again; store each label at its own token's place, or add "
            f"{mapping.setting(labels=None)} to train on every token"
        )


def _bounds(
    parts: Mapping[str, Any], given: Mapping[str, Integers], real: NDArray[np.bool_]
) -> Iterator[NDArray[np.bool_]]:
    """Yield, for each column that can say so, whether each real token after the first is new."""
    for part in {"attention_mask", "document_ids"} & given.keys():
        yield np.diff(given[part][real]) != 0
    if "position_ids" in given:
        if ((steps := np.diff(given["position_ids"][real])) > 1).any():
            raise RowError("position_ids has gaps, and a document's positions count up by one")
        yield steps != 1
    for part in ("seq_lengths", "cu_seqlens"):
        if not is_missing(parts.get(part)) and len(values := _integers(parts, part)):
            lengths = values if part == "seq_lengths" else np.diff(values, prepend=0)
            if lengths.min() < 0 or lengths.sum() not in (len(real), real.sum()):
                cause = f"{part} does not add up to the row's {real.sum()} tokens"
                raise RowError(cause, "contradictory")
            documents = np.repeat(np.arange(len(lengths)), lengths)
            yield np.diff(documents[real] if len(documents) == len(real) else documents) != 0
