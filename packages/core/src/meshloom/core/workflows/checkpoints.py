"""`meshloom checkpoint inspect`, `verify` and `convert` as functions. None needs a GPU."""

import math
from pathlib import Path
from typing import Any

from meshloom.core import api
from meshloom.core.checkpoint import manifest
from meshloom.core.checkpoint.reader import MODEL, checkpoint_name, stored_steps
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.model.published import published
from meshloom.core.setup.inference import recipe_for
from meshloom.core.setup.model_loading import choose_weights
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.setup.settling import untied_as_stored
from meshloom.core.setup.trained_model import find_checkpoint
from meshloom.core.utils.console import log
from meshloom.core.utils.files import creating, write_processor_files
from meshloom.core.workflows import export as exporting


def inspect_checkpoint(path: str | Path) -> dict[str, Any]:
    """Describe the checkpoint at `path`, or the newest of the run folder there."""
    checkpoint = find_checkpoint(_locations(str(path))[0], verify=False)
    state, tensors = checkpoint.state, checkpoint.manifest.tensors
    model = state.recipe["model"]
    return {
        "location": checkpoint.location,
        "format_version": manifest.VERSION,
        **state.progress.model_dump(include={"step", "epoch", "position"}),
        "family": model["family"],
        "base": model["source"] if state.base_identity else None,
        "saved_on": state.hardware,
        "parameters": sum(math.prod(t.shape) for t in checkpoint.tensors(MODEL).values()),
        "bytes": sum(file.bytes for file in checkpoint.manifest.files.values()),
        "tensors": {key: {"shape": t.shape, "dtype": t.dtype} for key, t in tensors.items()},
    }


def verify_checkpoints(path: str | Path) -> dict[str, str | None]:
    """For a checkpoint, or each one of a run folder: what is damaged, or None."""
    faults: dict[str, str | None] = {}
    for location in _locations(str(path)):
        try:
            find_checkpoint(location)
            faults[location] = None
        except manifest.DamagedCheckpointError as error:
            faults[location] = str(error)
    return faults


def _locations(path: str) -> list[str]:
    if not (folder := RunFolder(Path(path).expanduser())).exists():
        return [path]
    storage = folder.checkpoints(folder.facts().get("checkpoints"))
    if not (steps := stored_steps(storage)):
        raise api.UserError(f"The run {path} has no checkpoint yet.")
    return [storage.locate(checkpoint_name(step)) for step in steps]


def convert_checkpoint(
    source: str | Path,
    output: str | Path,
    *,
    dtype: api.ExportDtype = "auto",
    shard_size: str = api.DEFAULT_SHARD_SIZE,
) -> Path:
    """Write any `model.source` as a Hugging Face folder, checking each key against its family."""
    target, limit = exporting.new_folder(output), exporting.parse_size(shard_size)
    setup = untied_as_stored(set_up_run(recipe_for(str(source)), 1))
    assert setup.stored
    spec, tensors = setup.spec, choose_weights(setup, None)[0]
    model = published(spec, spec.config, setup.stored.generation_config, tensors)
    with creating(target) as folder:
        exporting.write_model(model, folder, dtype, limit)
        try:
            setup.recipe.data.tokenizer(setup.recipe.data_context()).save(folder)
        except api.UserError as error:
            log.warning("Converted without a tokenizer. %s", error)
        write_processor_files(folder, setup.processor_files)
    return target
