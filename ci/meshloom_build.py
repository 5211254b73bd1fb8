"""Hatchling, plus one thing: tell pip where the sibling packages of a checkout are.

Only the metadata that pip resolves with gets the paths. Wheels and sdists keep the plain
pins of pyproject.toml. PEP 517 asks for the two to be identical; this departs from it.
uv needs none of this (it reads tool.uv.sources). Delete once the members are on an index.
"""

import re
import tempfile
import zipfile
from pathlib import Path

from hatchling import build as hatchling

build_sdist = hatchling.build_sdist
build_wheel = hatchling.build_wheel
build_editable = hatchling.build_editable
get_requires_for_build_editable = hatchling.get_requires_for_build_editable

_SIBLING_PIN = re.compile(r"^(Requires-Dist: (meshloom-[\w-]+)(?:\[.*?\])?)[^;\n]*", re.MULTILINE)


def _siblings() -> dict[str, Path]:
    """Map distribution names to folders; empty in an unpacked sdist."""
    files = Path.cwd().glob("p*/*/pyproject.toml")
    return {f"meshloom-{file.parent.name}": file.parent for file in files}


def _extract_metadata(build, directory: str) -> Path:
    with tempfile.TemporaryDirectory() as tmp, zipfile.ZipFile(Path(tmp, build(tmp))) as wheel:
        name = next(n for n in wheel.namelist() if n.endswith(".dist-info/METADATA"))
        return Path(wheel.extract(name, directory))


def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    siblings = _siblings()

    def locate(pin: re.Match[str]) -> str:
        folder = siblings.get(pin[2])
        return f"{pin[1]} @ {folder.as_uri()} " if folder else pin[0]

    file = _extract_metadata(build_wheel, metadata_directory)
    file.write_text(_SIBLING_PIN.sub(locate, file.read_text("utf-8")), "utf-8")
    return file.parent.name


def prepare_metadata_for_build_editable(metadata_directory, config_settings=None):
    if Path("requirements-dev.txt").is_file():
        raise SystemExit(
            "pip cannot make the members editable through the root package.\n"
            "Run: pip install -r requirements-dev.txt"
        )
    return _extract_metadata(build_editable, metadata_directory).parent.name
