"""What PEFT saves goes on here with its loss, and what we export behaves as trained there."""

import json

import peft
import pictures
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import oracles
import support
from meshloom.core import api, convert_checkpoint, export
from meshloom.core.setup import inference
from meshloom.core.setup.trained_model import TrainedModel
from meshloom.hf.families.gemma3 import Gemma3
from meshloom.lora.implied.untrained import untrained_rows
from meshloom.lora.section import Implied, LoraSettings
from meshloom.lora.update import lazy
from support import SGD

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(5, 25)[None]
ROWS = support.token_rows(23)
STILL = (*SGD, "optimizer.lr=0", "train.steps=1")
ENDS, MLP = ["embed_tokens", "lm_head"], ["gate_proj", "up_proj", "down_proj"]
TWO = {"num_hidden_layers": 2}
ROUTED = TWO | {"router_aux_loss_coef": 0.0}
MODELS = {
    "tied": ("qwen2", TWO | {"tie_word_embeddings": True}),
    "llama": ("llama", TWO),
    "gemma3": ("gemma3", {}),
    "gemma3_text": ("gemma3_text", TWO),
    "deepseek": ("deepseek_v3", ROUTED),
    "mixtral": ("mixtral", ROUTED),
    "moe": ("qwen3_moe", ROUTED),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def _source(folder, name):
    if name == "gpt_oss":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_local_experts": 4}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
        config = transformers.GptOssConfig(
            vocab_size=263, initializer_range=0.2, **sizes, **heads, **TWO
        )
        transformers.GptOssForCausalLM(config).save_pretrained(folder / "model")
        return folder / "model"
    family, config = MODELS[name]
    if name == "gemma3":
        text = Gemma3.tiny["text_config"] | TWO | {"vocab_size": support.VOCABULARY}
        return oracles.save_tiny(folder / "model", family, text_config=text)
    return oracles.save_tiny(folder / "model", family, **config)


def _load(source, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, experts_implementation="eager"
    )
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def _saved_by_peft(source, folder, vocabulary=None, **settings):
    torch.manual_seed(1)
    model = _load(source)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return model


def _train(folder, source, lora, *overrides):
    section = json.dumps({"rank": 4, "alpha": 6, "target_modules": ["q_proj", "v_proj"]} | lora)
    return support.train(oracles.from_source(folder, source, f"lora={section}", *overrides))


def _logits(run):
    return inference.load_trained(TrainedModel.open(str(run)), None).logits(IDS)


def _assert_same(found, expected):
    assert support.relative_error(found, expected) < 1e-5


def _assert_loads(adapter, expected):
    _assert_same(inference.load_source(str(adapter), exact=True).logits(IDS), expected)


def _assert_exports(run):
    expected, folder = _logits(run), run / "export"
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    for model in (_load(base, folder), _load(export(run, merge=True))):
        _assert_same(oracles.logits(model, IDS), expected)
    _assert_loads(folder, expected)


def _rekey(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file({change(key): tensor.clone() for key, tensor in load_file(file).items()}, file)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tied", {"modules_to_save": ["lm_head"]}),
        slow("tied", {"modules_to_save": ENDS}),
        slow("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        slow("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        slow("tied", {"bias": "all"}),
        ("tied", {"vocabulary": 270}),
        slow("tied", {"vocabulary": 270, "modules_to_save": ["lm_head"]}),
        slow("tied", {"vocabulary": 270, "trainable_token_indices": [7, 269]}),
        slow("llama", {"vocabulary": 270, "modules_to_save": ENDS}),
        slow("llama", {"vocabulary": 270, "target_modules": ENDS}),
        ("gemma3", {"target_modules": ["embed_tokens", "q_proj"]}),
        slow("gemma3", {"vocabulary": 270, "modules_to_save": ENDS}),
        slow("gemma3_text", {"target_modules": ["embed_tokens", "q_proj"]}),
        slow("deepseek", {"target_modules": MLP}),
        ("moe", {"target_modules": "all-linear"}),
        slow("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("gpt_oss", {"target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_an_adapter_by_peft_goes_in_and_out(tmp_path, name, settings):
    source, folder = _source(tmp_path, name), tmp_path / "adapter"
    expected = oracles.logits(_saved_by_peft(source, folder, **settings), IDS)
    _assert_loads(folder, expected)
    shared = ("target_modules", "target_parameters", "modules_to_save")
    lora = {key: settings[key] for key in shared if key in settings}
    if settings.get("ensure_weight_tying") and "target_modules" in settings:
        lora["target_modules"] = ENDS
    size = settings.get("vocabulary")
    grown = (f"model.config.vocab_size={size}", "model.strict=false") if size else ()
    lora["pretrained_lora_path"] = str(folder)
    run = _train(tmp_path, source, lora, *STILL, *grown)
    _assert_same(_logits(run), expected)
    folder.rename(tmp_path / "moved")  # a resume does without it
    _train(tmp_path, source, lora, *STILL, *grown, "train.steps=2")
    _assert_exports(run)


def test_a_smaller_vocabulary_and_the_advice_for_it(tmp_path):
    source, folder = _source(tmp_path, "llama"), tmp_path / "adapter"
    expected = oracles.logits(_saved_by_peft(source, folder, vocabulary=260), IDS)
    _assert_loads(folder, expected)
    support.write_rows(tmp_path / "train.jsonl", [{"input_ids": [7, 8, 9]}] * 7)
    lora = {"pretrained_lora_path": str(folder)}
    with pytest.raises(api.UserError, match=r"set model\.config") as refusal:
        _train(tmp_path, source, lora, *STILL)
    advice = str(refusal.value).rpartition(" set ")[2].rstrip(".").split()
    _assert_same(_logits(_train(tmp_path, source, lora, *STILL, *advice)), expected)


def test_the_factors_of_a_frozen_tower_are_kept_and_not_trained(tmp_path):
    source, folder = _source(tmp_path, "gemma3"), tmp_path / "adapter"
    _saved_by_peft(source, folder)
    before = {k: v.clone() for k, v in load_file(folder / "adapter_model.safetensors").items()}
    older = {
        ".model.language_model.": ".language_model.model.",
        ".model.vision_tower.": ".vision_tower.vision_model.",
    }
    _rekey(
        folder,
        lambda key: next(
            key.replace(f"l.model{k}", f"l.model{v}") for k, v in older.items() if k in key
        ),
    )
    run = _train(tmp_path, source, {"pretrained_lora_path": str(folder)}, *SGD)
    after = load_file(run / "export/adapter_model.safetensors")
    assert after.keys() == before.keys()
    assert all(after[key].equal(before[key]) == ("vision" in key) for key in before)


def test_keys_of_a_compiled_model_and_of_two_copies(tmp_path):
    source, folder = _source(tmp_path, "llama"), tmp_path / "adapter"
    expected = oracles.logits(_saved_by_peft(source, folder), IDS)
    _rekey(folder, lambda key: key.replace("model.layers", "_orig_mod.model.layers"))
    _assert_loads(folder, expected)
    _rekey(folder, lambda key: key.replace("_orig_mod.model.layers.1", "model.layers.0"))
    with pytest.raises(api.UserError, match="one layer under two names"):
        _assert_loads(folder, expected)


@pytest.mark.parametrize(
    ("name", "block", "layers"),
    [("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]), slow("moe", "mlp", MLP)],
)
def test_experts_under_their_file_names(tmp_path, name, block, layers):
    """As transformers 4 had them: a linear layer for each projection of each expert."""
    source, folder = _source(tmp_path, name), tmp_path / "adapter"
    peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=layers, base_model_name_or_path=str(source)
    ).save_pretrained(folder)
    tensors = {}
    for key, weight in load_file(source / "model.safetensors").items():
        if f"{block}.experts." in key:
            layer = f"base_model.model.{key.removesuffix('.weight')}"
            tensors[f"{layer}.lora_A.weight"] = 0.2 * torch.randn(4, weight.shape[1])
            tensors[f"{layer}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 4)
    save_file(tensors, folder / "adapter_model.safetensors")
    expected = oracles.logits(_load(source, folder), IDS)
    assert support.relative_error(oracles.logits(_load(source), IDS), expected) > 0.01
    _assert_loads(folder, expected)
    lora = {"target_modules": layers, "pretrained_lora_path": str(folder)}
    _assert_same(_logits(_train(tmp_path, source, lora, *STILL)), expected)


def test_lora_bias_is_merged_where_the_model_has_a_bias(tmp_path):
    source, folder = _source(tmp_path, "tied"), tmp_path / "adapter"
    _assert_loads(folder, oracles.logits(_saved_by_peft(source, folder, lora_bias=True), IDS))
    with pytest.raises(api.UserError, match=r"uses lora_bias. Give its folder as model.source"):
        _train(tmp_path, source, {"pretrained_lora_path": str(folder)})
    _saved_by_peft(source, folder, lora_bias=True, target_modules=["up_proj"])
    with pytest.raises(api.UserError, match=r"uses lora_bias, and the model has no .*up_proj.bias"):
        inference.load_source(str(folder))


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"target_modules": ["q_b_proj", "up_proj"]}, "Name both the gate and the up"),
        slow({"target_modules": MLP, "use_dora": True}, "takes no use_dora"),
    ],
)
def test_experts_that_cannot_be_adapted_as_named(tmp_path, lora, message):
    source = _source(tmp_path, "deepseek")
    with pytest.raises(api.UserError, match=rf"{message}.*target_parameters=\[\]"):
        _train(tmp_path, source, lora, *STILL)
    run = _train(tmp_path, source, lora | {"target_parameters": []}, *STILL)
    assert not any(".experts." in name for name in support.stored(run, 1))


def test_a_run_that_left_the_experts_frozen_goes_on_without_them(tmp_path, monkeypatch):
    source, lora = _source(tmp_path, "deepseek"), {"target_modules": MLP, "dropout": 0.1}
    with monkeypatch.context() as patch:  # as release 1, which implied nothing
        nothing = {"implied": Implied()}
        patch.setattr(LoraSettings, "settled", lambda one, _: (one.model_copy(update=nothing), {}))
        _train(tmp_path, source, lora, *SGD, "train.steps=1")
    run = _train(tmp_path, source, lora, *SGD, "train.steps=2")
    assert not any(".experts." in name for name in support.stored(run, 2))
    _assert_exports(run)
    run = _train(tmp_path / "new", source, lora, *SGD, "train.steps=2")
    assert sum(".experts." in name for name in support.stored(run, 2)) == 4
    _assert_exports(run)


def _with_untrained_rows(source, ids):
    tensors = {key: value.clone() for key, value in load_file(source / "model.safetensors").items()}
    head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
    head[ids] = head[ids[0]] + 1e-3 * torch.randn_like(head[ids])
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    return source


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("tied", {}),
        slow("llama", {"trainable_token_indices": [7]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
    ],
)
def test_a_label_with_an_untrained_row_is_learnt(tmp_path, caplog, name, lora):
    source = _with_untrained_rows(_source(tmp_path, name), [257, 258, 259, 260, 261])
    support.write_rows(tmp_path / "train.jsonl", [{"input_ids": [7, 259]}] * 7)
    steps = ("optimizer.lr=0.05", "lr_schedule.type=constant")
    _train(tmp_path, source, lora, *steps, "train.steps=4")
    assert "never trained (tokens 259)" in caplog.text
    run = _train(tmp_path, source, lora, *steps, "train.steps=8")
    assert support.values_of(run)[-1] < 0.5  # among five equal rows it could not pass ln 5
    _assert_exports(run)
    again = lora | {"pretrained_lora_path": str(run / "export")}
    _assert_same(_logits(_train(tmp_path / "again", source, again, *STILL)), _logits(run))


def test_untrained_rows_give_way_to_the_recipe(tmp_path):
    source = _with_untrained_rows(_source(tmp_path, "tied"), [258, 259])
    support.write_rows(tmp_path / "train.jsonl", [{"input_ids": [7, 259]}] * 7)
    with pytest.raises(api.UserError, match=r"tokens 259.*Add lm_head to lora.target_modules"):
        _train(tmp_path, source, {"target_modules": ["embed_tokens"]})
    for at, lora in enumerate([{"target_modules": ENDS}, {"trainable_token_indices": []}]):
        run = _train(tmp_path, source, lora, *STILL, f"output={tmp_path / str(at)}")
        assert not any("lora_tokens" in name for name in support.stored(run, 1))


def test_the_row_that_transformers_adds_counts_as_untrained(tmp_path):
    model = _load(_source(tmp_path, "llama"))
    assert untrained_rows(lazy(model.lm_head.weight.detach())) == set()
    model.resize_token_embeddings(264)
    assert untrained_rows(lazy(model.lm_head.weight.detach())) == {263}


def test_an_adapter_stops_where_it_was_taught_to(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", eos_token_id=5, **TWO)
    run = _train(tmp_path, source, {}, *STILL)
    for folder in (run / "export", convert_checkpoint(run / "export", tmp_path / "whole")):
        assert 256 in transformers.GenerationConfig.from_pretrained(folder).eos_token_id


def test_an_adapter_without_a_tokenizer_takes_that_of_its_base(tmp_path):
    source, folder = _source(tmp_path, "llama"), tmp_path / "adapter"
    _saved_by_peft(source, folder)
    assert inference.recipe_for(str(folder)).data_context().tokenizer == str(source)


@pytest.mark.parametrize(
    ("name", "lora", "layer"),
    [
        (
            "mixtral",
            {"target_modules": ["w1", "w2", "w3", "gate"]},
            "block_sparse_moe.experts.1.w3",
        ),
        slow("moe", {"target_parameters": ["gate_up_proj", "down_proj"]}, "mlp.experts.1.up_proj"),
        slow("deepseek", {"target_modules": MLP}, "mlp.experts.1.up_proj"),
    ],
)
def test_experts_are_exported_under_their_file_names(tmp_path, name, lora, layer):
    source = _source(tmp_path, name)
    run = _train(tmp_path, source, lora, *SGD)
    assert "target_parameters" not in (run / "export/adapter_config.json").read_text()
    key = f"base_model.model.model.layers.1.{layer}.lora_B.weight"
    assert load_file(run / "export/adapter_model.safetensors")[key].any()
    _assert_exports(run)
    lora = lora | {"pretrained_lora_path": str(run / "export")}
    again = _train(tmp_path / "again", source, lora, *STILL)
    support.assert_close(support.stored(again, 1), support.stored(run, 3), 1e-6)


def test_an_export_that_includes_its_base_goes_on_only_from_those_weights(tmp_path):
    source = _source(tmp_path, "llama")
    first = _train(tmp_path, source, {}, *SGD, "model.init=random")
    lora = {"pretrained_lora_path": str(first / "export")}
    with pytest.raises(api.UserError, match=r"Set model\.source=") as refusal:
        _train(tmp_path / "again", source, lora, *STILL)
    advice = str(refusal.value).rpartition(" Set ")[2].rstrip(".")
    for folder, key in (("again", advice), ("alike", "model.init=random")):
        _assert_same(_logits(_train(tmp_path / folder, source, lora, *STILL, key)), _logits(first))


@pytest.mark.distributed
@pytest.mark.exhaustive
@pytest.mark.parametrize("key", ["dp_shard", "tp", "pp"])
def test_what_is_implied_is_the_same_on_every_layout(tmp_path, key):
    source, folder = _source(tmp_path, "gemma3"), tmp_path / "adapter"
    _saved_by_peft(source, folder, trainable_token_indices=[9], bias="all")
    lora = f"lora={{rank: 4, target_modules: [q_proj, v_proj], pretrained_lora_path: {folder}}}"
    one = support.train(oracles.from_source(tmp_path / "one", source, lora, *SGD))
    recipe = oracles.from_source(tmp_path, source, lora, *SGD, f"parallel.{key}=2")
    support.assert_same_run(support.train(recipe, 2), one)


@pytest.mark.exhaustive
def test_a_frozen_tower_that_runs_applies_its_factors(tmp_path):
    source, data = pictures.source(tmp_path / "model", "idefics3"), pictures.write_data(tmp_path)
    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    peft.get_peft_model(model, settings).eval().save_pretrained(folder := tmp_path / "adapter")
    lora = f"lora={{target_modules: [q_proj, v_proj], pretrained_lora_path: {folder}}}"
    run = support.train(pictures.recipe(source, data, tmp_path / "run", lora))
    loss = pictures.mean_loss(model, source, "idefics3", list(pictures.rows_of(data))[:3])
    assert support.values_of(run)[0] == pytest.approx(loss.item(), rel=1e-5)
