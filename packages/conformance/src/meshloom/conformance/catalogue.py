"""Find the checks that a plugin must pass."""

import importlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from meshloom.conformance.checks import Check, CheckRequest
from meshloom.core import api

# Each kind's module has `checks(request)`.
_SUITES = {
    "models": "family.suite",
    "data": "data_sources",
    "objectives": "objectives",
    "accelerators": "accelerators",
    "checkpoint_formats": "formats",
    "autograd_functions": "autograd.suite",
}


def checks_for(
    name: str,
    kind: str | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    only: Collection[str] = (),
    accelerator: str = "cpu",
    compiler: str = "aot_eager",
) -> list[Check]:
    """Return the checks of an installed plugin, without running any.

    `kind` is needed for a name that several kinds have. `options` are the plugin's recipe keys;
    for a model family, changes to its tiny config. `only` names the checks that are wanted.
    """
    bench = api.workbench()
    kind = kind or _kind_of(name)
    if kind not in _SUITES:
        raise api.UserError(f"There are no checks for {kind!r}. The kinds: {', '.join(_SUITES)}.")
    bench.load_plugin(kind, name)
    if not bench.load_plugin("accelerators", accelerator)().count():
        raise api.UserError(f"This host has no {accelerator} device. Use --accelerator cpu.")
    _check_compiler(compiler)
    request = CheckRequest(name, options or {}, accelerator, compiler, only)
    found = importlib.import_module(f"{__package__}.{_SUITES[kind]}").checks(request)
    if unknown := [check for check in only if check not in found]:
        raise api.UserError(
            f"{name} has no check named {unknown[0]!r}. Its checks: {', '.join(found)}."
        )
    return [Check(check, function) for check, function in found.items() if request.wants(check)]


def check_plugin(
    name: str, kind: str | None = None, options: Mapping[str, Any] | None = None, **settings: Any
) -> Iterator[api.Outcome]:
    """Run the checks that `checks_for` returns for these arguments, and yield each result."""
    return (check.outcome() for check in checks_for(name, kind, options, **settings))


def _check_compiler(name: str) -> None:
    import torch

    if name not in torch.compiler.list_backends(exclude_tags=()):
        raise api.UserError(f"torch has no backend named {name!r}. Use aot_eager or inductor.")


def _kind_of(name: str) -> str:
    names = {kind: api.workbench().plugin_names(kind) for kind in _SUITES}
    kinds = [kind for kind in _SUITES if name in names[kind]]
    if len(kinds) > 1:
        raise api.UserError(f"{name!r} is among the {' and '.join(kinds)}. Choose with --kind.")
    if not kinds:
        hint = api.did_you_mean(name, (known for some in names.values() for known in some))
        raise api.UserError(
            f"No plugin named {name!r} is installed among the kinds that have checks "
            f"({', '.join(_SUITES)}).{hint} Install its package, or see `meshloom plugins list`."
        )
    return kinds[0]
