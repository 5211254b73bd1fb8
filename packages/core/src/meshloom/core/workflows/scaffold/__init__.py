"""`meshloom plugins new` as a function."""

import re
import shutil
import tempfile
from importlib import metadata, resources
from pathlib import Path
from string import Template

from meshloom.core import api
from meshloom.core.recipe import parsing, registry

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "init.py": "src/$module/__init__.py",
    "model.py": "src/$module/model.py",
    "family.py": "src/$module/family.py",
    "test.py": "tests/test_$module.py",
}
_LONGEST_NAME = 48


def new_plugin(name: str, folder: str | Path | None = None) -> Path:
    """Write a package with the model family `name` into `folder`, by default ./NAME.

    The folder must be new or empty. Returns its absolute path.
    """
    _check_name(name)
    target = Path(name if folder is None else folder)
    try:
        target = target.expanduser().resolve()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise api.UserError(
                f"{target} exists and is not an empty folder. Name a new one with --dir."
            )
        _write(render(name), target)
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise api.UserError(f"Cannot write {target}: {cause}. Choose another --dir.") from None
    return target


def render(name: str) -> dict[str, str]:
    """The package's files, by their paths within it."""
    words = {
        "name": name,
        "distribution": f"meshloom-family-{name.replace('_', '-')}",
        "module": f"meshloom_family_{name.replace('-', '_')}",
        "version": metadata.version("meshloom-core"),
    }
    templates = resources.files(__name__) / "template"
    texts = {path: (templates / f"{file}.in").read_text("utf-8") for file, path in _FILES.items()}
    return {Template(p).substitute(words): Template(t).substitute(words) for p, t in texts.items()}


def _check_name(name: str) -> None:
    if len(name) > _LONGEST_NAME or not re.fullmatch("[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise api.UserError(
            f"{name[:80]!r} cannot name a model family. Use at most {_LONGEST_NAME} lower-case "
            "letters, digits and single _ or - between them, starting with a letter: my_model."
        )
    if parsing.parse(name, "the name") != name:
        raise api.UserError(f"A recipe would not read {name} as text. Choose another name.")
    for plugin in registry.MODELS.installed():
        if plugin.name.replace("-", "_") == name.replace("-", "_"):
            raise api.UserError(
                f"{plugin.distribution} already has a model family named {plugin.name!r}. "
                "Choose another name."
            )


def _write(files: dict[str, str], target: Path) -> None:
    """A full disk leaves nothing half written. The folder itself stays: a shell may be in it."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as partial:
        for name, text in files.items():
            path = Path(partial, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        for entry in list(Path(partial).iterdir()):
            shutil.move(entry, target)
