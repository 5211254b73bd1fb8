"""Tell data whose labels were corrected since release 1 from data that has changed.

Both have another fingerprint, which is of the examples. Release 1 stored no digest of the files, so
the evidence is what it did store: its settings, its tokenizer, its counts and when it started.
"""

import json
import tempfile
from collections.abc import Mapping
from os.path import relpath
from pathlib import Path
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint.manifest import RunState
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.recipe.changes import flattened, is_allowed
from meshloom.core.recipe.schema import Recipe
from meshloom.core.recipe.secrets import without_secrets
from meshloom.core.utils.console import log

LABELS_VERSION = 2
"""Goes up with each release that gives other examples for the same rows."""

_START_UP_SECONDS = 1
"""No run starts this soon after its data is written: files closer in time were copied together."""


def carried_over(
    recipe: Recipe, folder: RunFolder, data: api.PreparedData, stored: RunState
) -> RunState:
    """Return `stored` as of the corrected examples, if only the correction has changed them."""
    is_current = stored.labels_version >= LABELS_VERSION
    if is_current or stored.data_fingerprint == data.train.fingerprint:
        return stored
    old, new = folder.facts().get("data") or {}, data.report
    changed = _changed_settings(recipe, stored)
    if "rows" not in old or old["rows"] != new.get("rows") or not all(changed.values()):
        return stored
    if not _has_same_tokenizer(folder, data.tokenizer):
        return stored
    is_affected = "extra_tokens" in new or any(old[k] != new.get(k) for k in ("columns", "kept"))
    started = (folder.tokenizer / "tokenizer.json").stat().st_mtime
    latest = started if is_affected else started - _START_UP_SECONDS
    if not changed and data.modified is not None and data.modified <= latest:
        evidence = "Its files have not been written to since"
    elif _has_same_tokens(old, new):
        evidence = "Its files have as many rows and tokens as they had then"
    elif is_affected and not is_allowed(recipe, "data.train"):
        raise api.UserError(
            f"The training data may not be that of the run in {recipe.output}: its files have been "
            "written to or moved since, and this release has corrected its labels, so the examples "
            "cannot be compared. Restore the files with their times, choose another output, or go "
            "on with this data from its start with 'checkpoint.allow_changes=[data.train]'."
        )
    else:
        return stored
    progress = stored.progress.model_copy()
    is_reordered = old.get("train_examples") != len(data.train) or "split" in new["flagged"]
    if is_reordered:
        progress.position = 0
    log.warning(
        "An earlier release started this run, and the labels of its data have been corrected. %s, "
        "so the run continues, on the corrected labels: its loss may jump.%s",
        evidence,
        " The rows now give other examples, so the epoch starts again, and a held-out fraction "
        "may have rows that were trained on." * is_reordered,
    )
    return stored.model_copy(
        update={"data_fingerprint": data.train.fingerprint, "progress": progress}
    )


def _changed_settings(recipe: Recipe, stored: RunState) -> dict[str, bool]:
    """For each key of `data` that has another value, whether it only says where a file lies.

    A file that has moved along with the run's folder counts as the same.
    """
    old = dict(flattened(without_secrets(stored.recipe["data"])))
    new = dict(flattened(recipe.as_stored()["data"]))
    changed = {}
    for key in {*old, *new} - {"workers"}:
        before, now = old.get(key), new.get(key)
        # A key that release 1 lacked is at its default, which is empty.
        if before == now or (key not in old and not now):
            continue
        is_path = key in ("train", "chat_template") or key.endswith(".path")
        is_path &= isinstance(before, str) and isinstance(now, str)
        has_moved_along = is_path and (
            relpath(str(before), stored.recipe["output"]) == relpath(str(now), recipe.output)
        )
        if not has_moved_along and not (key.startswith("eval") and _is_file_or_none(old, new)):
            changed[key] = is_path
    return changed


def _is_file_or_none(*settings: Mapping[str, Any]) -> bool:
    """Whether `data.eval` takes nothing from the training data."""
    return not any(isinstance(one.get("eval"), float) for one in settings)


def _has_same_tokens(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether a correction applies, and the rows have their earlier length without it."""
    if "extra_tokens" not in new:
        return False
    # A run that was stopped again before it saved has the corrected count in run.json.
    return bool(old["tokens"] - old.get("extra_tokens", 0) == new["tokens"] - new["extra_tokens"])


def _has_same_tokenizer(folder: RunFolder, tokenizer: api.Tokenizer) -> bool:
    with tempfile.TemporaryDirectory() as name:
        tokenizer.save(Path(name))
        try:
            return _vocabulary_and_template(Path(name)) == _vocabulary_and_template(
                folder.tokenizer
            )
        except (OSError, ValueError, KeyError):
            return False


def _vocabulary_and_template(folder: Path) -> tuple[Any, str]:
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    return vocabulary, (folder / "chat_template.jinja").read_text("utf-8").strip()
