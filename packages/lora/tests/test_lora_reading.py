"""Adapter files that are damaged, unusual or on the Hub."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import save_file

from meshloom.core import api
from meshloom.lora.peft_format import PeftFolder
from meshloom.lora.reading import read_adapter

PAIR = {"x.lora_A.weight": torch.ones(2, 3), "x.lora_B.weight": torch.ones(5, 2)}
MAGNITUDE = {"x.lora_magnitude_vector": torch.ones(5)}
EMBEDDING = {f"x.lora_embedding_{key[7]}": tensor for key, tensor in PAIR.items()}


def _write(folder, tensors=PAIR, **settings):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (PAIR, {"peft_type": "IA3"}, "does not describe a LoRA adapter"),
        (PAIR, {"r": "2"}, "no usable r"),
        (PAIR, {"lora_alpha": float("nan")}, "no usable lora_alpha"),
        (PAIR, {"alpha_pattern": {"(": 1}}, "bad pattern"),
        (PAIR, {"r": 3}, "does not have the r"),
        (PAIR, {"use_dora": True}, "use_dora"),
        (PAIR, {"init_lora_weights": "PiSSA"}, "changes the base"),
        (PAIR, {"layer_replication": [[0, 1]]}, "uses layer_replication"),
        (PAIR, {}, "no usable base_model_name_or_path"),
        ({"x.weight": torch.ones(1)}, {}, "holds no LoRA factors"),
        ({"x.lora_A.weight": torch.ones(2, 3)}, {}, "not a pair"),
        (PAIR | {"x.lora_magnitude_vector": torch.ones(4)}, {}, "do not fit its lora_B"),
        (EMBEDDING | MAGNITUDE, {"use_dora": True}, "DoRA on an embedding"),
        (PAIR | {"y": torch.ones(1) / 0}, {}, "not finite in y"),
        (PAIR | {"y": torch.arange(2)}, {}, "floating-point"),
    ],
)
def test_a_wrong_adapter_is_refused(tmp_path, tensors, settings, message):
    with pytest.raises(api.UserError, match=message):
        api.open_model(_write(tmp_path, tensors, **settings))


def test_an_adapter_that_is_its_own_base(tmp_path):
    with pytest.raises(api.UserError, match="its own folder"):
        api.open_model(_write(tmp_path, base_model_name_or_path=str(tmp_path)))


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_file_that_is_cut_short_or_missing(tmp_path, name):
    folder, path = _write(tmp_path), tmp_path / name
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(api.UserError, match=f"{name} is (not valid JSON|damaged)"):
        read_adapter(folder)
    path.unlink()
    with pytest.raises(api.UserError, match=f"Cannot read .*{name}"):
        read_adapter(folder)


def test_a_pickle_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(PAIR | {"y": Touch()}, tmp_path / "lora.pt")
    with pytest.raises(api.UserError, match="no safetensors or torch file"):
        read_adapter(str(tmp_path / "lora.pt"))
    assert not (tmp_path / "ran").exists()


def test_the_weights_of_a_peft_folder_keep_the_folders_scale(tmp_path):
    _write(tmp_path)
    assert read_adapter(str(tmp_path / "adapter_model.safetensors")).updates["x"].scale == 3


@pytest.mark.parametrize("is_old", [False, True])
def test_a_hub_id(tmp_path, monkeypatch, is_old):
    def download(repository, name, revision=None):
        assert revision in (None, tmp_path.name)
        if repository != "owner/adapter" or not (tmp_path / name).exists():
            raise errors.LocalEntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    _write(tmp_path)
    if is_old:
        (tmp_path / "adapter_model.safetensors").unlink()
        torch.save(PAIR, tmp_path / "adapter_model.bin")
    assert read_adapter("owner/adapter").updates["x"].shape == (5, 3)
    with pytest.raises(api.UserError, match="no path that exists, and the Hub did not give it"):
        read_adapter("owner/other")


def test_a_download_that_breaks_off_is_one_message(monkeypatch):
    class ReadError(Exception):
        """As the client's HTTP library raises it: no OSError."""

    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=ReadError))
    with pytest.raises(api.UserError, match=r"the Hub did not give it \(ReadError\)"):
        read_adapter("owner/adapter")


def test_a_base_on_the_hub_is_taken_at_the_adapters_revision(tmp_path, monkeypatch):
    folder = _write(tmp_path, base_model_name_or_path="owner/base", revision="v1")
    monkeypatch.setattr(api, "open_model", opened := mock.Mock())
    PeftFolder().build(folder)
    opened.assert_called_once_with("owner/base@v1")
