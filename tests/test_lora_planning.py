"""The planner's memory for the settings of the `lora` section, against the dry run."""

import pytest

import support
from meshloom.core import api, dry_run
from meshloom.core.recipe import registry

SMALL = (
    "model.config={hidden_size: 128, head_dim: 32, intermediate_size: 384, num_hidden_layers: 4, "
    "num_attention_heads: 4, num_key_value_heads: 2, vocab_size: 2003}",
    "data.max_length=128",
    "train={batch_size: 4, micro_batch_tokens: 128, precision: fp32, accelerator: cpu}",
    "train.recompute=none",
    "lora.target_modules=all-linear",
)
MOE = ("model.config.num_experts=8", "model.config.moe_intermediate_size=96")
MOE += ("model.config.num_experts_per_tok=2",)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, ("lora.quantize=nf4", "lora.use_dora=true", "lora.modules_to_save=[lm_head]")),
        slow(2, ("lora.quantize=int8", "train.precision=bf16-mixed")),
        slow(1, ("lora.init_lora_weights=loftq", "lora.target_modules=[q_proj, up_proj]")),
        slow(1, ("lora.init_lora_weights=pissa", "lora.dropout=0.1", "lora.rank=32")),
        slow(1, ("lora.trainable_token_indices=[5]", "model.config.vocab_size=20000")),
        slow(1, (*MOE, "lora.quantize=nf4")),
        slow(1, (*MOE, "lora.target_parameters=[gate_up_proj, down_proj]")),
        slow(1, (*MOE, "lora.target_modules=[gate_proj, up_proj, down_proj]", "lora.rank=32")),
        slow(2, ("parallel={pp: 2, schedule: zbv}", "train.recompute=selective")),
        slow(1, ("train.fuse=false",)),
    ],
)
def test_predicted_memory_is_within_5_percent(tmp_path, ranks, overrides):
    family = "qwen3_moe" if MOE[0] in overrides else "llama"
    recipe = support.tiny_recipe(tmp_path, *SMALL, *overrides, family=family)
    planning = registry.PLANNERS.load("search")().build()
    machine = api.Machine("cpu", ranks, ranks, memory_gib=16, cores=2)
    predicted = planning.predict(api.Workload.of(recipe, read_data=False), machine)
    measured = max(dry_run(recipe, ranks, rank).peak_memory_mb for rank in range(recipe.sizes.pp))
    assert predicted.peak_memory_mb == pytest.approx(measured, rel=0.05)
