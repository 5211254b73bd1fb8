"""The public interface keeps its promises, and each member declares what it imports."""

import ast
import functools
import importlib
import sys
from importlib import metadata
from pathlib import Path

import pytest
import typer
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "ci")
    interface, isolate, recipe_page = map(
        importlib.import_module, ("interface", "isolate", "recipe_page")
    )


def test_nothing_public_is_removed_or_changed_incompatibly():
    """After an addition, `python ci/interface.py` puts it under this guard too."""
    promised = interface.stored()
    assert {"meshloom.core.train()", "recipe train steps", "command train"} <= set(promised)
    assert interface.breaks(promised, interface.current()) == []


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, None),
        (lambda a=0, b=1: 0, None),
        (lambda a: 0, "f lost b"),
        (lambda x, b=1: 0, "f lost a"),
        (lambda a, b=2: 0, "f lost b=1"),
        (lambda a, *, b=1: 0, "f lost b@1"),
        (lambda a, b=1, *, c: 0, "f now needs c"),
    ],
)
def test_the_guard_tells_compatible_signatures_from_others(new, fault):
    old = interface.of_callable(lambda a, b=1: 0)
    found = interface.breaks({"f": old}, {"f": interface.of_callable(new)})
    assert found[:1] == ([fault] if fault else [])
    assert interface.breaks({"f": old}, {}) == ["f is gone"]


def test_the_guard_sees_a_renamed_flag():
    def facts(function):
        (app := typer.Typer(add_completion=False)).command()(function)
        return dict(interface.of_command("run", typer.main.get_command(app)))

    def old(nproc: int = 1): ...
    def new(ranks: int = 1): ...

    assert interface.breaks(facts(old), facts(new))[0] == "run lost --nproc"


def test_the_recipe_page_is_up_to_date():
    assert recipe_page.PAGE.read_text() == recipe_page.page(), "Run: python ci/recipe_page.py"


@functools.cache
def _providers():
    found = metadata.packages_distributions()
    return {module: set(map(canonicalize_name, names)) for module, names in found.items()}


def _imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _undeclared(file, allowed):
    """What is not installed, such as torch_npu, cannot be judged."""
    for top, *rest in (name.split(".") for name in _imports(file)):
        names = {f"meshloom-{rest[0]}"} if top == "meshloom" else _providers().get(top)
        if names and top not in sys.stdlib_module_names and not names & allowed:
            yield f"{file.name}: {min(names)}"


def _direct(member):
    project = isolate.declared(member)["project"]
    extras = project.get("optional-dependencies", {}).values()
    lines = [member, *project["dependencies"], *(line for extra in extras for line in extra)]
    return {canonicalize_name(Requirement(line).name) for line in lines} | {"pydantic-core"}


@pytest.mark.parametrize("member", isolate.FOLDERS)
def test_a_member_declares_what_its_source_imports(member):
    """Also within functions, where importing the module would not show it."""
    missing = []
    for file in isolate.FOLDERS[member].glob("src/**/*.py"):
        allowed = _direct(member) | ({"pytest"} if file.stem == "pytest_plugin" else set())
        if "plugin" in (file.stem, file.parent.name):  # which only core loads
            allowed |= _direct("meshloom-core")
        missing += _undeclared(file, allowed)
    assert missing == []
