"""Weights in from outside formats, and out again."""

import json
import pickle
import shutil
from pathlib import Path

import lightning
import peft
import probes
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load, save_file

import oracles
import support
from meshloom.core import api, convert_checkpoint, export
from meshloom.core.setup import inference
from support import SGD

STILL = (*SGD, "optimizer.lr=0", "train.steps=1")
IDS = torch.arange(5, 25)[None]


def _files(folder):
    return {
        k: v for path in folder.glob("*.safetensors") for k, v in load(path.read_bytes()).items()
    }


def _edit(source, change):
    tensors = _files(source)
    change(tensors)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})


def _loaded(tmp_path, source, *overrides):
    return support.stored(
        support.train(oracles.from_source(tmp_path, source, *STILL, *overrides)), 1
    )


@pytest.mark.distributed
@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.exhaustive), torch.bfloat16]
)
def test_sharded_experts_go_in_and_out_bit_for_bit(tmp_path, dtype):
    source = oracles.save_tiny(tmp_path / "model", "qwen3_moe", dtype, shard_size="40KB")
    assert (source / "model.safetensors.index.json").exists()
    recipe = oracles.from_source(tmp_path, source, *STILL, "parallel={tp: 2, ep: 2}")
    out = export(support.train(recipe, 4), tmp_path / "out", shard_size="30KB", verify=True)
    support.assert_identical(_files(out), _files(source))
    assert {tensor.dtype for tensor in _files(out).values()} == {dtype}
    assert 1 < len(shards := list(out.glob("*.safetensors"))) < 20
    assert all(sum(t.nbytes for t in load(s.read_bytes()).values()) <= 34_000 for s in shards)


@pytest.mark.hub
@pytest.mark.parametrize("name", [support.SMOLLM, "distilbert/distilgpt2"])
def test_real_models_go_in_and_out_bit_for_bit(tmp_path, name):
    original = load(Path(hf_hub_download(name, "model.safetensors")).read_bytes())
    expected = {key: value for key, value in original.items() if not key.endswith(".attn.bias")}
    found = _files(convert_checkpoint(name, tmp_path / "out", shard_size="100MB"))
    support.assert_identical(found, expected)
    assert {t.dtype for t in found.values()} == {t.dtype for t in expected.values()}
    assert (tmp_path / "out/tokenizer.json").exists()


def test_trained_weights_are_rounded_only_on_request(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", dtype=torch.bfloat16)
    run = support.train(oracles.from_source(tmp_path, source))
    support.assert_identical(_files(run / "export"), support.stored(run, 3))
    out = export(run, tmp_path / "out", dtype="bfloat16", verify=True)
    support.assert_identical(
        _files(out), {k: v.bfloat16() for k, v in support.stored(run, 3).items()}
    )
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [256]
    assert "library_name: transformers" in (out / "README.md").read_text()


def test_verify_catches_a_wrong_export_and_keeps_the_old_one(tmp_path, monkeypatch):
    run = support.train(support.tiny_recipe(tmp_path))
    before = _files(run / "export")
    monkeypatch.setattr(
        "meshloom.checkpoint.writer._converted", lambda key, tensor, dtype: tensor.whole() * 1.01
    )
    with pytest.raises(api.RunError, match="logits differ"):
        export(run, verify=True)
    support.assert_identical(_files(run / "export"), before)


def test_values_that_do_not_fit_the_dtype_are_refused(tmp_path):
    source = oracles.save_tiny(tmp_path / "model")
    _edit(source, lambda tensors: tensors["model.norm.weight"].fill_(1e6))
    with pytest.raises(api.UserError, match=r"model\.norm\.weight has values that are not finite"):
        convert_checkpoint(source, tmp_path / "out", dtype="float16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model"]


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_model_bin_with_both_copies_of_a_tied_weight(tmp_path, zipped):
    source = oracles.save_tiny(tmp_path / "model", tie_word_embeddings=True)
    model = oracles.load(source)
    torch.save(
        model.state_dict(), source / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    (source / "model.safetensors").unlink()
    support.assert_identical(_loaded(tmp_path, source), oracles.parameters(model))


def test_a_lightning_checkpoint(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

    source = oracles.save_tiny(tmp_path / "model", "qwen3_moe")
    model = oracles.load(source)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(Module(model))
    trainer.save_checkpoint(source / "last.ckpt")
    support.assert_identical(_loaded(tmp_path, source / "last.ckpt"), oracles.parameters(model))


def test_a_model_stored_without_its_head_and_with_obsolete_keys(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", "gpt2")
    expected = _files(source)
    bare = {key.removeprefix("transformer."): value for key, value in expected.items()}
    save_file(bare | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, source / "model.safetensors")
    support.assert_identical(_loaded(tmp_path, source), expected)


@pytest.mark.parametrize("place", ["", "checkpoints/step-3", "export"])
@pytest.mark.parametrize("family", ["llama", "plain_torch"])
def test_our_own_runs_as_a_source(tmp_path, place, family):
    run = support.train(support.tiny_recipe(tmp_path / "first", family=family))
    second = support.tiny_recipe(tmp_path, f"model={{source: {run / place}}}", *STILL)
    support.assert_identical(support.stored(support.train(second), 1), support.stored(run, 3))


def test_an_adapter_written_by_peft_as_a_source(tmp_path):
    settings = peft.LoraConfig(r=2, use_rslora=True, init_lora_weights=False, fan_in_fan_out=True)
    model = peft.get_peft_model(
        oracles.load(oracles.save_tiny(tmp_path / "model", "gpt2")), settings
    )
    model.save_pretrained(folder := tmp_path / "adapter")
    found = inference.load_source(str(folder), exact=True).logits(IDS)
    assert support.relative_error(found, oracles.logits(model.eval(), IDS)) < 1e-5


def _spoil(tensors):
    del tensors["model.layers.1.mlp.up_proj.weight"]
    tensors["model.norm.weight"] = torch.ones(31)
    tensors["extra.weight"] = torch.ones(2, 3)


def test_keys_that_do_not_fit_are_listed(tmp_path, caplog):
    source = oracles.save_tiny(tmp_path / "model")
    original = _files(source)
    _edit(source, _spoil)
    faults = (
        "1 missing: model.layers.1.mlp.up_proj.weight [45, 32]",
        "1 unexpected: extra.weight [2, 3]",
        "1 mis-shaped: model.norm.weight (stored [31], model [32])",
    )
    with pytest.raises(api.UserError) as refusal:
        _loaded(tmp_path, source)
    loaded = _loaded(tmp_path, source, "model.strict=false")
    assert all(fault in str(refusal.value) and fault in caplog.text for fault in faults)
    assert loaded.pop("model.norm.weight").equal(torch.ones(32))
    assert loaded.pop("model.layers.1.mlp.up_proj.weight").std() == pytest.approx(0.02, rel=0.1)
    support.assert_identical(loaded, {key: original[key] for key in loaded})


def test_a_missing_expert_and_an_untied_head_are_listed(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", "qwen3_moe")
    _edit(source, lambda tensors: tensors.pop("model.layers.0.mlp.experts.3.up_proj.weight"))
    with pytest.raises(api.UserError, match=r"(?s)experts\.3\.up_proj.*lm_head\.weight \(differs"):
        _loaded(tmp_path, source, "model.config.tie_word_embeddings=true")


def test_a_grown_vocabulary_keeps_its_rows_and_survives_export(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", tie_word_embeddings=True)
    with pytest.raises(api.UserError, match=r"stored \[263, 32\], model \[270, 32\]"):
        _loaded(tmp_path, source, "model.config.vocab_size=270")
    _loaded(tmp_path, source, "model.config.vocab_size=270", "model.strict=false")
    grown = oracles.logits(oracles.load(export(tmp_path / "run", verify=True)), IDS)
    assert grown.shape[-1] == 270
    assert (
        support.relative_error(grown[..., :263], oracles.logits(oracles.load(source), IDS)) < 1e-6
    )


def _as_bin(write):
    def change(source):
        (source / "model.safetensors").unlink()
        write(source / "pytorch_model.bin")

    return change


def _with_index(places):
    def change(source):
        shutil.move(source / "model.safetensors", source / "a.safetensors")
        shutil.copy(source / "a.safetensors", source / "b.safetensors")
        (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    return change


def _in_config(**values):
    def change(source):
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config | values))

    return change


BAD_FILES = {
    "could run code": _as_bin(
        lambda path: torch.save({"w": probes.Bomb(path.with_name("boom"))}, path)
    ),
    "damaged, or holds objects": _as_bin(
        lambda path: path.write_bytes(pickle.dumps(probes.Bomb(path.with_name("boom")), 2))
    ),
    "is not a torch file": _as_bin(lambda path: path.write_bytes(b"PK\x03\x04 cut short")),
    "does not hold a state dict": _as_bin(lambda path: torch.save([1], path)),
    "not a safetensors file": lambda source: (source / "model.safetensors").write_text("lfs"),
    "outside its folder": _with_index({"x": "../a.safetensors"}),
    "lacks the shard c.safetensors": _with_index({"x": "c.safetensors"}),
    "another shard has": _with_index({"x": "a.safetensors", "y": "b.safetensors"}),
    "has no weight_map": _with_index(None),
    "is not valid JSON": lambda source: (source / "config.json").write_text("{"),
    "should hold a JSON object": lambda source: (source / "config.json").write_text("[]"),
    "is quantised with .hqq.": _in_config(quantization_config={"quant_method": "hqq"}),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_and_runs_nothing(tmp_path, message):
    source = oracles.save_tiny(tmp_path / "model")
    BAD_FILES[message](source)
    with pytest.raises(api.UserError, match=message):
        _loaded(tmp_path, source)
    assert not (source / "boom").exists()


def test_code_that_a_config_names_is_neither_run_nor_passed_on(tmp_path):
    source = oracles.save_tiny(tmp_path / "model")
    (source / "custom.py").write_text(f"open({str(source / 'boom')!r}, 'w')")
    names = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    _in_config(auto_map=names, _attn_implementation="custom/kernel")(source)
    _loaded(tmp_path, source)
    assert not (source / "boom").exists()
    assert "custom" not in (tmp_path / "run/export/config.json").read_text()


def test_a_head_that_differs_from_its_tie_is_untied_as_in_transformers(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", "qwen3", tie_word_embeddings=False)
    _in_config(tie_word_embeddings=True)(source)
    expected = oracles.logits(oracles.load(source), IDS)
    with pytest.raises(api.UserError, match=r"set model.config.tie_word_embeddings=false"):
        _loaded(tmp_path, source, "model.config.tie_word_embeddings=true")
    for steps in (1, 2):
        recipe = oracles.from_source(tmp_path, source, "lora={}", *STILL, f"train.steps={steps}")
        run = support.train(recipe)
    for folder in (export(run, merge=True), convert_checkpoint(source, tmp_path / "out")):
        assert support.relative_error(oracles.logits(oracles.load(folder), IDS), expected) < 1e-6
    found = inference.load_source(str(run / "export"), exact=True).logits(IDS)
    assert support.relative_error(found, expected) < 1e-5


def test_a_head_that_the_recipe_unties_starts_from_the_embedding(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", tie_word_embeddings=True)
    loaded = _loaded(tmp_path, source, "model.config.tie_word_embeddings=false")
    assert loaded["lm_head.weight"].equal(_files(source)["model.embed_tokens.weight"])


def test_shards_without_their_index(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", shard_size="60KB")
    (source / "model.safetensors.index.json").unlink()
    support.assert_identical(_files(convert_checkpoint(source, tmp_path / "out")), _files(source))
    first, *others = sorted(source.glob("*.safetensors"))
    first.rename(source / "model-00001-of-00099.safetensors")
    with pytest.raises(api.UserError, match="not one series"):
        api.open_model(str(source)).weights()
    (source / "model-00001-of-00099.safetensors").rename(source / "weights.safetensors")
    with pytest.raises(api.UserError, match=f"lacks the shard {first.name}"):
        api.open_model(str(source)).weights()
    for path in others:
        path.unlink()
    with pytest.raises(api.UserError, match=r"has weights.safetensors, and no model.safetensors"):
        api.open_model(str(source)).weights()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "qwen2", "num_hidden_layers": 10**8}, "num_hidden_layers=100000000"),
        ({"model_type": "gpt2", "n_layer": 10**8}, "n_layer="),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 1e9}}, "text_config.num_h"),
        ({"model_type": "qwen3_vl", "vision_config": {"depth": 10**8}}, "vision_config.depth"),
        ({"model_type": "deepseek_v3", "num_nextn_predict_layers": 10**8}, "predict_layers"),
        ({"model_type": "mixtral", "num_local_experts": 10**8}, "num_local_experts"),
        ({"model_type": "qwen3_moe", "num_experts": 9000, "num_hidden_layers": 900}, "in all"),
        ({"model_type": "llama", "head_dim": 10**10}, "head_dim"),
        ({"model_type": "llama", "vocab_size": 10**12}, "vocab_size"),
        ({"model_type": "gpt_neo", "max_position_embeddings": 10**6}, "tables are too large"),
        ({"model_type": "llama", "x": json.loads('{"x":' * 20 + "1" + "}" * 20)}, "nested"),
    ],
)
def test_a_config_past_every_real_model_is_refused_at_once(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(api.UserError, match=message):
        inference.load_source(str(tmp_path))
