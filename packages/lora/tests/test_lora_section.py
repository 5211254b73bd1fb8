"""What the `lora` section selects, and what it refuses."""

import pytest

import support
from meshloom.core import api
from meshloom.core.setup.run_setup import set_up_run


def _design(folder, lora, *overrides):
    return set_up_run(support.tiny_recipe(folder, f"lora={{{lora}}}", *overrides), 1)


def _ranks(plan):
    factors = (weight for weight in plan.params if weight.name.endswith(".lora_A"))
    return {w.name.removeprefix("model.layers.")[:-7]: w.rule.shape[0] for w in factors}


def test_wildcards_exclusions_and_the_longest_pattern(tmp_path):
    lora = (
        "target_modules: 'model.layers.{*}.q_proj, 0.mlp.up_proj', "
        "exclude_modules: [layers.2, 3.self_attn.q_proj], "
        "rank_pattern: {1.self_attn.q_proj: 3, q_proj: 2}"
    )
    expected = {"0.self_attn.q_proj": 2, "0.mlp.up_proj": 8, "1.self_attn.q_proj": 3}
    assert _ranks(_design(tmp_path, lora)) == expected


def test_a_default_target_may_be_excluded(tmp_path):
    names = _ranks(_design(tmp_path, "exclude_modules: k_proj"))
    assert {name.rpartition(".")[2] for name in names} == {"q_proj", "v_proj"}


@pytest.mark.parametrize("allowed", ["[Linear]", "[torch.nn.Linear]", "['{*}_proj']"])
def test_the_allow_list_takes_types_and_names(tmp_path, allowed):
    assert len(_ranks(_design(tmp_path, f"lora_target_modules_support: {allowed}"))) == 12


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ("rank: 0", "lora.rank"),
        ("dropout: 1", "lora.dropout"),
        ("target_modules: []", "lora.target_modules"),
        ("use_dora: maybe", "lora.use_dora"),
        ("rank_pattern: {q_proj: 0}", "lora.rank_pattern"),
        ("eva_rho: 3", "eva_rho needs init_lora_weights=eva"),
        ("init_lora_weights: eva, eva_rho: 0.5", "lora.eva_rho"),
        ("target_parameters: [down_proj]", "no weight of fused experts .* The model has none"),
        ("target_parameters: [down_proj], dropout: 0.1", "takes no dropout"),
        ("quantize: fp4", "nf4"),
        ("loftq_iter: 2", "needs init_lora_weights=loftq"),
        ("init_lora_weights: lofty", "should be true, false, gaussian"),
        ("init_lora_weights: pissa_niter_x", "pissa_niter_N"),
        ("init_lora_weights: olora, pretrained_lora_path: x", "remove one of them"),
        ("init_lora_weights: orthogonal, rank: 3", "needs an even rank"),
        ("init_lora_weights: pissa, rank: 33", "needs a rank of at most"),
        ("target_modules: [q_proj, v_prj]", "'v_prj' matches no .* Did you mean 'v_proj'"),
        ("exclude_modules: [mpl]", "exclude_modules: 'mpl' matches no module"),
        ("modules_to_save: [lm_haed]", "Did you mean 'lm_head'"),
        ("alpha_pattern: {o_proj: 1}", "alpha_pattern: 'o_proj' matches no adapted layer"),
        ("target_modules: [up_proj], modules_to_save: [mlp]", "every layer that 'up_proj'"),
        ("exclude_modules: [self_attn]", "leave no layer"),
        ("lora_target_modules_support: [Embedding, q_proj]", r"allow \S*k_proj \(Linear\)"),
        ("target_modules: [embed_tokens], use_dora: true", "is an embedding"),
    ],
)
def test_refusals(tmp_path, lora, message):
    with pytest.raises(api.UserError, match=message):
        _design(tmp_path, lora)


def test_two_adapters_are_refused(tmp_path):
    with pytest.raises(api.UserError, match="two adapters"):
        _design(tmp_path, "rank: 2", "transforms=[lora]")
