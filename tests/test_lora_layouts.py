"""Each kind of adapter gives the loss, the gradients and the weights of one process."""

import math

import pytest

import support
from support import SGD

pytestmark = pytest.mark.distributed

EVERY_LAYER = "lora={rank: 4, alpha: 2, target_modules: all-linear, loraplus_lr_ratio: 2}"
KINDS = {
    "pissa-dora": ("lora.init_lora_weights=pissa", "lora.use_dora=true"),
    "eva": ("lora.init_lora_weights=eva",),
    "corda": ("lora.init_lora_weights=corda", "lora.use_dora=true"),
    "orthogonal": ("lora.init_lora_weights=orthogonal", "lora.modules_to_save=[lm_head]"),
    "tokens": ("lora.trainable_token_indices=[200, 3, 131, 130, 66]",),
    # The second tensor rank holds none of these.
    "tied-tokens": (
        "model.config.tie_word_embeddings=true",
        "lora.trainable_token_indices=[66, 3]",
    ),
    "tied-ends": (
        "model.config.tie_word_embeddings=true",
        "lora.target_modules=[embed_tokens, lm_head]",
        "lora.init_lora_weights=false",
        "lora.alpha=0.2",
    ),
}
EXPERTS = ("lora.target_parameters=[gate_up_proj, down_proj]", "lora.init_lora_weights=false")
NAMED = ("lora.target_modules=[gate, gate_proj, up_proj, down_proj]", EXPERTS[1])
SCALED = ("lora.target_modules=[embed_tokens, q_proj]", EXPERTS[1], "lora.alpha=0.2")
GATE = [
    ("experts", "qwen3_moe", "tp"),
    ("pissa-dora", "llama", "tp"),
    ("tied-ends", "llama", "tp"),
    ("eva", "llama", "tp"),
    ("tokens", "llama", "tp"),
]
REST = [
    *((kind, "llama", sizes) for kind in KINDS for sizes in ("dp_shard", "pp", "cp")),
    ("orthogonal", "llama", "tp"),
    ("tied-tokens", "llama", "tp"),
    ("tied-tokens", "llama", "tp pp dp_shard"),
    ("pissa-dora", "llama", "tp dp_shard"),
    ("pissa-dora", "gpt2", "tp"),
    ("corda", "gpt2", "tp"),
    *(("experts", "qwen3_moe", sizes) for sizes in ("dp_shard ep", "dp_shard", "pp")),
    *(("named", "qwen3_moe", sizes) for sizes in ("tp", "dp_shard ep")),
    *(("scaled", "gemma3_text", sizes) for sizes in ("tp", "pp dp_shard")),
    ("eva", "qwen3_moe", "dp_shard ep"),
    ("pissa-dora", "qwen3_moe", "dp_shard ep"),
]


@pytest.mark.parametrize(
    ("kind", "family", "sizes"),
    [*GATE, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in REST)],
)
def test_layout(tmp_path, kind, family, sizes):
    def run(name, layout, nproc):
        settings = (
            *SGD,
            EVERY_LAYER,
            *(KINDS | {"named": NAMED, "scaled": SCALED}).get(kind, EXPERTS),
            *(f"parallel.{size}=2" for size in layout),
        )
        return support.train(support.tiny_recipe(tmp_path / name, *settings, family=family), nproc)

    layout = sizes.split()
    nproc = math.prod(2 for size in layout if size != "ep")
    support.assert_same_run(run("many", layout, nproc), run("one", (), 1))


@pytest.mark.exhaustive
def test_compiled_dora_sums_its_norms_over_tensor_ranks(tmp_path):
    settings = (*SGD, EVERY_LAYER, *KINDS["pissa-dora"], "model.config.num_hidden_layers=1")
    recipe = support.tiny_recipe(
        tmp_path / "many", *settings, "train.compile=true", "parallel.tp=2"
    )
    support.assert_same_run(
        support.train(recipe, 2), support.train(support.tiny_recipe(tmp_path, *settings))
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [*KINDS, "experts"])
@pytest.mark.parametrize("nproc", [1, 2])
def test_mixed_precision_with_recompute_stays_near_fp32(tmp_path, kind, nproc):
    settings = (*SGD, EVERY_LAYER, *KINDS.get(kind, EXPERTS), "train.recompute=full")
    family = "llama"
    if kind == "experts":  # with all of them chosen, rounding cannot change a token's route
        family, settings = "qwen3_moe", (*settings, "model.config.num_experts_per_tok=4")
    exact = support.train(support.tiny_recipe(tmp_path / "exact", *settings, family=family))
    recipe = support.tiny_recipe(tmp_path, *settings, "train.precision=bf16-mixed", family=family)
    run = support.train(recipe, nproc)
    assert support.values_of(run) == pytest.approx(support.values_of(exact), rel=0.01)
    support.assert_close(support.first_gradients(run), support.first_gradients(exact), 0.1)
