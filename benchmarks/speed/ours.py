"""meshloom's side of a job, and the files that both sides start from."""

import json
import time
from pathlib import Path

from jobs import ALPHA, RANK, SMOLLM, Job

from meshloom.core import api, parse_recipe, train
from meshloom.core.recipe.loading import with_overrides


def recipe_values(job: Job, folder: Path, data: Path) -> dict:
    lora = {"rank": RANK, "alpha": ALPHA, "target_modules": "all-linear"}
    return {
        "model": {
            "source": str(folder / "model") if job.config else SMOLLM,
            "tokenizer": job.tokenizer or ("bytes" if job.config else None),
        },
        "data": {"train": str(data / job.file), "shuffle": False, **job.data},
        "objective": {"type": job.objective},
        "lora": lora if job.lora else None,
        "optimizer": {"lr": job.lr},
        "lr_schedule": {"type": "constant", "warmup_steps": 0},
        "train": {
            "steps": job.steps,
            "batch_size": job.batch,
            "precision": "bf16-mixed" if job.gpu else "fp32",
            "accelerator": "cuda" if job.gpu else "cpu",
        },
    }


def prepare(job: Job, folder: Path, data: Path) -> None:
    """Write the examples' tokens and labels, any random model, and the adapter's first values."""
    import torch
    import transformers

    recipe = parse_recipe(recipe_values(job, folder, data))
    prepared = recipe.data.build(recipe.data_context(show_progress=False))
    rows = [
        {"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist(), "parts": e.documents}
        for e in prepared.train.read(0, 0, job.steps * job.batch)
    ]
    (folder / "examples.json").write_text(json.dumps(rows))
    if not job.config:
        return
    sizes = {"vocab_size": prepared.tokenizer.vocab_size, "max_position_embeddings": 8192}
    torch.manual_seed(0)
    with torch.device("cuda" if job.gpu else "cpu"):
        config = transformers.LlamaConfig(**{**sizes, **job.config})
        dtype = torch.bfloat16 if job.gpu and job.lora else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder / "model")


def first_adapter(job: Job, folder: Path, data: Path) -> None:
    """A step at no learning rate exports the values that meshloom's adapter starts from."""
    values = recipe_values(job, folder, data)
    keys = "train.steps=1", "train.batch_size=1", "optimizer.lr=0", f"output={folder / 'start'}"
    train(parse_recipe(with_overrides(values, keys)))


class Clock(api.Callback):
    """Writes down when the first step starts."""

    def build(self) -> api.Listener:
        return _Clock()


class _Clock(api.Listener):
    def on_start(self, run: api.RunView) -> None:
        (run.folder / "started").write_text(str(time.time()))


def run(job: Job, folder: Path, data: Path, output: Path, keys: dict) -> dict:
    overrides = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    values = with_overrides(recipe_values(job, folder, data), [*overrides, f"output={output}"])
    train(parse_recipe(values).with_values({"callbacks": {"clock": Clock()}}), job.ranks)
    lines = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))
    return {
        "started": float((output / "started").read_text()),
        "seconds": [line["step_time_s"] for line in lines],
        "losses": [line["loss"] for line in lines],
        "peak": lines[-1]["peak_memory_mb"] * 2**20,
        "flops": [line["tflops"] * 1e12 * line["step_time_s"] for line in lines],
        "mfu": lines[-1]["mfu"],
    }
