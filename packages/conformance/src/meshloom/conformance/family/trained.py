"""The checks of a family that train it."""

import contextlib
import dataclasses
import io
import json
import math
import os
from pathlib import Path

import torch

from meshloom.conformance import runs
from meshloom.conformance.checks import NotApplicable, require
from meshloom.conformance.compare import assert_close, assert_identical, within
from meshloom.conformance.family.subject import Subject, ids_of, mean_loss
from meshloom.conformance.family.untrained import TOLERANCE
from meshloom.conformance.memory import allocator_peak
from meshloom.conformance.trials import Trial, Trials
from meshloom.core import api

ALONE = Trial()
# With B at zero, half of the gradients would be zero too.
LORA = Trial(("lora={rank: 3, alpha: 1.5, init_lora_weights: false}",))
_MEMORY_TOLERANCE = 0.1
_MEMORY_TOKENS = 128


def first_step(subject: Subject, trials: Trials) -> str:
    """The trainer, which builds on the meta device, takes the plain model's loss and gradients."""
    run, model = trials.run(ALONE), subject.plain()
    examples = subject.examples()
    loss = mean_loss([subject.logits(model, [example]) for example in examples], examples)
    _same_loss(runs.values_of(run)[0], loss.item(), "The trainer's first loss", "the plain model's")
    if subject.size.balance_coefficient:
        return "the loss agrees; the gradients also hold the balancing loss"
    loss.backward()
    found = runs.first_gradients(run)
    expected = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    unused = {name: torch.zeros_like(tensor) for name, tensor in found.items()}
    return f"gradients {within(runs.assert_same_gradients(found, unused | expected, TOLERANCE))}"


def _same_loss(found: float, expected: float, what: str, other: str) -> None:
    same = math.isclose(found, expected, rel_tol=TOLERANCE)
    require(same, f"{what} is {found:.6f}, and {other} is {expected:.6f}.")


def resume(subject: Subject, trials: Trials) -> str:
    """A run that stops after one step and goes on ends where an unbroken one does."""
    unbroken = trials.run(ALONE)
    resumed = trials.run(Trial(continues=Trial(("train.steps=1",))))
    for prefix in ("model/", "optimizer/"):
        found, expected = (runs.stored(run, runs.STEPS, prefix) for run in (resumed, unbroken))
        assert_identical(found, expected, "tensors after a resume")
    return "weights and optimizer state identical"


def export(subject: Subject, trials: Trials) -> str:
    """The export serves as a `model.source`, and the model's own library computes the same."""
    run, example = trials.run(ALONE), subject.longest_example
    model = subject.plain(subject.weights_of(subject.plain()) | runs.stored(run, runs.STEPS))
    with torch.no_grad():
        expected = subject.logits(model, [example])
    found = {"as model.source": subject.bench.logits(str(run / "export"))(ids_of(example))}
    with contextlib.redirect_stderr(io.StringIO()):  # where libraries draw their progress bars
        own = subject.family.reference_logits(run / "export", ids_of(example))
    if own is not None:
        found["by reference_logits()"] = own
    error = assert_close(found, dict.fromkeys(found, expected), TOLERANCE, "export's logits")
    return f"logits {within(error)}, {' and '.join(found)}"


def lora(subject: Subject, trials: Trials) -> str:
    """Each default target learns, and the exported adapter, once merged, computes the same."""
    subject.needs("transforms", "lora", "lora")
    run, examples = trials.run(LORA), subject.examples(runs.STEPS)
    gradients, added = runs.first_gradients(run), set(runs.stored(run, 1))
    added -= set(subject.weights_of(subject.blueprint.module))
    idle = sorted(name for name in added if name not in gradients or not gradients[name].any())
    require(not idle, f"{api.listing(idle, 3)} get no gradient. Does the model call these layers?")
    before, last = (str(run / f"checkpoints/step-{step}") for step in (runs.STEPS - 1, runs.STEPS))
    merged = subject.bench.logits(before)
    loss = mean_loss([merged(ids_of(example)) for example in examples], examples).item()
    _same_loss(loss, runs.values_of(run)[-1], "The merged model's loss", "the run's")
    found, expected = (
        {"with the adapter": subject.bench.logits(source)(ids_of(examples[0]))}
        for source in (str(run / "export"), last)
    )
    assert_close(found, expected, TOLERANCE, "export's logits")
    return f"{len(added)} matrices learn, and merge"


def memory(subject: Subject, trials: Trials) -> str:
    """The planner's peak is that of torch's allocator, in two steps on the CPU."""
    subject.needs("planners", "search", "planner")
    length = min(_MEMORY_TOKENS, subject.size.positions or _MEMORY_TOKENS)
    recipe = trials.recipe(Trial(_long_steps(subject, length, trials.folder / "long.jsonl")))
    accelerator = subject.bench.load_plugin("accelerators", "cpu")()
    workload = api.Workload(recipe, subject.blueprint.config, length, length)
    workload = dataclasses.replace(workload, logits_per_slice=accelerator.logits_per_slice)
    machine = api.Machine("cpu", 1, 1, accelerator.memory() / 2**30, os.cpu_count())
    planning = subject.bench.load_plugin("planners", "search")().build()
    try:
        predicted = planning.predict(workload, machine).peak_memory_mb
    except api.UserError as error:
        raise NotApplicable(f"the planner cannot read its config. {error}") from None
    measured = allocator_peak(lambda: subject.bench.train(recipe)) / 2**20
    report = f"predicted {predicted:.2f} MiB, measured {measured:.2f} MiB"
    close = abs(predicted - measured) <= _MEMORY_TOLERANCE * measured
    require(close, f"The planner is off by more than {_MEMORY_TOLERANCE:.0%}: {report}.")
    return report


def _long_steps(subject: Subject, length: int, file: Path) -> tuple[str, ...]:
    """Enough tokens that activations, and not what kernels take for themselves, make the peak."""
    ids = torch.randint(
        subject.vocabulary, (16, length), generator=torch.Generator().manual_seed(0)
    )
    runs.write_rows(file, ({"input_ids": row} for row in ids.tolist()))
    return (
        f"data={json.dumps({'train': str(file), 'max_length': length})}",
        "optimizer={type: adamw, lr: 0.001}",
        f"train={{batch_size: 8, micro_batch_tokens: {4 * length}, precision: fp32}}",
        *("train.accelerator=cpu", "train.recompute=none", "train.fast_dev_run=2"),
    )
