"""What a model on the Hub does when a download fails."""

import json
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import save_file

from meshloom.checkpoint import hub
from meshloom.core import api

COMMIT = "a" * 40
OFFLINE = errors.LocalEntryNotFoundError("offline")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """A Hub that gives a vision model's config.json, and for any other file raises."""

    def start(error):
        def download(repository, name, revision):
            if name != "config.json":
                raise error
            (snapshot := tmp_path / COMMIT).mkdir(exist_ok=True)
            (snapshot / name).write_text(json.dumps({"vision_config": {}}))
            return str(snapshot / name)

        monkeypatch.setattr(hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        return api.open_model(f"owner/{tmp_path.name}")

    return start


def test_settings_that_could_not_be_fetched_are_reported_once(serve, caplog):
    for _ in range(2):
        assert serve(OFFLINE).generation_config == {}
    for name in ("generation_config", "preprocessor_config"):
        assert caplog.text.count(f"did not give its {name}.json") == 1


def test_a_file_that_the_cache_knows_to_be_absent_is_no_fault(serve, tmp_path, caplog):
    cached = tmp_path / f"models--owner--{tmp_path.name}"
    absent = f".no_exist/{COMMIT}/generation_config.json"
    for path, text in {"refs/main": COMMIT, absent: ""}.items():
        (cached / path).parent.mkdir(parents=True)
        (cached / path).write_text(text)
    assert serve(OFFLINE).generation_config == {}
    assert "generation_config.json" not in caplog.text


def test_a_download_that_breaks_off_is_one_message(serve):
    class ReadError(Exception):
        """As the client's HTTP library raises it: no OSError."""

    with pytest.raises(api.UserError, match=r"give its model.safetensors \(peer closed\)"):
        serve(ReadError("peer closed")).weights()


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("source", ["owner/model", "owner/model@v1"])
def test_every_file_comes_from_one_commit(tmp_path, monkeypatch, has_index, source):
    shards = {key: f"model-0000{at}-of-00002.safetensors" for at, key in enumerate("ab", 1)}
    commits = [digit * 40 for digit in "123456789"]
    for value, commit in enumerate(commits):
        (folder := tmp_path / commit).mkdir()
        (folder / "config.json").write_text(json.dumps({"value": value}))
        if has_index:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        for key, name in shards.items():
            save_file({key: torch.tensor([value])}, folder / name)
    main = iter(commits)  # the branch moves with every request

    def download(repository, name, revision):
        assert repository == "owner/model"
        commit = {None: next(main), "v1": commits[3]}.get(revision, revision)
        if not (tmp_path / commit / name).exists():
            raise errors.RemoteEntryNotFoundError(name, response=mock.MagicMock())
        return str(tmp_path / commit / name)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "list_repo_files", lambda _, revision: list(shards.values()))
    model = api.open_model(source)
    values = [tensor.whole().item() for tensor in model.weights().tensors.values()]
    assert values == [model.config["value"]] * 2 == [3 * ("@" in source)] * 2
