"""All checks of an entry of the autograd database."""

from collections.abc import Callable
from functools import cache, partial

import torch

from meshloom.conformance.autograd import in_model
from meshloom.conformance.autograd.function_checker import FunctionChecker, examine
from meshloom.conformance.checks import CheckRequest, NotApplicable, replay
from meshloom.conformance.ranks import run_on_ranks
from meshloom.conformance.trials import Trials, require_devices, standard_model
from meshloom.core import api

_TIMEOUT_SECONDS = 900  # for inductor on a CPU


def checks(request: CheckRequest) -> dict[str, Callable[[], str]]:
    if request.options:
        raise api.UserError("An autograd Function has no options. Leave out key=value.")
    entry = api.workbench().load_plugin("autograd_functions", request.name)()
    found = FunctionChecker(entry, torch.device("cpu"), request.compiler).checks()
    kind = api.workbench().load_plugin("accelerators", request.accelerator).device_type
    if entry.device_types and kind not in entry.device_types:
        return dict.fromkeys([*found, "in_model"], partial(_elsewhere, entry))
    if entry.ranks > 1 or request.accelerator != "cpu":
        outcomes = cache(partial(_on_ranks, entry, request))
        found = {name: partial(_replayed, outcomes, name) for name in found}
    return found | {"in_model": partial(_in_model, entry, request)}


def _elsewhere(entry: api.AutogradFunction) -> str:
    raise NotApplicable(f"it runs only on {api.listing(entry.device_types)}")


def _on_ranks(entry: api.AutogradFunction, request: CheckRequest) -> dict[str, api.Outcome] | str:
    """Each check's outcome, or why the ranks ended."""
    require_devices(request.accelerator, entry.ranks)
    work = partial(run_on_ranks, accelerator=request.accelerator, timeout=_TIMEOUT_SECONDS)
    try:
        return work(entry.ranks, examine, entry, request.compiler, tuple(request.only))[0]
    except api.RunError as error:
        return str(error)


def _replayed(outcomes: Callable[[], dict[str, api.Outcome] | str], name: str) -> str:
    if isinstance(found := outcomes(), str):
        raise api.RunError(found)
    return replay(found[name])


def _in_model(entry: api.AutogradFunction, request: CheckRequest) -> str:
    if entry.ranks > 1 or "float32" not in entry.dtypes or "recompute" not in entry.supports:
        raise NotApplicable("needs a Function of one rank that supports float32 and recompute")
    pair = in_model.trial_pair(request.name)
    trials = Trials(request.accelerator, lambda: {"model": standard_model()}, lambda: pair)
    return f"under FSDP and recompute, {trials.compare(*pair, in_model.TOLERANCE)}"
