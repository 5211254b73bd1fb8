"""Adapters of wrappers, routers and unusual experts give the run's logits in other libraries."""

import json

import architectures
import peft
import pictures
import pytest
import scored_rows
import torch
import transformers

import oracles
import support
from meshloom.core import export
from meshloom.core.setup import inference
from meshloom.core.setup.trained_model import TrainedModel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(5, 25)[None]
LORA = "lora={rank: 3, alpha: 6, init_lora_weights: false}"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"head_dim": 8, "num_key_value_heads": 1, "vocab_size": 263}
TEXT |= {"initializer_range": 0.2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def _source(folder, kind):
    torch.manual_seed(0)
    if kind == "internvl":
        config = transformers.InternVLConfig(
            text_config=TEXT | EXPERTS | {"model_type": "qwen3_moe"},
            vision_config=SIZES | {"image_size": [8, 8], "patch_size": [2, 2]},
            image_token_id=262,
        )
        transformers.InternVLForConditionalGeneration(config).save_pretrained(folder)
    elif kind == "mistral3":
        config = transformers.Mistral3Config(
            text_config=TEXT | {"model_type": "mistral"},
            vision_config=SIZES | {"model_type": "pixtral", "head_dim": 8, "patch_size": 2},
            image_token_index=263,
        )
        transformers.Mistral3ForConditionalGeneration(config).save_pretrained(folder)
    elif kind.endswith("_vision"):
        pictures.source(folder, kind)
    else:
        assert architectures.save(kind, folder)
    return folder


def _train(folder, source, *keys):
    short = "optimizer.lr=0.02", "train.steps=1", "train.batch_size=2"
    own = [f"model.tokenizer={source}"] if (source / "tokenizer.json").exists() else []
    folder.mkdir(exist_ok=True)
    return support.train(
        oracles.from_source(folder, source, *support.SGD, *short, *own, LORA, *keys)
    )


def _logits(run):
    return inference.load_trained(TrainedModel.open(str(run)), None).logits(IDS)


def _assert_same(model, run):
    with torch.no_grad():
        found = model.eval()(input_ids=IDS, use_cache=False).logits
    assert support.relative_error(found, _logits(run)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("mistral3", []),
        slow("qwen3_5_vision", []),
        slow("qwen3_5_vision", ["model.vision={}"]),
        slow("internvl", ["lora.target_modules=[q_proj, gate_proj, up_proj, down_proj]"]),
    ],
)
def test_an_adapter_of_a_wrapper_loads_by_its_card_and_by_autopeft(
    tmp_path, monkeypatch, kind, keys
):
    run = _train(tmp_path, _source(tmp_path / "model", kind), *keys)
    monkeypatch.chdir(run / "export")
    code = (run / "export/README.md").read_text().partition("```python")[2].partition("inputs =")[0]
    exec(code, names := {})
    _assert_same(names["model"], run)
    _assert_same(peft.AutoPeftModel.from_pretrained(run / "export"), run)
    assert export(run, tmp_path / "merged", merge=True, verify=True).is_dir()


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("deepseek_v3", ["lora.modules_to_save=[gate]"]),
        slow(
            "qwen3_5_text", ["lora.target_modules=[q_proj]", "lora.modules_to_save=[linear_attn]"]
        ),
    ],
)
def test_a_saved_module_with_buffers_or_children(tmp_path, kind, keys):
    run = _train(tmp_path, source := _source(tmp_path / "model", kind), *keys)
    _assert_same(peft.PeftModel.from_pretrained(architectures.load(source), run / "export"), run)
    start = f"lora.pretrained_lora_path={run / 'export'}", "optimizer.lr=0"
    again = _train(tmp_path / "again", source, *keys, *start)
    assert support.relative_error(_logits(again), _logits(run)) < 1e-5


@pytest.mark.exhaustive
def test_experts_without_a_gate_are_adapted_in_both_projections(tmp_path):
    source = _source(tmp_path / "model", "nemotron_h")
    run = _train(tmp_path, source, "lora.target_modules=[up_proj, down_proj]")
    adapted = json.loads((run / "export/adapter_config.json").read_text())["target_parameters"]
    assert {name.rpartition(".")[2] for name in adapted} == {"up_proj", "down_proj"}
    _assert_same(peft.PeftModel.from_pretrained(architectures.load(source), run / "export"), run)
    merged = inference.load_source(str(run / "export"), exact=True).logits(IDS)
    assert support.relative_error(merged, _logits(run)) < 1e-5


def test_a_classifiers_adapter_goes_on_from_its_first_source(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", "llama")
    rows = support.write_rows(tmp_path / "rows.jsonl", scored_rows.rows("single"))
    keys = "objective.type=classification", f"data.train={rows}"
    run = _train(tmp_path, source, *keys)
    start = f"lora.pretrained_lora_path={run / 'export'}", "optimizer.lr=0"
    again = _train(tmp_path / "again", source, *keys, *start)
    assert support.relative_error(_logits(again), _logits(run)) < 1e-5
