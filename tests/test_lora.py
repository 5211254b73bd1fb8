"""Gradients, starting values and exports of adapters, against PEFT."""

import json
import re

import peft
import pytest
import safetensors.torch
import torch
import transformers
from peft.optimizers import create_loraplus_optimizer
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from peft.utils.incremental_pca import IncrementalPCA

import oracles
import support
from meshloom.core import api, export
from meshloom.core.model.initial_weights import initial_weights_of
from meshloom.core.recipe.changes import check_changes
from meshloom.core.setup import inference
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.setup.trained_model import TrainedModel
from meshloom.lora.section import LoraSettings
from support import SGD

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(5, 25)[None]
ROWS = support.token_rows(23)
STILL = (*SGD, "optimizer.lr=0", "train.steps=1")
COMMON = {"rank": 4, "alpha": 6, "target_modules": "all-linear"}
PATTERNS = {"rank_pattern": {"v_proj": 2, "0.mlp.up_proj": 6}, "alpha_pattern": {"o_proj": 1}}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "experts.down_proj"]}
ENDS = ["embed_tokens", "lm_head"]
TOKENS = [ROWS[0]["input_ids"][1], 9, 262, ROWS[1]["input_ids"][-1]]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, biases = tmp_path_factory.mktemp("sources"), {"attention_bias": True}
    layers = {"num_hidden_layers": 2}
    return {
        "llama": oracles.save_tiny(folder / "llama", tie_word_embeddings=False, **layers, **biases),
        "tied": oracles.save_tiny(folder / "tied", tie_word_embeddings=True, **layers),
        "moe": oracles.save_tiny(folder / "moe", "qwen3_moe", router_aux_loss_coef=0.0, **layers),
        "gpt2": oracles.save_tiny(folder / "gpt2", "gpt2"),
    }


def _recipe(folder, source, lora, *overrides):
    return oracles.from_source(folder, source, f"lora={json.dumps(COMMON | lora)}", *overrides)


def _train(folder, source, lora, *overrides):
    return support.train(_recipe(folder, source, lora, *overrides))


def _peft(source, lora):
    """PEFT's model for the same settings."""
    options = COMMON | lora
    torch.manual_seed(1)
    config = peft.LoraConfig(r=options.pop("rank"), lora_alpha=options.pop("alpha"), **options)
    return peft.get_peft_model(oracles.load(source), config).eval()


def _random_peft(source, lora, folder):
    """Saved, after moving every trainable parameter off its start."""
    model = _peft(source, lora)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return model


def _named(tensors):
    """From PEFT's names for parameters to ours."""
    words = {".default": "", ".modules_to_save": "", "_embedding": "", "_vector": ""}
    renamed = {}
    for name, tensor in tensors.items():
        ours = name
        for old, new in words.items():
            ours = ours.replace(old, new)
        renamed[ours] = tensor
    # `oracles.our_name` took the last word off the modules that are trained whole.
    whole = [n for n in renamed if ".lora_" not in n and not n.endswith(".bias")]
    return {f"{n}.weight" if n in whole else n: tensor for n, tensor in renamed.items()}


def _logits(run):
    return inference.load_trained(TrainedModel.open(str(run)), None).logits(IDS)


def _assert_logits(found, expected):
    assert support.relative_error(found, expected) < 1e-5


def _assert_exports(run, source):
    expected = _logits(run)
    assert support.relative_error(oracles.logits(oracles.load(source), IDS), expected) > 0.01
    for model in (oracles.load(source, run / "export"), oracles.load(export(run, merge=True))):
        _assert_logits(oracles.logits(model, IDS), expected)
    _assert_logits(inference.load_source(str(run / "export"), exact=True).logits(IDS), expected)


@pytest.mark.parametrize(
    ("source", "lora"),
    [
        ("llama", {"use_rslora": True, **PATTERNS, "exclude_modules": ["k_proj"]}),
        ("llama", {"use_dora": True, "modules_to_save": ["norm", *ENDS]}),
        ("gpt2", {"use_dora": True}),
        slow("llama", {}),
        ("tied", {"target_modules": [*ENDS, "q_proj"]}),
        slow("gpt2", {"target_modules": ["wte", "wpe", "c_proj", "lm_head"]}),
    ],
)
def test_an_adapter_by_peft_goes_on_with_pefts_gradients(tmp_path, sources, source, lora):
    model = _random_peft(sources[source], lora, folder := tmp_path / "adapter")
    run = _train(tmp_path, sources[source], lora | {"pretrained_lora_path": str(folder)}, *STILL)
    assert support.values_of(run) == [pytest.approx(oracles.backward(model, ROWS[:7]), rel=1e-6)]
    support.assert_close(support.first_gradients(run), _named(oracles.gradients(model)), 1e-5)
    expected = oracles.logits(model, IDS)
    _assert_logits(inference.load_source(str(folder), exact=True).logits(IDS), expected)
    _assert_exports(run, sources[source])


def test_fused_experts_have_pefts_gradients(tmp_path, sources):
    lora = EXPERTS | {"rank_pattern": {"down_proj": 3}}
    model = _random_peft(sources["moe"], lora, folder := tmp_path / "adapter")
    run = _train(tmp_path, sources["moe"], lora | {"pretrained_lora_path": str(folder)}, *STILL)
    assert support.values_of(run) == [pytest.approx(oracles.backward(model, ROWS[:7]), rel=1e-6)]
    found = {}
    for name, gradient in support.first_gradients(run).items():
        theirs = name.replace("gate_up_proj_", "base_layer.").replace("down_proj_", "")
        if gradient.dim() == 3:
            order = "ero->ero" if name.endswith("A") else "eor->ore"
            found[theirs] = torch.einsum(order, gradient).flatten()
        else:
            found[theirs] = gradient.flatten()
    support.assert_close(found, {n: g.flatten() for n, g in oracles.gradients(model).items()}, 1e-5)
    _assert_logits(_logits(run), oracles.logits(model, IDS))
    _assert_exports(run, sources["moe"])


@pytest.mark.parametrize("dora", [False, True])
def test_dropout_falls_where_pefts_does(tmp_path, sources, monkeypatch, dora):
    def every_other(hidden, p=0.5, training=True, inplace=False):
        return hidden * (torch.arange(hidden.shape[-1]) % 2) / (1 - p) if training and p else hidden

    monkeypatch.setattr(torch.nn.functional, "dropout", every_other)
    lora = {"use_dora": dora, "init_lora_weights": "olora"}
    run = _train(tmp_path, sources["llama"], lora | {"dropout": 0.5}, *STILL)
    model = _peft(sources["llama"], lora | {"lora_dropout": 0.5}).train()
    oracles.backward(model, ROWS[:7])
    support.assert_close(support.first_gradients(run), _named(oracles.gradients(model)), 1e-4)


def test_lora_plus_takes_pefts_step(tmp_path, sources):
    model = _random_peft(sources["llama"], {"use_dora": True}, folder := tmp_path / "adapter")
    lora = {"use_dora": True, "pretrained_lora_path": str(folder), "loraplus_lr_ratio": 4}
    run = _train(tmp_path, sources["llama"], lora, *SGD, "train.steps=1")
    oracles.backward(model, ROWS[:7])
    create_loraplus_optimizer(model, torch.optim.SGD, lr=0.1, loraplus_lr_ratio=4).step()
    support.assert_close(support.stored(run, 1), _named(oracles.parameters(model)), 1e-5)


def _products(tensors):
    """B A of each layer, which does not depend on the signs of singular vectors."""
    names = [name.removesuffix("A") for name in tensors if name.endswith(".lora_A")]
    return {name: tensors[f"{name}B"] @ tensors[f"{name}A"] for name in names}


@pytest.mark.parametrize(
    ("source", "ours", "theirs"),
    [
        ("gpt2", "PiSSA", "pissa"),
        ("llama", "olora", "olora"),
        ("llama", "pissa_niter_100", "pissa"),
        slow("llama", "pissa", "pissa"),
    ],
)
def test_a_start_from_the_weights_equals_pefts(tmp_path, sources, source, ours, theirs):
    run = _train(tmp_path, sources[source], {"init_lora_weights": ours}, *STILL)
    expected = oracles.parameters(_peft(sources[source], {"init_lora_weights": theirs}))
    found = support.stored(run, 1)
    support.assert_close(_products(found), _products(expected), 1e-4)
    assert all(found[n].norm().isclose(t.norm(), rtol=1e-4) for n, t in expected.items())
    _assert_logits(_logits(run), oracles.logits(oracles.load(sources[source]), IDS))


@pytest.mark.parametrize(("source", "method"), [("llama", "kpm"), ("gpt2", "ipm")])
def test_corda_equals_pefts(tmp_path, sources, source, method):
    tokens = sum(len(row["input_ids"]) for row in ROWS[:20])
    targets = ["c_attn", "mlp.c_proj", "lm_head"] if source == "gpt2" else ["v_proj", "up_proj"]
    lora = {"init_lora_weights": "corda", "target_modules": targets}
    ours = lora | {"corda_method": method, "calibration_tokens": tokens}
    found = support.stored(_train(tmp_path, sources[source], ours, *STILL), 1)
    model = oracles.load(sources[source])
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    config = peft.LoraConfig(
        r=4, lora_alpha=6, corda_config=CordaConfig(corda_method=method), **lora
    )
    rows = [torch.tensor([row["input_ids"]]) for row in ROWS[:20]]
    preprocess_corda(model, config, lambda: [model(ids) for ids in rows])
    expected = oracles.parameters(peft.get_peft_model(model, config))
    support.assert_close(_products(found), _products(expected), 1e-3)
    assert all(found[n].norm().isclose(t.norm(), rtol=1e-3) for n, t in expected.items())


def test_eva_hands_the_ranks_to_the_components_that_explain_most(tmp_path, sources):
    lora = {"init_lora_weights": "EVA", "use_dora": True}
    run = _train(tmp_path, sources["llama"], lora, *STILL)
    found, model = support.stored(run, 1), oracles.load(sources["llama"])
    _assert_logits(_logits(run), oracles.logits(model, IDS))
    inputs = {name.removesuffix(".lora_A"): [] for name in found if name.endswith(".lora_A")}
    for name, seen in inputs.items():
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, s=seen: s.append(x[0][0]))
    for row in ROWS:
        oracles.logits(model, torch.tensor([row["input_ids"]]))
    taken, left = [], []
    for name, seen in inputs.items():
        (pca := IncrementalPCA(n_components=8)).partial_fit(torch.cat(seen))
        a = found[f"{name}.lora_A"]
        rank = int(a.any(1).sum())
        assert (
            (a[:rank] * pca.components_[:rank]).sum(1).abs().allclose(torch.ones(rank), atol=1e-4)
        )
        taken += pca.explained_variance_ratio_[:rank].tolist()
        left += pca.explained_variance_ratio_[rank:].tolist()
    assert len(taken) == 4 * len(inputs)
    assert min(taken) >= max(left) - 1e-6


def test_the_ranks_that_eva_leaves_out_stay_unused(tmp_path, sources):
    run = _train(tmp_path, sources["llama"], {"init_lora_weights": "eva"}, "optimizer.lr=0.01")
    found = support.stored(run, 3)
    for factor, dim in (("lora_A", 1), ("lora_B", 0)):
        assert sum(t.any(dim).sum() for name, t in found.items() if name.endswith(factor)) == 4 * 14


def test_calibration_refuses_a_model_that_is_not_finite(tmp_path, sources):
    model = oracles.load(sources["llama"])
    model.model.layers[1].input_layernorm.weight.data[0] = torch.inf
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(api.UserError, match=r"inputs of model.layers.1.\S* are not finite"):
        _train(tmp_path, tmp_path / "model", {"init_lora_weights": "eva"})


@pytest.mark.parametrize("init", [True, False, "Gaussian"])
def test_drawn_factors_are_spread_as_pefts(tmp_path, sources, init):
    lora = {"init_lora_weights": init, "rank": 32}
    found = support.stored(_train(tmp_path, sources["llama"], lora, *STILL), 1)
    theirs = oracles.parameters(_peft(sources["llama"], lora))
    assert found.keys() == theirs.keys()
    levels = torch.tensor([0.1, 0.5, 0.9])
    for name, tensor in found.items():
        gap = tensor.quantile(levels) - theirs[name].quantile(levels)
        assert gap.abs().max() <= 0.4 * theirs[name].std(), name


def test_orthogonal_factors_are_not_zero_but_their_product_is(tmp_path, sources):
    run = _train(tmp_path, sources["llama"], {"init_lora_weights": "orthogonal"}, *STILL)
    found = support.stored(run, 1)
    theirs = oracles.parameters(_peft(sources["llama"], {"init_lora_weights": "orthogonal"}))
    spreads = [torch.cat([t.flatten() for t in each.values()]).std() for each in (found, theirs)]
    assert spreads[0].isclose(spreads[1], rtol=0.1)
    assert all(tensor.norm() > 0.1 for tensor in found.values())
    assert all(product.abs().max() < 1e-7 for product in _products(found).values())


@pytest.mark.parametrize(
    ("source", "lora"),
    [
        ("llama", {"init_lora_weights": "pissa_niter_1", "use_dora": True, **PATTERNS}),
        ("tied", {"modules_to_save": ["lm_head"], "init_lora_weights": "orthogonal"}),
        ("tied", {"target_modules": ["embed_tokens"], "loraplus_lr_ratio": 2}),
        slow("llama", {"init_lora_weights": "corda", "use_dora": True}),
        slow("moe", EXPERTS | {"target_parameters": ["gate_up_proj"], "alpha": 16}),
        slow("moe", {"modules_to_save": ["gate"], "alpha": 16}),
        slow("gpt2", {"init_lora_weights": "eva", "eva_rho": 1.5}),
        slow("tied", {"target_modules": ["lm_head"], "init_lora_weights": "pissa"}),
        slow("gpt2", {"init_lora_weights": "olora", "use_rslora": True}),
        *(
            slow("llama", {"init_lora_weights": init})
            for init in (True, False, "gaussian", "pissa")
        ),
    ],
)
def test_interrupt_resume_and_export(tmp_path, sources, source, lora):
    _train(tmp_path, sources[source], lora, *SGD, "train.steps=2")
    run = _train(tmp_path, sources[source], lora, *SGD)
    straight = _train(tmp_path / "straight", sources[source], lora, *SGD)
    support.assert_identical(support.stored(run, 3), support.stored(straight, 3))
    _assert_exports(run, sources[source])
    config = json.loads((run / "export/adapter_config.json").read_text())
    assert not config.keys() & {"use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
    merged = transformers.AutoConfig.from_pretrained(run / "export-merged")
    assert merged.tie_word_embeddings == (
        source in ("tied", "gpt2") and "target_modules" not in lora
    )


def _with_rows(tensors):
    return {re.sub(r"token_adapter.*", "lora_tokens", name): t for name, t in tensors.items()}


@pytest.mark.parametrize(
    ("source", "theirs"),
    [
        ("tied", TOKENS),
        ("llama", dict.fromkeys(ENDS, TOKENS)),
        slow("gpt2", TOKENS),
    ],
)
def test_trainable_tokens_have_pefts_gradients(tmp_path, sources, source, theirs):
    folder = tmp_path / "adapter"
    model = _random_peft(sources[source], {"trainable_token_indices": theirs}, folder)
    lora = {"trainable_token_indices": TOKENS, "pretrained_lora_path": str(folder)}
    run = _train(tmp_path, sources[source], lora, *STILL)
    assert support.values_of(run) == [pytest.approx(oracles.backward(model, ROWS[:7]), rel=1e-6)]
    support.assert_close(support.first_gradients(run), _with_rows(oracles.gradients(model)), 1e-5)
    _assert_logits(_logits(run), oracles.logits(model, IDS))
    _assert_exports(run, sources[source])
    merged = transformers.AutoConfig.from_pretrained(run / "export-merged")
    assert merged.tie_word_embeddings == (source != "llama")


@pytest.mark.parametrize("source", ["tied", slow("llama")])
def test_added_tokens_start_from_their_rows_and_are_all_that_moves(tmp_path, sources, source):
    support.write_rows(tmp_path / "train.jsonl", [{"input_ids": [7, 264, 9, 263, 11]}] * 7)
    lora = {"trainable_token_indices": [264, 263, 7], "init_lora_weights": "eva"}
    grown = (*SGD, "model.config.vocab_size=265", "model.strict=false", "optimizer.lr=0.5")
    _train(tmp_path, sources[source], lora, *grown, "train.steps=1")
    run = _train(tmp_path, sources[source], lora, *grown)
    _assert_exports(run, run / "export/base")
    base, merged = oracles.load(run / "export/base"), oracles.load(run / "export-merged")
    ids = torch.tensor([[7, 264, 9, 263, 11]])
    assert support.values_of(run)[0] == pytest.approx(base(ids, labels=ids).loss.item())
    for name in ("model.embed_tokens", "lm_head"):
        moved = base.get_submodule(name).weight != merged.get_submodule(name).weight
        assert moved.any(1).nonzero().flatten().tolist() == [7, 263, 264]


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"trainable_token_indices": [263]}, "set model.config.vocab_size=264"),
        ({"trainable_token_indices": [1, 1]}, "each token once"),
        ({"trainable_token_indices": [1], "target_modules": ["lm_head"]}, "Keep one of them"),
        ({"trainable_token_indices": [1], "modules_to_save": ["lm_head"]}, "Keep one of them"),
    ],
)
def test_trainable_tokens_that_cannot_be(tmp_path, sources, lora, message):
    with pytest.raises(api.UserError, match=message):
        _train(tmp_path, sources["tied"], lora)


def test_stored_tokens_must_be_in_the_config_and_in_the_vocabulary(tmp_path, sources):
    _random_peft(sources["tied"], {"trainable_token_indices": [1, 2]}, tmp_path)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    for ids, message in [([1], "no adapter_config.json with their"), ([1, 263], "fit no layer")]:
        path.write_text(json.dumps(config | {"trainable_token_indices": ids}))
        with pytest.raises(api.UserError, match=message):
            inference.load_source(str(tmp_path))


def test_what_is_frozen_already_gets_no_adapter(tmp_path, sources):
    def adapted(**lora):
        spec = set_up_run(oracles.from_source(tmp_path, sources["llama"]), 1).spec
        spec.module.model.layers[0].requires_grad_(False)
        LoraSettings(**lora).build(spec)
        return spec

    spec = adapted(target_modules="all-linear", modules_to_save="input_layernorm")
    trained = {name for name, p in spec.module.named_parameters() if p.requires_grad}
    assert len(trained) == 15
    assert all(name.startswith("model.layers.1.") for name in trained)
    weights = initial_weights_of(spec, None, strict=True, seed=0).weights
    spec.adapter.save(weights, tmp_path, "")
    theirs = oracles.parameters(oracles.load(sources["llama"], tmp_path))
    assert _named(theirs).keys() == trained
    for key in ("target_modules", "modules_to_save"):
        with pytest.raises(api.UserError, match=r"only frozen modules.*model.vision.freeze=false"):
            adapted(**{key: "0.mlp.up_proj"})


def test_a_random_base_is_shipped_as_it_was_before_pissa(tmp_path):
    run = support.train(support.tiny_recipe(tmp_path, *SGD, "lora.init_lora_weights=pissa"))
    _assert_exports(run, run / "export/base")


def test_a_base_that_peft_cannot_load_is_shipped(tmp_path, sources):
    first = _train(tmp_path / "first", sources["tied"], {"target_modules": ENDS}, *SGD)
    export(first, merge=True, verify=True, dtype="bfloat16")
    run = _train(tmp_path, first, {}, *SGD)
    _assert_logits(oracles.logits(oracles.load(run / "export/base"), IDS), _logits(first))
    _assert_exports(run, run / "export/base")


def test_an_export_with_folded_scales_and_padded_ranks_is_a_start(tmp_path, sources, caplog):
    lora = {"use_rslora": True, "modules_to_save": ["embed_tokens"], **PATTERNS}
    first = _train(tmp_path / "first", sources["tied"], lora, *SGD)
    again = lora | {"pretrained_lora_path": str(first / "export")}
    run = _train(tmp_path, sources["tied"], again, *STILL)
    support.assert_close(support.stored(run, 1), support.stored(first, 3), 1e-6)
    assert "rescaled" in caplog.text


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_mindspeed_file_starts_a_run_and_never_overrides_it(tmp_path, sources, save):
    model = _random_peft(sources["llama"], {}, tmp_path / "unused").base_model.model
    tensors = {name: p.detach() for name, p in model.named_parameters() if "lora_" in name}
    save(tensors, path := tmp_path / "lora.file")
    lora = {"pretrained_lora_path": str(path)}
    straight = _train(tmp_path / "straight", sources["llama"], lora, *SGD, "train.steps=2")
    assert support.values_of(straight)[0] == pytest.approx(oracles.backward(model, ROWS[:7]))
    _train(tmp_path, sources["llama"], lora, *SGD, "train.steps=1")
    path.unlink()
    run = _train(tmp_path, sources["llama"], lora, *SGD, "train.steps=2")
    support.assert_identical(support.stored(run, 2), support.stored(straight, 2))


@pytest.mark.parametrize(
    ("source", "written", "asked", "message"),
    [
        ("llama", {}, {"rank": 2}, "q_proj has rank 4 and not 2"),
        ("llama", {}, {"rank": 8}, "q_proj has rank 4 and not 8"),
        ("llama", {}, {"exclude_modules": ["layers.1"]}, "down_proj is not in target_modules"),
        ("llama", {"target_modules": ["q_proj"]}, {}, "k_proj is missing"),
        ("llama", {"use_dora": True}, {}, "differs in use_dora"),
        ("llama", {}, {"modules_to_save": ["norm"]}, "model.norm.weight is missing"),
        ("llama", {"modules_to_save": ["norm"]}, {}, "is not in modules_to_save"),
        ("tied", {}, {"trainable_token_indices": [1]}, "it has no trainable_token_indices"),
        (
            "tied",
            {"trainable_token_indices": [2, 1]},
            {"trainable_token_indices": [3]},
            "has the trainable_token_indices 2, 1",
        ),
    ],
)
def test_a_pretrained_adapter_must_fit(tmp_path, sources, source, written, asked, message):
    _random_peft(sources[source], written, folder := tmp_path / "adapter")
    with pytest.raises(api.UserError, match=message):
        _train(tmp_path, sources[source], asked | {"pretrained_lora_path": str(folder)})


def test_an_adapter_of_another_model_is_refused(tmp_path, sources):
    other = oracles.save_tiny(tmp_path / "other", hidden_size=64, num_hidden_layers=2)
    lora = {"target_modules": ["0.mlp.up_proj"], "modules_to_save": ["norm"]}
    _random_peft(other, lora, folder := tmp_path / "adapter")
    with pytest.raises(api.UserError, match=r"64\] and not .*\[64\] fits no parameter"):
        _train(tmp_path, sources["llama"], lora | {"pretrained_lora_path": str(folder)})
    (folder / "base").symlink_to(sources["llama"])
    with pytest.raises(api.UserError, match=r"fit no layer: model.norm.weight, .*up_proj"):
        inference.load_source(str(folder))


def test_an_adapter_on_a_base_that_is_stored_without_its_head(tmp_path, sources):
    oracles.load(sources["gpt2"]).transformer.save_pretrained(base := tmp_path / "base")
    model = _random_peft(base, {"target_modules": ["c_proj", "lm_head"]}, tmp_path / "adapter")
    found = inference.load_source(str(tmp_path / "adapter"), exact=True).logits(IDS)
    _assert_logits(found, oracles.logits(model, IDS))


def test_a_run_that_was_stored_with_the_first_keys_alone_resumes(tmp_path):
    recipe = support.tiny_recipe(tmp_path, "lora={use_dora: false}")
    first = {"type": "lora", "enable": True, "rank": 8, "alpha": 16.0, "dropout": 0.0}
    stored = recipe.as_dict() | {"lora": first | {"init_lora_weights": True}}
    assert check_changes(recipe, stored) == []
