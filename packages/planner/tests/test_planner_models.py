"""Parameters and FLOPs are compared with transformers' own models."""

import pytest

from meshloom.planner import Job, Layout, LoraSpec, PlanError, read_cluster, read_model, search
from meshloom.planner.cost.estimate import model_flops
from meshloom.planner.cost.sizes import held_by_block

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 211,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LATENT = {"kv_lora_rank": 20, "num_key_value_heads": 6, "first_k_dense_replace": 1}
TOWER = {"hidden_size": 32, "intermediate_size": 56, "patch_size": 4}
CASES = [
    ("llama", SIZES),
    ("llama", SIZES | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("qwen2", SIZES),
    ("qwen3", SIZES | {"head_dim": 16}),
    ("qwen3_moe", SIZES | EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    ("mixtral", SIZES | {"num_local_experts": 4}),
    ("deepseek_v3", SIZES | LATENT | {"q_lora_rank": 28, "n_routed_experts": 16}),
    ("deepseek_v3", SIZES | LATENT | {"q_lora_rank": None, "n_shared_experts": 2}),
    ("gpt2", {"n_embd": 48, "n_layer": 3, "n_head": 4, "n_positions": 70, "vocab_size": 211}),
    (
        "qwen3_vl",
        {
            "text_config": SIZES,
            "vision_config": TOWER
            | {"depth": 3, "num_heads": 4, "out_hidden_size": 48, "deepstack_visual_indexes": [1]},
        },
    ),
    (
        "idefics3",
        {
            "text_config": SIZES | {"model_type": "llama"},
            "vision_config": TOWER | {"num_hidden_layers": 2, "num_attention_heads": 4},
        },
    ),
]


def build(kind, sizes):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    auto = "AutoModelForImageTextToText" if "text_config" in sizes else "AutoModelForCausalLM"
    with torch.device("meta"):
        return getattr(transformers, auto).from_config(config, attn_implementation="eager")


@pytest.mark.parametrize(("kind", "sizes"), CASES)
def test_parameters_equal_transformers(kind, sizes):
    module = build(kind, sizes)
    assert read_model(module.config.to_dict()).parameters == module.num_parameters()


def test_flops_equal_torchs_count():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    module = build("llama", SIZES).to_empty(device="cpu")
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(2, 32, dtype=torch.long)).logits.sum().backward()
    masked = 4 * 2 * 32 * 6 * 16 * 2 * 48  # Eager attention computes the other half of the scores.
    job = Job(read_model(module.config.to_dict()), seq_len=32, batch_size=2)
    assert model_flops(job) + masked == pytest.approx(counter.get_total_flops(), rel=0.005)


@pytest.mark.parametrize("targets", [None, ("q_proj", "down_proj")])
def test_adapter_parameters_equal_pefts(targets):
    import peft

    module = build("llama", SIZES)
    job = Job(read_model(module.config.to_dict()), 32, 2, lora=LoraSpec(4, targets=targets))
    adapted = peft.get_peft_model(
        module, peft.LoraConfig(r=4, target_modules=targets or "all-linear")
    )
    held = held_by_block(job, Layout(32), job.model.blocks[0])
    assert 4 * held.trained == adapted.get_nb_trainable_parameters()[0]


def test_a_folder_and_a_file_give_the_same_model(llama, stored, tmp_path):
    assert read_model(stored("config.json", llama)) == read_model(tmp_path) == read_model(llama)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mamba_n_heads": 8}, "with its mamba_n_heads, the keys alone do not describe"),
        ({"layer_types": ["conv", "full_attention"]}, "with its layer_types"),
        ({"layer_norm_eps": 1e-5}, "with its layer_norm_eps"),
        ({"hidden_size": None}, "hidden_size: Field required"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_experts": 2, "num_experts_per_tok": 3}, "exceeds the 2 experts"),
        ({"vision_config": {"depth": 2}}, "vision_config: hidden_size"),
    ],
)
def test_a_bad_config_names_its_field(llama, change, message):
    with pytest.raises(PlanError, match=message):
        read_model(llama | change)


def test_offloading_a_quantised_base_asks_for_its_quantised_size(llama):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    job = Job(read_model(llama | sizes), 4096, 8, lora=LoraSpec(16, base_bits=4))
    ends = 2 * 128256 * 8192
    factors = 80 * 16 * (2 * 2 * 8192 + 2 * (8192 + 1024) + 3 * (8192 + 28672))
    gib = ((job.model.parameters - ends) * 4.5 / 8 + 2 * ends + 16 * factors) / 2**30
    with pytest.raises(PlanError, match=f"with {gib:.0f} GiB of host memory"):
        search(job, read_cluster("rtx-4090:2"))
