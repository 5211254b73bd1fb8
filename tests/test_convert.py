"""`checkpoint convert` keeps what `export` keeps."""

import pictures
import torch
import transformers
from safetensors.torch import load_file, save_file

import oracles
from meshloom.core import convert_checkpoint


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
