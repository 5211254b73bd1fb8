"""Keep a run's own copy of any model that it takes from another run.

A run replaces its export and prunes its checkpoints as it goes on. So a run whose `model.source`,
teacher or starting adapter is one of those pins it: RUN/pinned/KEY gets the files, and takes the
original's place in the recipe. Large files are hard links, which take no room of their own.
"""

import contextlib
import os
import shutil
from pathlib import Path

from meshloom.core.checkpoint import manifest
from meshloom.core.checkpoint.reader import Checkpoint, stored_steps
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.storage import LocalStorage
from meshloom.core.recipe.changes import default_output, flattened
from meshloom.core.recipe.schema import Recipe
from meshloom.core.setup.trained_model import find_checkpoint
from meshloom.core.utils.console import log
from meshloom.core.utils.files import creating

_SECTIONS = ("model", "objective", "lora")
_PART_BYTES = 64 << 20


def _paths(recipe: Recipe) -> dict[str, Path]:
    """Each key that may name a local model, with its value as an absolute path."""
    return {
        key: _folder_of(value)
        for key, value in flattened(recipe.as_dict())
        if key.rpartition(".")[0] in _SECTIONS and isinstance(value, str)
        if key.rpartition(".")[2] not in ("type", "family") and "\0" not in value
    }


def _folder_of(value: str) -> Path:
    """A single weights file is read with the config beside it, so it stands for its folder."""
    path = Path(os.path.expanduser(value)).absolute()  # noqa: PTH111  Path raises for "~text"
    return path.parent if path.name == "model.safetensors" else path


def pinned_keys(recipe: Recipe, folder: RunFolder) -> list[str]:
    """The keys of `recipe` that name what the run in `folder` has pinned, or that pin itself."""
    paths, originals = _paths(recipe), folder.facts().get("pinned", {})
    return [
        key
        for key, original in originals.items()
        if key in paths and folder.pinned(key).is_dir()
        if paths[key].resolve() == Path(original) or paths[key].match(f"pinned/{key}")
    ]


def with_pins(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Return the recipe with the run's own copies in place of their originals."""
    return recipe.with_values({k: str(folder.pinned(k)) for k in pinned_keys(recipe, folder)})


def as_resumed(recipe: Recipe) -> Recipe:
    """If the recipe's run has begun with pins, use them: their originals may be gone by now."""
    name = default_output(recipe)
    # The run's own name has its family in it, which only the original could tell.
    alike = Path().glob(f"{name.rpartition('-')[0]}-*")
    for path in alike if recipe.output == "auto" else [Path(recipe.output).expanduser()]:
        folder = RunFolder(path.absolute())
        facts = folder.facts()
        is_ours = recipe.output != "auto" or facts.get("pinned_for") == name
        if is_ours and facts.get("pinned") and _has_saved(folder):
            return with_pins(recipe, folder).with_values({"output": str(folder.path)})
    return recipe


def _has_saved(folder: RunFolder) -> bool:
    step, url = map(folder.facts().get, ("saved_step", "checkpoints"))
    return bool(step or stored_steps(folder.checkpoints(url)))


def needs_pins(recipe: Recipe, folder: RunFolder) -> bool:
    """Whether the run is new, and takes a model from another run."""
    return any(map(_may_be_replaced, _paths(recipe).values())) and not _has_saved(folder)


def pin(recipe: Recipe, folder: RunFolder) -> None:
    """Copy or link into `folder` each model that the recipe takes from another run."""
    found = {key: path.resolve() for key, path in _paths(recipe).items() if _may_be_replaced(path)}
    folder.note(pinned={k: str(p) for k, p in found.items()}, pinned_for=default_output(recipe))
    for key, path in found.items():
        if folder.pinned(key).exists():  # of a start that saved nothing
            shutil.rmtree(folder.pinned(key))
        with creating(folder.pinned(key)) as copy:
            if RunFolder(path).exists():
                _copy_checkpoint(find_checkpoint(str(path)), copy)
            else:
                for file in filter(Path.is_file, path.iterdir()):
                    _link_or_copy(file, copy / file.name)
        log.info("%s belongs to another run, so this run keeps it in %s.", path, folder.pinned(key))


def _may_be_replaced(path: Path) -> bool:
    if not os.path.isdir(path):  # noqa: PTH112  Path.is_dir raises for text that is no path
        return False
    path = path.resolve()
    if path.parent.name == "pinned":
        return False
    return bool(RunFolder.around(path)) or (path / manifest.NAME).is_file()


def _copy_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    storage = checkpoint.storage
    for name in (*checkpoint.manifest.files, manifest.NAME):
        if isinstance(storage, LocalStorage):
            _link_or_copy(Path(checkpoint.location, name), folder / name)
            continue
        size = storage.size(checkpoint.name, name)
        with (folder / name).open("wb") as file:
            for start in range(0, size, _PART_BYTES):
                part = memoryview(bytearray(min(_PART_BYTES, size - start)))
                storage.read(checkpoint.name, name, start, part)
                file.write(part)


def _link_or_copy(source: Path, target: Path) -> None:
    """A small file is copied, so that an edit of the original does not reach it."""
    with contextlib.suppress(OSError):  # another file system
        if source.stat().st_size > _PART_BYTES:
            target.hardlink_to(source.resolve())
            return
    shutil.copyfile(source, target)
