"""Evaluation loss on GSM8K after a short LoRA fine-tune, by initialisation.

    python benchmarks/lora_starts.py gsm8k_test.jsonl

Each run trains SmolLM2-135M-Instruct in fp32 (rank 16, alpha 16, all linear layers, AdamW at a
constant 2e-4) on the same first rows of the file, and is evaluated on the answers of its last.
`--only` takes names of rows. Each row of the table is printed when its run ends.
"""

import argparse
import tempfile
from pathlib import Path

from meshloom.core import evaluate, parse_recipe, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = ("true", "false", "gaussian", "orthogonal", "olora", "pissa", "pissa_niter_4")
CALIBRATED = {"calibration_tokens": 2048}
STARTS = {
    **{name: {"init_lora_weights": name} for name in PLAIN},
    **{name: {"init_lora_weights": name, **CALIBRATED} for name in ("eva", "corda")},
    "int8": {"quantize": "int8"},
    "nf4": {"quantize": "nf4"},
    "loftq": {"quantize": "nf4", "init_lora_weights": "loftq"},
}
UNTRAINED = ("true", "nf4", "loftq")


def loss_after(start: dict, steps: int, options: argparse.Namespace) -> float:
    rows = options.data.read_text("utf-8").splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.jsonl").write_text("".join(rows[: -options.eval_rows]), "utf-8")
        (folder / "eval.jsonl").write_text("".join(rows[-options.eval_rows :]), "utf-8")
        size = {"steps": steps or 1, "batch_size": options.batch_size}
        recipe = {
            "model": {"source": MODEL},
            "data": {"train": str(folder / "train.jsonl"), "shuffle": False},
            "lora": {"rank": 16, "alpha": 16, "target_modules": "all-linear", **start},
            "optimizer": {"lr": 2e-4 if steps else 0},
            "lr_schedule": {"type": "constant", "warmup_steps": 0},
            "train": {**size, "precision": "fp32"},
            "output": str(folder / "run"),
        }
        run = train(parse_recipe(recipe)).folder
        return evaluate(run, [f"data.eval={folder / 'eval.jsonl'}"])["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--eval-rows", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=STARTS, default=STARTS)
    options = parser.parse_args()
    print(f"| Start | Before training | After {options.steps} steps |\n|---|---|---|")
    for name in options.only:
        before = f"{loss_after(STARTS[name], 0, options):.3f}" if name in UNTRAINED else ""
        after = loss_after(STARTS[name], options.steps, options)
        print(f"| `{name}` | {before} | {after:.3f} |", flush=True)


if __name__ == "__main__":
    main()
