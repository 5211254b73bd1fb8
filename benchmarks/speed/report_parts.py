"""What report.py runs in processes of their own, apart from the benchmarks' two sides."""

import collections
import dataclasses
import gzip
import json
import os
import re
import tempfile
from importlib import metadata
from pathlib import Path

from jobs import JOBS, Job

ROOT = Path(__file__).resolve().parents[2]
_LIBRARIES = "torch triton transformers peft liger-kernel flash-attn bitsandbytes torchao"
_PROFILED_STEP = 5
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")


def machine(tiny: bool) -> dict:
    from meshloom.core.distributed.rank_info import choose_accelerator

    _, accelerator = choose_accelerator("cpu" if tiny else "cuda", 1)
    versions = {name: list(metadata.distributions(name=name)) for name in _LIBRARIES.split()}
    return {
        "device": accelerator.describe(),
        "memory_gib": round(accelerator.memory() / 2**30, 1),
        "versions": {name: found[0].version for name, found in versions.items() if found},
    }


def run_tests(tiny: bool) -> int:
    """Only files that have such tests are read: others import what a GPU's machine may lack."""
    import pytest

    os.chdir(ROOT)
    options = ["--verbose", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    if tiny:  # the device's own would all be skipped
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        return int(pytest.main([*options, "tests/test_accelerators.py", "-k", "cards_name"]))
    files = sorted([*Path().glob("tests/test_*.py"), *Path().glob("p*/*/tests/**/test_*.py")])
    marked = [str(file) for file in files if "mark.requires" in file.read_text("utf-8")]
    marked.sort(key=lambda file: "conformance" in file)  # last, since they compile for minutes
    options += ["--numprocesses=auto", "--maxprocesses=8", "--continue-on-collection-errors"]
    return int(pytest.main([*options, "-m", "requires and not exhaustive", *marked]))


def outcomes(printed: str) -> dict:
    """Count by pytest's line for each test, which is there even if pytest was ended."""
    word, test = "(PASSED|FAILED|ERROR|SKIPPED)", r"(\S+\.py\b.*?)"
    found = re.findall(rf"^\[gw\d+\] \[ *\d+%\] {word} {test} *$", printed, re.MULTILINE)
    found += [pair[::-1] for pair in re.findall(rf"^{test} {word}\b", printed, re.MULTILINE)]
    found += re.findall(r"^(ERROR) (\S+\.py)(?: - .*)?$", printed, re.MULTILINE)  # in collecting
    counts = collections.Counter(outcome for outcome, _ in found)
    failed = sorted({name for outcome, name in found if outcome in ("FAILED", "ERROR")})
    return {"passed": counts["PASSED"], "skipped": counts["SKIPPED"], "failed": failed}


def fallbacks(printed: str) -> list[str]:
    """The lines in which a kernel gave way to its reference."""
    return [line for line in printed.splitlines() if "failed its check" in line]


def profile(job: Job, folder: Path, data: Path, kept: Path) -> dict:
    """Trace one step of the job's first setting, keep the trace, and sum it up."""
    import ours

    job = dataclasses.replace(job, steps=min(job.steps, _PROFILED_STEP))
    keys = {**next(iter(job.own_settings.values())), "train.profile": job.steps}
    with tempfile.TemporaryDirectory() as scratch:
        ours.run(job, folder, data, Path(scratch, "run"), keys)
        (file,) = Path(scratch).glob("run/profile/*.json")
        trace = file.read_bytes()
    kept.write_bytes(gzip.compress(trace, compresslevel=3))
    return summary(json.loads(trace)["traceEvents"])


def summary(events: list[dict]) -> dict:
    """The device's work by name or, without a device, the outermost operators on the host."""
    timed = sorted((e for e in events if e.get("ph") == "X"), key=lambda e: (e["ts"], -e["dur"]))
    on_device = [event for event in timed if event.get("cat") in _ON_DEVICE]
    on_host = [e for e in timed if e.get("cat") == "cpu_op" and e["name"].startswith("aten::")]
    totals, calls, busy, reached = collections.Counter(), collections.Counter(), 0.0, 0.0
    for event in on_device or on_host:
        end = event["ts"] + event["dur"]
        if on_device or end > reached:
            totals[event["name"]] += event["dur"]
            calls[event["name"]] += 1
        busy += max(end - max(event["ts"], reached), 0)
        reached = max(reached, end)
    span = reached - min(event["ts"] for event in on_device + on_host)
    runtime = [event["name"] for event in timed if event.get("cat") == "cuda_runtime"]
    return {
        "step_ms": span / 1e3,
        "busy_share": busy / span,
        "launches": sum(event["cat"] == "kernel" for event in on_device),
        # The profiler itself waits for the whole device, and a step only for a stream.
        "syncs": sum(name.endswith(("StreamSynchronize", "EventSynchronize")) for name in runtime),
        "largest": [
            {"name": name, "calls": calls[name], "ms": microseconds / 1e3}
            for name, microseconds in totals.most_common(40)
        ],
    }


def tiny_data(folder: Path) -> Path:
    """Write a few rows under the names of the jobs' files."""
    sums = [(f"What is {n} + {3 * n}?", str(4 * n)) for n in range(12)]
    tool = {"type": "function", "function": {"name": "add"}}
    calls = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        | {"tools": [tool]}
        for q, a in sums
    ]
    texts = {
        "gpu-lora": [json.dumps({"question": q, "answer": a}) for q, a in sums],
        "gpu-tools": list(map(json.dumps, calls)),
        "gpu-pretrain": [f"{q} {a}." for q, a in sums] * 20,
    }
    for name, lines in texts.items():
        (folder / JOBS[name].file).write_text("\n".join(lines))
    return folder
