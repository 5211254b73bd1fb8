"""Make data for tiny runs, and read and compare what they stored."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshloom.conformance.checks import require
from meshloom.conformance.compare import assert_close, relative_error
from meshloom.core import api

if TYPE_CHECKING:
    from torch import Tensor

# After one step, SGD's momentum is the gradient: checkpoints show it on any layout.
SGD = (
    "optimizer={type: sgd, lr: 0.1, momentum: 0.5, max_grad_norm: null}",
    "lr_schedule={type: constant, warmup_steps: 0}",
    "checkpoint={every: 1, keep: null}",
)
STEPS, BATCH_SIZE = 3, 7
_MEANS = ("loss", "grad_norm", "eval_loss", "balance_loss", "expert_imbalance")
_COUNTS = ("tokens", "label_tokens")
_ROUNDING = 1e-7


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def token_rows(
    count: int, seed: int = 0, longest: int = 29, vocabulary: int = 257
) -> list[dict[str, list[int]]]:
    """Examples of uneven lengths, each with an untrained prompt."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [rng.randrange(vocabulary) for _ in range(rng.randint(3, longest))]
        prompt = rng.randint(1, len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [api.IGNORE] * prompt + ids[prompt:]})
    return rows


def tiny_run(folder: Path, vocabulary: int = 257) -> dict[str, Any]:
    """A recipe for a few steps, lacking its model. Writes the data files that `folder` lacks."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (name, count) in enumerate({"train": 23, "eval": 9}.items()):
        if not (path := folder / f"{name}.jsonl").exists():
            write_rows(path, token_rows(count, seed, vocabulary=vocabulary))
    return {
        "data": {"train": str(folder / "train.jsonl"), "shuffle": False},
        "train": {
            "steps": STEPS,
            "batch_size": BATCH_SIZE,
            "micro_batch_tokens": 40,
            "precision": "fp32",
            "accelerator": "cpu",
        },
        "output": str(folder / "run"),
    }


def metrics(run: str | Path, key: str = "loss") -> list[tuple[int, float]]:
    """The values of `key` in metrics.jsonl, as (step, value) pairs."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[key]) for line in lines if key in line]


def values_of(run: str | Path, key: str = "loss") -> list[float]:
    return [value for _, value in metrics(run, key)]


def stored(run: str | Path, step: int, prefix: str = "model/") -> dict[str, Tensor]:
    """A checkpoint's tensors under `prefix`, whole."""
    found = api.workbench().checkpoint_tensors(Path(run, "checkpoints", f"step-{step}"), prefix)
    return {key: tensor.whole() for key, tensor in found.items()}


def first_gradients(run: str | Path) -> dict[str, Tensor]:
    """The gradients of step 1 of a run that used `SGD`."""
    found = stored(run, 1, "optimizer/")
    return {key.removesuffix("/momentum_buffer"): value for key, value in found.items()}


def assert_same_gradients(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float
) -> float:
    """A gradient that is zero but for rounding, like that of a key's bias, has only to stay so."""
    floor = _ROUNDING * max((float(tensor.norm()) for tensor in expected.values()), default=0)
    both = found.keys() & expected.keys()
    noise = {name: expected[name] for name in both if expected[name].norm() < floor}
    noise = {name: tensor for name, tensor in noise.items() if found[name].norm() < floor}
    return assert_close({**found, **noise}, expected, tolerance, "gradients")


def assert_same_run(
    run: str | Path,
    reference: str | Path,
    tolerance: float = 1e-5,
    recorded: Iterable[str] = (),
    *,
    cancels: bool = False,
) -> float:
    """Compare the metrics, the gradients of step 1 and the last weights. Return the worst error.

    `cancels` says that the loss adds terms of about 1 with both signs, as a policy's loss does. Its
    rounding is then that of the terms, however small the sum is.
    """
    import torch

    gradients = assert_same_gradients(first_gradients(run), first_gradients(reference), tolerance)
    for key in (*_MEANS, *_COUNTS):
        found, expected = values_of(run, key), values_of(reference, key)
        allowed = 0 if key in _COUNTS else tolerance
        pairs = zip(found, expected, strict=False)
        floor = _ROUNDING if cancels and key == "loss" else 1e-12
        same = all(math.isclose(a, b, rel_tol=allowed, abs_tol=floor) for a, b in pairs)
        require(
            same and len(found) == len(expected), f"{key} is {found}, and should be {expected}."
        )
    for key in recorded:
        # As one vector over the steps: a mean of signed terms, such as a reward, may be near zero.
        found, expected = values_of(run, key), values_of(reference, key)
        error = relative_error(*(torch.tensor(x, dtype=torch.float64) for x in (found, expected)))
        require(error <= tolerance, f"{key} is {found}, and should be {expected}.")
    weights = assert_close(stored(run, STEPS), stored(reference, STEPS), tolerance, "weights")
    return max(gradients, weights)
