"""Compare the planner's peak memory with the trainer's own count of live tensors.

    python benchmarks/planner_memory.py                       # real steps on CPU ranks
    python benchmarks/planner_memory.py --dry-run 8B_DIR 70B_DIR  # folders with a config.json

The exit status is 1 if any prediction is off by more than 5%.
"""

import argparse
import sys

import numpy as np

from meshloom.core import api
from meshloom.core.distributed import launcher
from meshloom.core.distributed.context import init_distributed
from meshloom.core.recipe import registry
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.workflows.dry_run import dry_run, peak_of_a_step
from meshloom.core.workflows.launch import find_hardware

TOLERANCE = 0.05
PRELOAD = [
    "meshloom.core.workflows.dry_run",
    "meshloom.data.plugin.adapters",
    "meshloom.hf.families.gpt2",
    "meshloom.hf.families.qwen3",
]
SMALL = "hidden_size: 128, num_hidden_layers: 4, num_attention_heads: 4, vocab_size: 2003"
MODELS = {
    "llama": f"{{{SMALL}, num_key_value_heads: 2, intermediate_size: 448}}",
    "qwen3": f"{{{SMALL}, num_key_value_heads: 2, intermediate_size: 384, head_dim: 64, "
    "tie_word_embeddings: true}",
    "qwen3_moe": f"{{{SMALL}, num_key_value_heads: 2, head_dim: 32, moe_intermediate_size: 96, "
    "num_experts: 8, num_experts_per_tok: 2}",
    "gpt2": "{n_embd: 128, n_layer: 4, n_head: 4, n_positions: 256, vocab_size: 2003}",
}
DEFAULTS = (
    "data.max_length=128 train.batch_size=8 train.micro_batch_tokens=256 train.precision=fp32"
)
LORA = "lora.rank=8 lora.target_modules=all-linear"
EXPERTS = "lora.target_parameters=[gate_up_proj,down_proj]"
BF16 = "train.precision=bf16-mixed"
CASES = [
    ("llama", 1, ""),
    ("llama", 1, "train.micro_batch_tokens=1024"),
    ("llama", 1, "train.recompute=selective"),
    ("llama", 1, "train.recompute=full"),
    ("llama", 1, LORA),
    ("llama", 1, BF16),
    ("llama", 2, ""),
    ("llama", 2, BF16),
    ("llama", 2, "parallel.zero_stage=0"),
    ("llama", 2, "parallel.zero_stage=1"),
    ("llama", 2, "parallel.zero_stage=2"),
    ("llama", 2, f"{LORA} {BF16}"),
    ("llama", 2, "parallel.tp=2"),
    ("llama", 2, "parallel.cp=2"),
    ("llama", 2, "parallel.pp=2"),
    ("llama", 2, "parallel.pp=2 parallel.schedule=gpipe"),
    ("llama", 2, "parallel.pp=2 parallel.schedule=interleaved"),
    ("llama", 2, "parallel.pp=2 parallel.schedule=zero_bubble"),
    ("llama", 2, "parallel.pp=2 parallel.schedule=zbv"),
    ("llama", 2, "parallel.pp=2 parallel.schedule=dualpipev"),
    ("llama", 2, "parallel.pp=2 parallel.stages=[{layers:3,recompute:[full,selective,none]},1]"),
    ("llama", 4, "parallel.pp=2"),
    ("llama", 4, "parallel.tp=2"),
    ("llama", 4, "parallel.dp_replicate=2 train.batch_size=16"),
    ("qwen3", 1, ""),
    ("qwen3", 1, "lora.rank=8"),
    ("qwen3", 2, "train.recompute=full"),
    ("qwen3", 2, "parallel.pp=2"),
    ("qwen3", 4, "parallel.tp=2 parallel.cp=2"),
    ("qwen3_moe", 1, ""),
    ("qwen3_moe", 2, ""),
    ("qwen3_moe", 2, "parallel.ep=2"),
    ("gpt2", 1, ""),
    ("gpt2", 2, "parallel.tp=2"),
    ("llama", 2, "parallel.pp=2 train.batch_size=48"),
    ("llama", 2, "parallel.pp=2 train.batch_size=48 parallel.schedule=interleaved"),
    ("llama", 2, "parallel.pp=2 train.batch_size=48 parallel.schedule=zbv train.recompute=full"),
    ("llama", 2, f"parallel.pp=2 parallel.schedule=zero_bubble {LORA}"),
    ("llama", 4, f"parallel.pp=2 {BF16} train.recompute=selective"),
    ("llama", 2, f"parallel.zero_stage=0 {BF16} train.recompute=full"),
    ("llama", 2, "train.batch_size=2 data.max_length=16"),
    ("llama", 1, "train.batch_size=2 data.max_length=16"),
    ("llama", 1, f"{BF16} train.recompute=full"),
    ("qwen3", 1, "model.config.vocab_size=40000 train.recompute=selective"),
    ("qwen3", 2, "model.config.vocab_size=40000"),
    ("qwen3_moe", 1, "train.recompute=full"),
    ("qwen3_moe", 2, f"{LORA} parallel.tp=2"),
    ("gpt2", 1, LORA),
    ("llama", 2, "parallel.pp=2 parallel.schedule=zero_bubble train.recompute=selective"),
    ("llama", 2, "parallel.pp=2 parallel.schedule=dualpipev train.recompute=full"),
    ("llama", 1, "train.fuse=false"),
    ("llama", 1, f"{LORA} lora.quantize=nf4"),
    ("llama", 2, f"{LORA} lora.quantize=nf4 {BF16} train.recompute=full"),
    ("llama", 1, f"{LORA} lora.quantize=int8 train.batch_size=2 data.max_length=16"),
    ("llama", 1, f"{LORA} lora.use_dora=true lora.init_lora_weights=pissa"),
    ("llama", 1, f"{LORA} lora.dropout=0.1 lora.init_lora_weights=eva"),
    ("llama", 1, f"{LORA} lora.modules_to_save=[embed_tokens,lm_head] {BF16}"),
    ("qwen3", 2, "lora.modules_to_save=[lm_head] model.config.vocab_size=40000"),
    ("qwen3", 1, "lora.trainable_token_indices=[5,6] model.config.vocab_size=40000"),
    ("qwen3_moe", 1, f"{LORA} lora.quantize=nf4"),
    ("qwen3_moe", 1, f"{LORA} {EXPERTS}"),
    ("qwen3_moe", 2, f"{LORA} {EXPERTS} lora.quantize=nf4"),
]
LARGE = "data.max_length=8192 train.micro_batch_tokens=8192 train.precision=bf16-mixed"
LARGE_CASES = [
    (0, 8, "train.batch_size=8"),
    (0, 8, "train.batch_size=16 train.recompute=selective"),
    (0, 8, f"train.batch_size=8 {LORA} train.recompute=full"),
    (0, 16, "train.batch_size=4 parallel.tp=2 parallel.cp=2"),
    (1, 64, "train.batch_size=64 train.recompute=full"),
    (1, 64, "train.batch_size=8 parallel.tp=8 train.recompute=selective"),
    (1, 64, "train.batch_size=8 parallel.tp=4 parallel.pp=8 train.recompute=full"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", nargs=2, metavar="FOLDER")
    parser.add_argument("--only", type=int, nargs="+", help="Positions in the list of cases.")
    options = parser.parse_args()
    launcher.preload(PRELOAD)
    errors = []
    for index, (model, ranks, keys) in enumerate(LARGE_CASES if options.dry_run else CASES):
        if options.only and index not in options.only:
            continue
        if options.dry_run:
            recipe = recipe_of([f"model.source={options.dry_run[model]}"], f"{LARGE} {keys}")
            ends = {0, ranks - ranks // recipe.sizes.pp}
            measured = max(dry_run(recipe, ranks, rank).peak_memory_mb for rank in ends)
            model = options.dry_run[model].rstrip("/").rpartition("/")[2]
        else:
            words = [f"model.family={model}", f"model.config={MODELS[model]}"]
            recipe = recipe_of(words, f"{DEFAULTS} {keys}")
            if recipe.sizes.ep > 1:  # With real tensors the peak depends on each step's routing.
                measured = dry_run(recipe, ranks).peak_memory_mb
            else:
                measured = max(launcher.run_ranks(ranks, peak_on_rank, recipe)) / 2**20
        predicted = predict(recipe, ranks)
        errors.append(predicted / measured - 1)
        figures = f"{predicted:10,.2f} {measured:10,.2f} MiB {errors[-1]:+6.1%}"
        print(f"{index:2} {figures}  {model} x{ranks} {keys}", flush=True)
    sizes = np.abs(errors)
    print(f"{len(sizes)} cases: mean error {sizes.mean():.1%}, worst {sizes.max():.1%}")
    sys.exit(int(sizes.max() > TOLERANCE))


def recipe_of(words, keys):
    keys = [key.replace(":", ": ") for key in f"train.recompute=none {keys}".split()]
    return api.load_recipe(
        [*words, "train.accelerator=cpu", "optimizer.lr=1e-3", *keys], needs_data=False
    )


def predict(recipe, ranks):
    machine = api.Machine("cpu", ranks, ranks, memory_gib=64, cores=ranks)
    planning = registry.PLANNERS.load("search")().build()
    return planning.predict(api.Workload.of(recipe, read_data=False), machine).peak_memory_mb


def peak_on_rank(rank_info, recipe):
    accelerator = find_hardware(recipe, rank_info.local_world_size).accelerator
    plan = set_up_run(recipe, rank_info.world_size)
    shape = recipe.train.batch_size, recipe.data.max_length
    rows = np.random.default_rng(0).integers(plan.size.vocabulary, size=shape)
    with init_distributed(rank_info, accelerator, 300, needs_group=plan.layout.uses_fsdp):
        examples = [api.Example(row, row) for row in rows]
        return peak_of_a_step(plan, rank_info.rank, examples, accelerator, fake=False)


if __name__ == "__main__":
    main()
