"""The lines of metrics.jsonl."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from meshloom.core.api import Example, Examples, RunError
from meshloom.core.training.forward import Forward
from meshloom.core.training.train_module import StepResult


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def step_line(result: StepResult, examples: Sequence[Example], lr: float) -> dict[str, Any]:
    """What a step reports of itself. A value that is not finite is null, as JSON has no NaN."""
    totals = result.totals
    line: dict[str, Any] = {
        "loss": _finite(totals.loss / (totals.weight or 1)),
        "grad_norm": _finite(result.grad_norm),
        "lr": lr,
        "tokens": sum(len(example.input_ids) for example in examples),
        "label_tokens": result.label_tokens,
        "computed_tokens": totals.computed_tokens,
    }
    line |= {name: _finite(total / (totals.weight or 1)) for name, total in totals.recorded.items()}
    if result.outcome != "updated":
        line["skipped"] = result.outcome
    if layers := totals.expert_load:
        by_expert = [sum(counts) for counts in zip(*layers, strict=True)]
        line["balance_loss"] = _finite(totals.balance / (totals.weight or 1))
        line["expert_load"] = [count / sum(by_expert) for count in by_expert]
        line["expert_imbalance"] = max(max(layer) * len(layer) / sum(layer) for layer in layers)
    return line


def speed_line(tokens: int, flops: float, seconds: float, peak_flops: float) -> dict[str, float]:
    """`flops` and `peak_flops` are those of all ranks."""
    return {
        "step_time_s": seconds,
        "tokens_per_s": tokens / seconds,
        "tflops": flops / seconds / 1e12,
        "mfu": flops / seconds / peak_flops,
    }


def evaluation_loss(
    forward: Forward, examples: Examples, batch_size: int, limit: int, heartbeat: Callable[[], None]
) -> float:
    """One mean over all labels of the first `limit` examples, each read once."""
    loss = weight = 0.0
    for start in range(0, limit, batch_size):
        totals = forward.evaluate(examples.read(0, start, min(start + batch_size, limit)))
        loss, weight = loss + totals.loss, weight + totals.weight
        heartbeat()
    if not (weight and math.isfinite(loss)):
        raise RunError("The evaluation loss is not finite. Lower optimizer.lr, or check data.eval.")
    return loss / weight
