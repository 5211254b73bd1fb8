"""Fit the planner's rates to published runs, and score them on groups left out of the fit.

    python benchmarks/planner_runs.py runs_*.csv [--write]

Rates are fitted per framework and hardware. A group is one model, or in the Ultra-Scale sweep one
model on one number of GPUs. Each group is predicted with rates fitted to all the others.
`--write` stores the rates fitted to all rows in the package.
"""

import argparse
import json
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from meshloom.planner.cost.cluster import GIB
from meshloom.planner.cost.estimate import estimate
from meshloom.planner.cost.rates import FITTED, Rates, rates_key
from meshloom.planner.cost.step_time import StepTimer
from meshloom.planner.runs import TableRun, read_run, read_table

SWEEP = "ultrascale"
NOISE = 0.03
"""The scale of the Cauchy loss on log time. Many runs between nodes are slow for no known cause."""
DEFAULTS = np.log(Rates())
SPREAD = np.array(
    Rates(*[0.7] * len(DEFAULTS))._replace(
        matmul=0.15, attention=0.4, fp8=0.3, elementwise=0.4, shard_sync_ms=6, stall_us=6
    )
)
"""How far each rate's logarithm may plausibly stray. This holds what the rows leave open."""
SHARES = ("matmul", "attention", "elementwise", "within_node", "overlap")
CEILING = np.array([0.0 if name in SHARES else np.inf for name in Rates._fields])


class Row(NamedTuple):
    cells: dict[str, str]
    run: TableRun
    group: str
    seconds: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    fitted, scored = {}, defaultdict(list)
    for key, rows in load(options.tables).items():
        groups = sorted({row.group for row in rows})
        *folds, whole = fit(rows, [*groups, None])
        fitted[key] = {
            name: float(f"{x:.4g}") for name, x in zip(Rates._fields, whole, strict=True)
        }
        if options.verbose:
            print(key, fitted[key])
        for row in rows:
            rates = dict(zip(Rates._fields, folds[groups.index(row.group)], strict=True))
            job, layout, cluster = row.run
            result = estimate(job, layout, cluster.model_copy(update={"rates": rates}))
            scored[row.cells["source"]].append((row, result.step_time, result.peak_memory / GIB))
    for source, results in scored.items():
        report(source, results, options.verbose)
    if options.write:
        FITTED.write_text(json.dumps(json.loads(FITTED.read_text()) | fitted, indent=2) + "\n")


def load(tables):
    rows = defaultdict(list)
    for table in tables:
        for _, cells in read_table(table):
            run = read_run(cells)
            group = cells["model"] + (f" x{cells['n_gpus']}" if cells["source"] == SWEEP else "")
            key = rates_key(run.job.framework, run.cluster.name)
            rows[key].append(Row(cells, run, group, float(cells["step_time_s"])))
    return rows


def fit(rows, left_out, rounds=16):
    """Fit once for each left-out group, all side by side, by reweighted Gauss-Newton steps."""
    best = {g: min(r.seconds for r in rows if r.group == g) for g in {r.group for r in rows}}
    # In a sweep, the further a run is behind its group's best, the less repeatable its time is.
    behind = [np.log(r.seconds / best[r.group]) * (r.cells["source"] == SWEEP) for r in rows]
    used = np.array([[row.group != group for row in rows] for group in left_out])
    logs = np.tile(DEFAULTS, (len(left_out), 1))
    logs[:, SPREAD > 1] = np.log([5, 30])  # These start near zero, where their gradient vanishes.
    nudges = 1e-4 * np.eye(len(DEFAULTS) + 1, len(DEFAULTS), k=-1)
    for turn in range(rounds):
        rates = Rates(*np.exp(logs[:, None] + nudges).transpose(2, 0, 1))
        errors = np.stack(
            [np.log(StepTimer(*r.run, rates).rough_time() / r.seconds) for r in rows], 1
        )
        error, slope = errors[..., 0], (errors[..., 1:] - errors[..., :1]) / 1e-4
        noise = max(NOISE, 0.3 * 0.7**turn) + 0.5 * np.array(behind)
        weighted = slope * (used / (noise**2 + error**2))[..., None]
        curvature = weighted.transpose(0, 2, 1) @ slope + np.diag(1.2 * SPREAD**-2)
        gradient = (weighted * error[..., None]).sum(axis=1) + (logs - DEFAULTS) / SPREAD**2
        pinned = (logs >= CEILING) & (gradient < 0)
        curvature += 1e9 * pinned[:, None] * np.eye(len(DEFAULTS))
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
        logs = np.minimum(logs - np.clip(step, -SPREAD / 2, SPREAD / 2), CEILING)
    return np.exp(logs).tolist()


def report(source, results, verbose):
    print(f"\n{source}: {len(results)} runs in {len({row.group for row, *_ in results})} groups")
    for what, index, column in (("time", 1, "step_time_s"), ("memory", 2, "peak_mem_gb")):
        known = [result for result in results if result[0].cells[column]]
        if not known:
            continue
        true = np.array([float(result[0].cells[column]) for result in known])
        ours = abs(np.array([result[index] for result in known]) / true - 1)
        line = f"  {what} error: mean {ours.mean():.1%}, median {np.median(ours):.1%}"
        if all(peer := [result[0].cells[f"peer_{column}"] for result in known]):
            line += f" (the source's own tool: mean {abs(np.float64(peer) / true - 1).mean():.1%})"
        print(line)
    if source == SWEEP:
        report_picks(results, verbose)
    elif verbose:
        for row, seconds, memory in results:
            job, layout, cluster = row.run
            print(
                f"    {row.group} {cluster.name} {job.precision} {job.seq_len} {layout} "
                f"{layout.recompute}: {seconds / row.seconds - 1:+.1%}, "
                f"{memory:.2f} GiB for {row.cells['peak_mem_gb'] or '?'}"
            )


def report_picks(results, verbose):
    orders = {
        "ours": lambda result: result[1],
        "least model parallelism": lambda result: (
            -result[0].run.layout.dp,
            -result[0].run.layout.micro_batch_tokens,
        ),
    }
    for name, order in orders.items():
        first, three = [], []
        for group in sorted({row.group for row, *_ in results}):
            ranked = sorted((result for result in results if result[0].group == group), key=order)
            seconds = [row.seconds for row, *_ in ranked]
            first.append(1 - min(seconds) / seconds[0])
            three.append(1 - min(seconds) / min(seconds[:3]))
            if verbose and name == "ours":
                picks = [f"{r.run.layout} {t:.2f}/{r.seconds:.2f}" for r, t, _ in ranked[:3]]
                print(f"    {group}: {first[-1]:.1%}, {three[-1]:.1%}; {'; '.join(picks)}")
        print(
            f"  throughput lost, {name}: first pick median {np.median(first):.1%}, "
            f"best of three mean {np.mean(three):.1%}"
        )


if __name__ == "__main__":
    main()
