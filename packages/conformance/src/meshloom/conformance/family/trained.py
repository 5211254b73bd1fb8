"""The checks of a family that train it."""

import contextlib
import dataclasses
import io
import json
import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from meshloom.conformance import runs
from meshloom.conformance.checks import NotApplicable, require
from meshloom.conformance.compare import assert_close, within
from meshloom.conformance.family.subject import Subject, ids_of, mean_loss
from meshloom.conformance.family.untrained import TOLERANCE
from meshloom.conformance.memory import allocator_peak
from meshloom.conformance.trials import Trial, Trials
from meshloom.core import api

ALONE = Trial()
# With B at zero, half of the gradients would be zero too.
LORA = Trial(("lora={rank: 3, alpha: 1.5, init_lora_weights: false}",))
WITH_IMAGES = Trial(("data={type: picture_probe}", "model.vision.freeze=false"))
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


def shortcuts(subject: Subject, trials: Trials) -> str:
    """Fused parts and shared prefixes change no result."""
    starts = [row["input_ids"] * 4 for row in runs.token_rows(2, 2, 6, subject.vocabulary)]
    rows = runs.token_rows(runs.STEPS * runs.BATCH_SIZE, 3, 14, subject.vocabulary)
    joined = ({"input_ids": starts[n % 2] + row["input_ids"]} for n, row in enumerate(rows))
    file = runs.write_rows(trials.folder / "prefixes.jsonl", joined)
    fast = Trial((f"data.train={json.dumps(str(file))}", "train.micro_batch_tokens=128"))
    plain = Trial((*fast.overrides, "train.fuse=false", "train.share_prefixes=false"))
    report = trials.compare(fast, plain)
    work = [sum(runs.values_of(trials.run(fast), key)) for key in ("computed_tokens", "tokens")]
    return f"{report}, computing {work[0] / work[1]:.0%} of the tokens"


def images(subject: Subject, trials: Trials) -> str:
    """Images reach the loss through each part of the tower, however they are packed."""
    if not isinstance(subject.family, api.VisionFamily):
        raise NotApplicable("it trains no vision tower")
    gradients = runs.first_gradients(trials.run(WITH_IMAGES))
    for part in subject.family.tower.modules:
        own = (g for name, g in gradients.items() if f"{name}.".startswith(f"{part}."))
        require(any(gradient.any() for gradient in own), f"{part} gets no gradient from images.")
    packed = Trial((*WITH_IMAGES.overrides, "train.micro_batch_tokens=4096"))
    return trials.compare(packed, WITH_IMAGES)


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
    added -= set(subject.weights_of(subject.spec.module))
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
    keys, report = _long_steps(subject, length, trials.folder / "long.jsonl"), []
    for fuse in (False, True):
        recipe = trials.recipe(Trial((*keys, f"train.fuse={fuse}")))
        predicted = _predicted_mb(subject, recipe)
        measured = allocator_peak(partial(subject.bench.train, recipe)) / 2**20
        report.append(f"{'fused' if fuse else 'unfused'} {predicted:.2f} for {measured:.2f} MiB")
        # The planner cannot know what a family of someone else's fuses, so it may be cautious.
        highest = math.inf if fuse else 1 + _MEMORY_TOLERANCE
        require(
            1 - _MEMORY_TOLERANCE <= predicted / measured <= highest,
            f"The planner is off by more than {_MEMORY_TOLERANCE:.0%}: it predicts {report[-1]}.",
        )
    return f"predicted {', '.join(report)}"


def _predicted_mb(subject: Subject, recipe: Any) -> float:
    accelerator = subject.bench.load_plugin("accelerators", "cpu")()
    workload = api.Workload.of(recipe, read_data=True)
    workload = dataclasses.replace(workload, logits_per_slice=accelerator.logits_per_slice)
    machine = api.Machine("cpu", 1, 1, accelerator.memory() / 2**30, os.cpu_count())
    planning: api.Planning = subject.bench.load_plugin("planners", "search")().build()
    try:
        return planning.predict(workload, machine).peak_memory_mb
    except api.UserError as error:
        raise NotApplicable(f"the planner cannot price it. {error}") from None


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
