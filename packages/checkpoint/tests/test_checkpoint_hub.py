"""What a model on the Hub does when a download fails."""

import json

import huggingface_hub
import pytest
from huggingface_hub import errors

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
