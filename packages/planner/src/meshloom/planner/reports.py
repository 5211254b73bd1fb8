"""Results as plain text."""

import re
from collections.abc import Mapping, Sequence

from meshloom.planner.balancing.solver import ScoredAssignment
from meshloom.planner.cost.cluster import GIB
from meshloom.planner.cost.estimate import Estimate
from meshloom.planner.searching.ranking import Ranking, why_slower

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Keep control characters in a user's text from reaching the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def ranking_report(ranking: Ranking) -> str:
    best = ranking.best[0]
    job, cluster = best.job, best.cluster
    lines = [
        f"{job.model.name}, {job.model.parameters:,} parameters, {'LoRA, ' * bool(job.lora)}"
        f"{job.precision}; {job.batch_size:,} examples of {job.seq_len:,} tokens a step",
        *([f"A teacher of {job.teacher.parameters:,} parameters"] if job.teacher else []),
        f"{cluster.devices:,} x {cluster.name}, {cluster.usable_bytes / GIB:.4g} GiB each for "
        f"tensors; {ranking.considered:,} layouts considered",
        "",
        _table([{"#": str(n)} | _speed(x, best) for n, x in enumerate(ranking.best, 1)]),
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
    if job.lora and (keys := ", ".join(job.lora.uncounted)):
        lines += ["", f"Not counted: {keys}. `meshloom train --dry-run` counts all memory."]
    if job.steps is None:
        lines += ["", "For the whole run's time and cost, set train.steps or pass --tokens."]
    elif cluster.price_per_device_hour is None:
        lines += ["", "For the cost in money, pass --price."]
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


def _speed(result: Estimate, best: Estimate) -> dict[str, str]:
    row = {
        "layout": str(result.layout),
        "micro-batches": f"{result.micro_batches} x {result.layout.micro_batch_tokens:,}",
        "recompute": result.recompute,
        "step s": f"{result.step_time:.4g}",
        "MFU": f"{result.mfu:.1%}",
    }
    if (hours := result.run_hours) is not None:
        row["run"] = f"{hours:.3g} h" if hours < 72 else f"{hours / 24:,.1f} days"
        row["device-hours"] = f"{hours * result.layout.devices:,.{0 if hours > 10 else 2}f}"
    if result.run_cost is not None:
        row["cost"] = f"{result.run_cost:,.2f}"
    return row | {"loses on": "" if result is best else why_slower(result, best)}


def _memory(result: Estimate) -> dict[str, str]:
    sizes = {"peak": result.peak_memory, **result.memory}
    return {kind: f"{size / GIB:.2f}" for kind, size in sizes.items()}


def _shares(times: Mapping[str, float]) -> str:
    total = sum(times.values())
    ranked = sorted(times.items(), key=lambda item: -item[1])
    return ", ".join(f"{time / total:.0%} {cause}" for cause, time in ranked if time > total / 200)


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
