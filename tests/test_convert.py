"""`checkpoint convert` keeps what `export` keeps."""

import copy
import json

import pictures
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import oracles
import support
from meshloom.core import convert_checkpoint
from meshloom.core.recipe import registry


def test_a_routers_bias_is_not_rounded(tmp_path):
    file = oracles.save_tiny(tmp_path / "model", "deepseek_v3") / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    bias = next(key for key in tensors if key.endswith("e_score_correction_bias"))
    tensors[bias] += 1 / 3
    save_file(tensors, file, {"format": "pt"})
    out = convert_checkpoint(file.parent, tmp_path / "out", dtype="bfloat16")
    found = load_file(out / "model.safetensors")
    assert found[bias].float().equal(tensors[bias])
    assert found["model.norm.weight"].dtype == torch.bfloat16


def test_a_vision_model_keeps_its_image_settings(tmp_path):
    source = pictures.source(tmp_path / "model", "idefics3")
    out = convert_checkpoint(source, tmp_path / "out")
    load = transformers.Idefics3ImageProcessorPil.from_pretrained
    assert load(out).max_image_size == load(source).max_image_size


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LONG = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    "older",
    [
        {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3},
        {"model_type": "qwen3_moe", "rope_theta": 1e6, "rope_scaling": None, "num_experts": 4},
        {
            "model_type": "gemma3_text",
            "rope_theta": 2e6,
            "rope_local_base_freq": 3e4,
            "rope_scaling": LINEAR,
        },
        {
            "model_type": "phi3",
            "rope_theta": 2e4,
            "rope_scaling": LONG,
            "hidden_size": 32,
            "num_attention_heads": 4,
        },
        {"model_type": "gpt_neox", "rotary_emb_base": 3e4, "rotary_pct": 0.5},
    ],
)
def test_an_exported_config_has_the_keys_that_transformers_4_reads(older):
    kind = older["model_type"]
    family = registry.MODELS.load(kind if kind != "gpt_neox" else "transformers")()
    config = json.loads(transformers.AutoConfig.for_model(**copy.deepcopy(older)).to_json_string())
    exported = family.exported_config(config)
    assert {key: exported[key] for key in older} == older
    again = transformers.AutoConfig.for_model(**exported).rope_parameters
    assert again == config["rope_parameters"]


def test_a_factor_that_phi3_implies_is_left_out(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", "phi3")
    out, ids = convert_checkpoint(source, tmp_path / "out"), torch.arange(5, 45)[None]
    assert json.loads((out / "config.json").read_text())["rope_scaling"].keys() == LONG.keys()
    assert oracles.logits(oracles.load(out), ids).equal(oracles.logits(oracles.load(source), ids))


def test_an_export_with_older_keys_takes_new_rotary_settings(tmp_path):
    source = oracles.save_tiny(tmp_path / "model", rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    out = convert_checkpoint(source, tmp_path / "out")
    keys = "model.config={rope_theta: 700.0, rope_scaling: null}", "train.steps=1"
    run = support.train(oracles.from_source(tmp_path, out, *keys))
    config = json.loads((run / "export/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (700, None)
    assert config["torch_dtype"] == config["dtype"]
