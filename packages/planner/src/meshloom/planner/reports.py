"""Results as plain text."""

import math
import re
from collections.abc import Mapping, Sequence

from meshloom.planner.balancing.solver import ScoredAssignment
from meshloom.planner.cost.cluster import GIB, Cluster
from meshloom.planner.cost.estimate import Estimate
from meshloom.planner.cost.job import RECOMPUTE, Job
from meshloom.planner.figures import figure, given, needed, two_digits
from meshloom.planner.searching.capacity import Capacity, context_of
from meshloom.planner.searching.ranking import Ranking, why_slower
from meshloom.planner.searching.remedies import length_keys

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Keep control characters in a user's text from reaching the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def ranking_report(ranking: Ranking, found: Capacity) -> str:
    best = ranking.best[0]
    job, cluster = best.job, best.cluster
    varies = f" on average, at most {job.longest:,}" if (job.longest or 0) > job.seq_len else ""
    lines = [
        f"{job.model.name}, {job.model.parameters:,} parameters, {'LoRA, ' * bool(job.lora)}"
        f"{job.precision}; {job.batch_size:,} examples of {job.seq_len:,} tokens a step{varies}",
        *([f"A teacher of {job.teacher.parameters:,} parameters"] if job.teacher else []),
        "",
        *_verdict(job, cluster, found),
        "",
        f"The fastest of {ranking.considered:,} layouts",
        _table([{"#": str(n)} | _speed(x, ranking) for n, x in enumerate(ranking.best, 1)]),
        "",
        "The fullest device at the moment of its peak, GiB",
        _table([{"#": str(n)} | _memory(x) for n, x in enumerate(ranking.best, 1)]),
        "",
        f"A step of #1: {_shares(best.time_by_cause)}",
    ]
    if best.layout.stages and best.layout.pp > 1:
        lines.append(f"Layers per cell: {' '.join(str(len(x)) for x in best.layout.stages)}")
    if ranking.losers:
        lines += ["", "The others"]
        lines += [
            f"{x.count:>8,}  {x.reason}{f' (nearest: {x.example})' if x.example else ''}"
            for x in ranking.losers
        ]
    lines += ["", "Where the figures come from", *(f"  {line}" for line in _origins(best))]
    if job.lora and (keys := ", ".join(job.lora.uncounted)):
        lines += ["", f"Not counted: {keys}. `meshloom train --dry-run` counts all memory."]
    lines += ["", "To train with #1, pass --output plan.json, and set parallel.plan=plan.json."]
    if job.steps is None:
        lines += ["For the whole run's time and cost, set train.steps or pass --tokens."]
    elif cluster.price_per_device_hour is None:
        lines += ["For the cost in money, pass --price."]
    return printable("\n".join(lines))


def balance_report(plans: Mapping[str, ScoredAssignment], lower_bound: float | None) -> str:
    """Compare plans, and lay out the first."""
    rows = [
        {
            "plan": name,
            "step time": f"{plan.simulation.step_time:,.6g}",
            "peak MB": f"{max(plan.simulation.peak_memory):,.0f}",
            "fits": "yes" if plan.fits else "no",
            **{cause: f"{time:,.5g}" for cause, time in plan.simulation.breakdown.items()},
        }
        for name, plan in plans.items()
    ]
    name, first = next(iter(plans.items()))
    lines = [_table(rows), ""]
    if lower_bound is not None:
        gap = 1 - lower_bound / first.simulation.step_time if first.simulation.step_time else 0
        proof = f"at most {gap:.1%} faster" if gap else "this one is the best"
        lines += [f"No plan beats {lower_bound:,.6g}: {proof}.", ""]
    stages = [
        {"stage": str(stage), **_chunks(first, stage), "peak MB": f"{memory:,.0f}"}
        for stage, memory in enumerate(first.simulation.peak_memory)
    ]
    return printable("\n".join([*lines, f"Layers of the {name} plan", _table(stages)]))


def _chunks(plan: ScoredAssignment, stage: int) -> dict[str, str]:
    return {
        f"chunk {chunk}": ", ".join(
            f"{grid[chunk][stage]} {name} {kind}"
            for name, kinds in plan.assignment.items()
            for kind, grid in kinds.items()
            if grid[chunk][stage]
        )
        for chunk in range(plan.simulation.schedule.chunks)
    }


def _verdict(job: Job, cluster: Cluster, found: Capacity) -> list[str]:
    room, longest = cluster.usable_bytes, found.longest_context or context_of(job)
    is_tight = two_digits(found.least_memory / GIB, math.ceil) > room / GIB
    least = f"almost {given(room)}" if is_tight else needed(found.least_memory)
    beyond = f"; the model was made for {job.model.positions:,}"
    return [
        f"It fits on {cluster.devices:,} x {cluster.name}.",
        f"Least memory:     {least} per device, of the {given(room)} that tensors can use",
        f"Longest context:  {longest:,} tokens ({length_keys(job, longest)})"
        + beyond * (0 < job.model.positions < longest),
    ]


def _origins(result: Estimate) -> list[str]:
    cluster = result.cluster
    peak = cluster.peak_flops(cluster.rate_of(result.job.precision)) / 1e12
    shares = (
        "the cluster's own `rates`"
        if cluster.rates
        else "efficiencies typical of other trainers' published runs"
    )
    return [
        f"Memory: a count of the step's tensors. Of a device's "
        f"{given(cluster.memory_gib * GIB)}, {given(cluster.reserved_gib * GIB)} are set aside "
        "for the runtime.",
        f"Time: a rough estimate, from {peak:.4g} TFLOP/s and {cluster.memory_gb_per_s:,.0f} GB/s "
        f"at {shares}.",
        *(f"{cluster.name}: {source}" for source in cluster.sources),
        "To check them: `meshloom train --dry-run` for memory, `meshloom calibrate` for the rates.",
    ]


def _speed(result: Estimate, ranking: Ranking) -> dict[str, str]:
    best, layers = ranking.best[0], len(result.job.model.layers)
    is_mixed = result.recompute not in RECOMPUTE
    row = {
        "layout": str(result.layout),
        "micro-batches": f"{result.micro_batches} x {result.layout.micro_batch_tokens:,}",
        "recompute": result.recompute + f" of {layers}" * is_mixed,
        "step s": figure(result.step_time),
        "MFU": f"{result.mfu:.0%}",
    }
    if (hours := result.run_hours) is not None:
        row["run"] = _duration(hours)
        if result.layout.devices > 1:
            row["device-hours"] = figure(hours * result.layout.devices)
    if result.run_cost is not None:
        row["cost"] = figure(result.run_cost)
    if len(ranking.best) > 1:
        more = f"{result.step_time / best.step_time - 1:+.0%}"
        row["loses on"] = "" if result is best else f"{why_slower(result, best)} ({more} in all)"
    return row


def _duration(hours: float) -> str:
    if hours < 1:
        return f"{figure(60 * hours)} min"
    return f"{figure(hours)} h" if hours < 72 else f"{figure(hours / 24)} days"


def _memory(result: Estimate) -> dict[str, str]:
    """A part that is too small to show in the peak is 0. No peak is rounded up past the limit."""
    peak = result.peak_memory / GIB
    decimals = max(0, 2 - math.floor(math.log10(peak)))
    parts = {kind: two_digits(round(x / GIB, decimals)) for kind, x in result.memory.items()}
    shown = {"peak": min(two_digits(peak), result.cluster.usable_bytes / GIB), **parts}
    return {kind: f"{size:.4g}" for kind, size in shown.items()}


def _shares(times: Mapping[str, float]) -> str:
    total = sum(times.values())
    ranked = sorted(times.items(), key=lambda item: -item[1])
    return ", ".join(f"{time / total:.0%} {cause}" for cause, time in ranked if time > total / 200)


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
