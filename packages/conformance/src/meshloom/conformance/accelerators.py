"""The checks of an accelerator. Each uses it in fresh processes, as the trainer does."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from meshloom.conformance import runs
from meshloom.conformance.autograd import in_model, torch_db
from meshloom.conformance.autograd.function_checker import examine
from meshloom.conformance.checks import CheckRequest, NotApplicable, require
from meshloom.conformance.compare import assert_close, within
from meshloom.conformance.ranks import run_on_ranks
from meshloom.conformance.trials import Trial, Trials, require_devices, standard_model
from meshloom.core import api

_PROBE_BYTES = 1 << 26
_TOLERANCE, _BF16_TOLERANCE = 1e-4, 0.1
_ON_CPU = Trial(("train.accelerator=cpu",))
_TIMEOUT_SECONDS = 1800  # for inductor on a CPU


def checks(request: CheckRequest) -> dict[str, Callable[[], str]]:
    name = request.name
    if request.options.keys() - {"functions"}:
        raise api.UserError("An accelerator's only option is functions=[NAME, ...].")
    functions = request.options.get("functions", list(torch_db.NAMES))
    if not (functions and isinstance(functions, list) and set(functions) <= set(torch_db.NAMES)):
        raise api.UserError(f"functions should list some of: {', '.join(torch_db.NAMES)}.")
    trials = Trials(name, lambda: {"model": standard_model()})
    return {
        "description": partial(_description, name),
        "device": partial(_on_ranks, name, 1, _device, name),
        "collectives": partial(_on_ranks, name, 2, _collectives),
        "training": partial(trials.compare, Trial(), _ON_CPU, _TOLERANCE),
        "mixed_precision": partial(_mixed_precision, trials),
        "sharded_training": partial(trials.compare, Trial(ranks=2), _ON_CPU, _TOLERANCE),
        "torch_functions": partial(_on_ranks, name, 1, _functions, functions, request.compiler),
        "torch_functions_in_model": partial(_functions_in_model, name, functions),
    }


def _load(name: str) -> api.Accelerator:
    accelerator: api.Accelerator = api.workbench().load_plugin("accelerators", name)()
    return accelerator


def _on_ranks(name: str, count: int, function: Callable[..., str], *arguments: object) -> str:
    require_devices(name, count)
    return run_on_ranks(count, function, *arguments, accelerator=name, timeout=_TIMEOUT_SECONDS)[0]


def _description(name: str) -> str:
    """It answers on any host, because `train.accelerator: auto` asks every one."""
    accelerator = _load(name)
    count = accelerator.count()
    require(isinstance(count, int) and count >= 0, f"count() is {count!r}.")
    for key in ("micro_batch_tokens", "logits_per_slice"):
        require(getattr(accelerator, key, 0) > 0, f"{key} must be a positive number.")
    if not count:
        raise NotApplicable(f"this host has no {name} device")
    require(accelerator.describe().strip(), "describe() is empty.")
    require(isinstance(accelerator.has_fast_bf16(), bool), "has_fast_bf16() is no bool.")
    require(accelerator.memory() > _PROBE_BYTES, "memory() should count bytes.")
    return f"{count} x {accelerator.describe()}, {accelerator.memory() / 2**30:.0f} GiB"


def _device(device: torch.device, name: str) -> str:
    accelerator = _load(name)
    require(device.type == accelerator.device_type, f"build() gives a {device.type} device.")
    before = accelerator.peak_memory()
    # More than the peak so far, part of which may be free again.
    size = _PROBE_BYTES + min(before, 8 * _PROBE_BYTES)
    total = int(torch.ones(size, dtype=torch.uint8, device=device)[-8:].sum())
    require(total == 8, f"Eight ones add up to {total} on the device.")
    peak = accelerator.peak_memory()
    require(peak >= size, f"peak_memory() is {peak:,} after a tensor of {size:,} bytes.")
    require(peak <= accelerator.memory(), f"peak_memory() is {peak:,}, which is above memory().")
    return f"{device}; the peak outlasts a tensor of {size / 2**20:.0f} MiB"


def _collectives(device: torch.device) -> str:
    rank = dist.get_rank()
    mine = torch.tensor([1.0, 2.0], device=device) + 10 * rank
    found = {
        "all_reduce": mine.clone(),
        "all_reduce of a CPU tensor": mine.cpu().clone(),
        "all_gather": mine.new_empty(4),
        "reduce_scatter": mine.new_empty(1),
        "all_to_all": mine.new_empty(2),
    }
    dist.all_reduce(found["all_reduce"])
    dist.all_reduce(found["all_reduce of a CPU tensor"])
    dist.all_gather(list(found["all_gather"].split(2)), mine)
    dist.reduce_scatter(found["reduce_scatter"], list(mine.split(1)))
    dist.all_to_all_single(found["all_to_all"], mine)
    values = [[12, 14], [12, 14], [1, 2, 11, 12], [12 + 2 * rank], [1 + rank, 11 + rank]]
    assert_close(found, dict(zip(found, map(torch.tensor, values), strict=True)), 0, "results")
    return ", ".join(found)


def _mixed_precision(trials: Trials) -> str:
    mixed = runs.first_gradients(trials.run(Trial(("train.precision=bf16-mixed",))))
    exact = runs.first_gradients(trials.run(_ON_CPU))
    return f"bf16 gradients {within(runs.assert_same_gradients(mixed, exact, _BF16_TOLERANCE))}"


def _functions(device: torch.device, names: Sequence[str], compiler: str) -> str:
    unknown = set(torch_db.shipped_names()) - set(torch_db.NAMES)
    require(not unknown, f"This torch has entries without a reference: {api.listing(unknown)}.")
    faults = {}
    for name in names:
        is_wrong = torch_db.is_wrong(name, device.type)
        only = ("backward", "gradcheck") if is_wrong else ()
        outcomes = examine(device, torch_db.entry(name), compiler, only).values()
        faults[name] = "; ".join(f"{o.check}: {o.detail}" for o in outcomes if o.status == "failed")
    return _verdict(faults, device.type)


def _functions_in_model(accelerator: str, names: Sequence[str]) -> str:
    pairs = {name: in_model.trial_pair(name, from_torch=True) for name in names}
    planned = [trial for pair in pairs.values() for trial in pair]
    trials = Trials(accelerator, lambda: {"model": standard_model()}, lambda: planned)
    faults = dict.fromkeys(names, "")
    for name, pair in pairs.items():
        folders = [trials.run(trial) for trial in pair]  # a crash is not a detection
        try:
            runs.assert_same_run(folders[0], folders[1], in_model.TOLERANCE)
        except AssertionError as error:
            faults[name] = str(error)
    return _verdict(faults, _load(accelerator).device_type)


def _verdict(faults: dict[str, str], device_type: str) -> str:
    wrong = [name for name in faults if torch_db.is_wrong(name, device_type)]
    for name, fault in faults.items():
        if name in wrong:
            require(fault, f"{name} is wrong as torch ships it, and was not detected.")
        else:
            require(not fault, f"{name}: {fault}")
    return f"{len(faults) - len(wrong)} right; detected as wrong: {', '.join(wrong) or 'none'}"
