"""Test each member's wheel with only what it declares: python ci/isolate.py [MEMBER ...] [-- ARGS]

The wheels come from dist/. Other libraries are linked from the running environment, which must
have them all, so torch is installed once. ARGS go to pytest.
"""

import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = {f"meshloom-{f.parent.name}": f.parent for f in sorted(ROOT.glob("p*/*/pyproject.toml"))}

# Only core loads the `plugin` of data and planner, and only pytest the `pytest_plugin`.
_IMPORT_ALL = """
import importlib, importlib.metadata, importlib.util, pkgutil, sys
package = importlib.import_module(sys.argv[1].replace("-", "."))
has_core = importlib.util.find_spec("meshloom.core")
def load(package):
    for found in pkgutil.iter_modules(package.__path__):
        if found.name not in ("__main__", "pytest_plugin") and (has_core or found.name != "plugin"):
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            if found.ispkg:
                load(module)
load(package)
for point in importlib.metadata.distribution(sys.argv[1]).entry_points:
    if point.group == "console_scripts" or (has_core and point.group.startswith("meshloom.")):
        point.load()
"""


def declared(member: str) -> dict[str, Any]:
    return tomllib.loads((FOLDERS[member] / "pyproject.toml").read_text(encoding="utf-8"))


def for_tests(member: str) -> list[str]:
    """Its `test` dependency group, which no wheel mentions."""
    return list(declared(member).get("dependency-groups", {}).get("test", ()))


def _requires(name: str, extra: str) -> list[str]:
    if name in FOLDERS:
        project = declared(name)["project"]
        return list(project["optional-dependencies"][extra] if extra else project["dependencies"])
    lines = map(Requirement, metadata.requires(name) or ())
    wanted = [r for r in lines if not r.marker or r.marker.evaluate({"extra": extra})]
    without_dependencies = (ROOT / "ci/requirements-no-deps.txt").read_text().splitlines()
    return [] if name in without_dependencies else list(map(str, wanted))


def closure(requirements: Iterable[str]) -> set[str]:
    """The distributions that installing `requirements` would bring."""
    pending, seen = list(requirements), set()
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += _requires(name, extra)
    return {name for name, _ in seen}


def _with_extras(member: str) -> set[str]:
    needed = closure([member])
    for extra in declared(member)["project"].get("optional-dependencies", ()):
        try:
            needed |= closure([f"{member}[{extra}]"])
        except metadata.PackageNotFoundError as error:
            print(f"{member}[{extra}] is left out, since {error.name} is not installed.")
    return needed


def _link(name: str, site: Path) -> None:
    distribution = metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(str(distribution.locate_file(top)))


def _add(names: set[str], folder: Path) -> None:
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for name in names - set(FOLDERS):
        _link(name, site)
    patterns = (f"{name.replace('-', '_')}-*.whl" for name in names & set(FOLDERS))
    if wheels := [wheel for pattern in patterns for wheel in (ROOT / "dist").glob(pattern)]:
        pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
        options = "--quiet", "--no-deps", "--no-index", "--no-compile"
        subprocess.run([*pip, "install", *options, *wheels], check=True)


def passes(member: str, options: list[str]) -> bool:
    """Import all of it with its dependencies and extras. Then add its test group, and test it."""
    with tempfile.TemporaryDirectory() as name:
        venv.create(folder := Path(name), symlinks=True)
        python, tests = folder / "bin/python", FOLDERS[member] / "tests"
        _add(needed := _with_extras(member), folder)
        if subprocess.run([python, "-I", "-c", _IMPORT_ALL, member]).returncode:
            return False
        print(f"{member} imports with {len(needed)} distributions.", flush=True)
        if not tests.is_dir():
            return True
        _add(closure(for_tests(member)) - needed, folder)
        gate = "--quiet", "-m", "not exhaustive and not requires"
        return not subprocess.run([python, "-m", "pytest", *gate, *options, tests]).returncode


def main(words: list[str]) -> None:
    end = words.index("--") if "--" in words else len(words)
    members = [f"meshloom-{word}" for word in words[:end]] or list(FOLDERS)
    if unknown := [member for member in members if member not in FOLDERS]:
        sys.exit(f"There is no member {unknown[0]}. There are: {', '.join(FOLDERS)}.")
    if failed := [member for member in members if not passes(member, words[end + 1 :])]:
        sys.exit(f"Failed alone: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
