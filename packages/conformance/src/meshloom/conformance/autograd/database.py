"""Find the Functions in a source tree that the autograd database lacks."""

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path

from meshloom.core import api

_BASES = {"Function", "InplaceFunction"}


def undeclared_functions(*folders: str | Path) -> list[str]:
    """Return "FILE:CLASS" for each `autograd.Function` in `folders` that no installed entry builds.

    The source is read and not imported, so classes within functions are found, and those in
    modules that need hardware. A base for other Functions, with neither pass, is left out.
    """
    bench = api.workbench()
    names = bench.plugin_names("autograd_functions")
    built = (bench.load_plugin("autograd_functions", name)().build() for name in names)
    # The file's folder and name alone: what is installed may be a copy of `folders`.
    declared = {(Path(inspect.getfile(one)).parts[-2:], one.__name__) for one in built}
    files = sorted(file.resolve() for folder in folders for file in Path(folder).rglob("*.py"))
    if not files:
        raise api.UserError(f"There is no Python file in {api.listing(map(str, folders))}.")
    found = _functions({file: _parse(file) for file in files})
    return [f"{file}:{name}" for file, name in found if (file.parts[-2:], name) not in declared]


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file)
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        raise api.UserError(f"Cannot read {file} as Python: {error}") from None


def _functions(trees: dict[Path, ast.Module]) -> list[tuple[Path, str]]:
    nodes = [(file, node) for file, tree in trees.items() for node in ast.walk(tree)]
    classes = [(file, node) for file, node in nodes if isinstance(node, ast.ClassDef)]
    aliases = {(f, node.asname): node.name for f, node in nodes if isinstance(node, ast.alias)}
    found: list[tuple[Path, ast.ClassDef]] = []
    while True:
        known = _BASES | {node.name for _, node in found}
        derived = [
            (file, node)
            for file, node in classes
            if any(aliases.get((file, base), base) in known for base in _bases(node))
        ]
        if derived == found:
            return [(file, node.name) for file, node in found if _computes(node)]
        found = derived


def _bases(node: ast.ClassDef) -> Iterator[str]:
    return (ast.unparse(base).rpartition(".")[2] for base in node.bases)


def _computes(node: ast.ClassDef) -> bool:
    methods = {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
    return not methods.isdisjoint({"forward", "backward"})
