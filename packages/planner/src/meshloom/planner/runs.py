"""Tables of training runs: from a row's settings to a predicted step time and peak memory."""

import csv
import io
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from meshloom.planner.cost.cluster import GIB, MAX_DEVICES, Cluster, read_cluster
from meshloom.planner.cost.configs import read_model
from meshloom.planner.cost.estimate import estimate
from meshloom.planner.cost.job import Framework, Job, Layout, Precision, Recompute
from meshloom.planner.cost.model_shape import ModelShape
from meshloom.planner.errors import PlanError
from meshloom.planner.files import read_text, validate

PREDICTED = ("predicted_step_time_s", "predicted_peak_mem_gb")

_FRAMEWORKS: dict[str, Framework] = {
    "ultrascale": "nanotron",
    "simumax": "megatron",
    "korthikanti-via-calculon": "megatron",
    "llm-foundry": "llm-foundry",
}
_PRECISIONS: dict[str, Precision] = {
    "amp_bf16": "bf16-mixed",
    "amp_fp16": "16-mixed",
    "fp16": "16-mixed",
    "amp_fp8": "fp8",
}
# Dimensions that have no column are written in `note` as name=value, under SimuMax's names.
_NOTED = {
    "expert_num": "num_experts",
    "topk": "num_experts_per_tok",
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
    "dense_layers": "first_k_dense_replace",
}
_GPT_VOCABULARY = 51200
_Size = Annotated[int, Field(gt=0, le=1 << 30)]
_Ranks = Annotated[int, Field(gt=0, le=MAX_DEVICES)]


class _Settings(BaseModel):
    """The only columns that a prediction sees. No measured or peer's figure is among them."""

    source: str = ""
    framework: Framework | None = None
    hidden: _Size
    layers: _Size
    heads: _Size
    kv_heads: _Size | None = None
    ffn: _Size | None = None
    vocab: _Size = _GPT_VOCABULARY
    seq_len: _Size
    gpu: str = ""
    gpu_mem_gb: float | None = None
    n_gpus: _Ranks
    gpus_per_node: _Ranks | None = None
    dp: _Ranks | None = None
    zero_stage: int = Field(0, ge=0, le=3)
    tp: _Ranks = 1
    pp: int = Field(1, gt=0, le=4096)
    vpp: int = Field(1, gt=0, le=256)
    cp: _Ranks = 1
    ep: _Ranks = 1
    sequence_parallel: bool | Annotated[int, Field(ge=0, le=1)] = True
    micro_batch: _Size
    global_batch: _Size
    recompute: Recompute = "none"
    attention_kernel: str = ""
    precision: Literal[Precision, "amp_bf16", "amp_fp16", "fp16", "amp_fp8"] = "bf16"
    note: str = ""


class TableRun(NamedTuple):
    """One row of a table of runs, as the arguments of `estimate`."""

    job: Job
    layout: Layout
    cluster: Cluster


def read_run(
    row: Mapping[str, Any], where: str = "The row", cluster: Cluster | None = None
) -> TableRun:
    """Turn a row's settings into a job, a layout and a cluster. A blank cell is unknown."""
    run = _settings(row, where)
    try:
        job = _job(run)
        return TableRun(job, _layout(run, job), cluster or _cluster(run))
    except PlanError as error:
        raise PlanError(f"{where}: {error}") from None


def estimate_runs(path: str | Path, cluster: Cluster | None = None) -> list[dict[str, str]]:
    """Return a CSV file's rows with the `PREDICTED` columns added. Memory is in GiB.

    `cluster` takes the place of the preset that each row's `gpu` names.
    """
    rows = []
    strange: set[str] = set()
    for line, row in read_table(path):
        where = f"{path}, line {line}"
        run = _settings(row, where)
        if run.source and not run.framework and run.source not in {*_FRAMEWORKS, *strange}:
            strange.add(run.source)
            logging.getLogger("meshloom").warning(
                "%s: the source %r is taken to run meshloom. Name another in a column `framework`.",
                *(where, run.source),
            )
        job, layout, hardware = read_run(row, where, cluster)
        try:
            result = estimate(job, layout, hardware)
        except PlanError as error:
            raise PlanError(f"{where}: {error}") from None
        figures = f"{result.step_time:.6g}", f"{result.peak_memory / GIB:.5g}"
        rows.append(row | dict(zip(PREDICTED, figures, strict=True)))
    return rows


def read_table(path: str | Path) -> list[tuple[int, dict[str, str]]]:
    """Return (line number, row) pairs. The header is the first line that names `seq_len`."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    start = next((n for n, line in enumerate(lines) if "seq_len" in line.lower()), None)
    if start is None:
        raise PlanError(f"{path} has no header with the column `seq_len`. Is it a table of runs?")
    reader = csv.reader(lines[start:], delimiter=max(",;\t|", key=lines[start].count))
    try:
        records = [(start + reader.line_num, r) for r in reader if any(map(str.strip, r))]
    except csv.Error as error:
        raise PlanError(f"{path}, line {start + reader.line_num}: {error}.") from None
    header = records[0][1]
    names = [name.strip().lower() for name in header if name.strip()]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise PlanError(f"{path} has two columns named {repeated[0]!r}. Remove one.")
    if len(records) == 1:
        raise PlanError(f"{path} has a header but no runs.")
    for line, record in records:
        if any(map(str.strip, record[len(header) :])):
            raise PlanError(
                f"{path}, line {line} has more cells than the header. Check its quotes."
            )
    padding = [""] * len(header)
    return [(line, dict(zip(header, r + padding, strict=False))) for line, r in records[1:]]


def _settings(row: Mapping[str, Any], where: str) -> _Settings:
    cells = {str(key).strip().lower(): str(value).strip() for key, value in row.items()}
    given = {key: value for key, value in cells.items() if value not in ("", "None", "nan")}
    for key in ("source", "framework", "recompute", "precision"):
        given |= {key: given[key].lower()} if key in given else {}
    return validate(_Settings, given, where)


def _job(run: _Settings) -> Job:
    framework = run.framework or _FRAMEWORKS.get(run.source, "meshloom")
    gpt = run.source.startswith("korthikanti") or framework == "llm-foundry"
    config = {
        "model_type": "gpt2" if gpt else "llama",
        "n_embd" if gpt else "hidden_size": run.hidden,
        "num_hidden_layers": run.layers,
        "num_attention_heads": run.heads,
        "num_key_value_heads": run.kv_heads,
        "intermediate_size": run.ffn,
        "vocab_size": run.vocab,
        "max_position_embeddings": run.seq_len,
        # The Ultra-Scale sweep ties the embeddings of its models below 8B.
        "tie_word_embeddings": gpt or (run.source == "ultrascale" and run.hidden < 4096),
        **{_NOTED[k]: v for k, v in re.findall(r"(\w+)=(\d+)", run.note) if k in _NOTED},
    }
    precision = _PRECISIONS.get(run.precision) or run.precision
    return Job(
        read_model(config),
        run.seq_len,
        run.global_batch,
        precision=precision,  # type: ignore[arg-type]
        framework=framework,
        flash_attention=bool(run.attention_kernel) or framework != "megatron",
    )


def _layout(run: _Settings, job: Job) -> Layout:
    dp = run.dp or max(1, run.n_gpus // (run.tp * run.pp * run.cp))
    layout = Layout(
        micro_batch_tokens=run.micro_batch * run.seq_len,
        dp_shard=dp,
        tp=run.tp,
        pp=run.pp,
        cp=run.cp,
        ep=run.ep,
        zero_stage=run.zero_stage,
        schedule="interleaved" if run.vpp > 1 else "1f1b",
        interleave=run.vpp,
        recompute=run.recompute,
        sequence_parallel=bool(run.sequence_parallel),
    )
    if layout.devices != run.n_gpus:
        raise PlanError(f"dp x tp x pp x cp is {layout.devices}, but n_gpus is {run.n_gpus}.")
    if job.framework != "nanotron":
        return layout
    cut = _cut_by_cumulative_cost(job.model, run.pp * run.vpp)
    return replace(layout, stages=tuple((run.recompute,) * size for size in cut))


def _cut_by_cumulative_cost(model: ModelShape, cells: int) -> list[int]:
    """nanotron moves on to the next stage once the layers so far pass that stage's share."""
    costs = [model.blocks[index].active_parameters for index in model.layers]
    share = (sum(costs) + model.vocabulary * model.hidden) / cells
    sizes, cell, spent = [0] * cells, 0, 0
    for cost in costs:
        sizes[cell] += 1
        spent += cost
        cell += spent > (cell + 1) * share
    return sizes


def _cluster(run: _Settings) -> Cluster:
    if not run.gpu:
        raise PlanError("the column `gpu` is empty. Fill it, or pass a cluster.")
    preset = run.gpu.lower().replace(" ", "-")
    if preset == "a100" and run.gpu_mem_gb == 40:
        preset = "a100-40gb"
    nodes = {"devices_per_node": run.gpus_per_node} if run.gpus_per_node else {}
    return read_cluster({"preset": preset, **nodes}, run.n_gpus)
