"""No password or signature of a URL is stored or printed."""

import functools
import http.server
import threading

import pytest

import support
from meshloom.core import api, evaluate
from meshloom.core.recipe.secrets import has_hidden_secret, without_secrets


@pytest.mark.parametrize(
    ("url", "stored"),
    [
        ("https://ada:p@ss:w@host/a.csv", "https://ada:***@host/a.csv"),
        ("https://hf_token@host/a.csv", "https://***@host/a.csv"),
        ("postgresql+psycopg://mlflow:pw@db/runs", "postgresql+psycopg://mlflow:***@db/runs"),
        (
            "https://h/a?X-Amz-Signature=ab&id=7&sig=c%2F",
            "https://h/a?X-Amz-Signature=***&id=7&sig=***",
        ),
        ("abfss://container@account/a.csv", None),
        ("https://host:8080/team@2024/a.csv?download=true", None),
        ("data/what?key=1.csv", None),
    ],
)
def test_only_the_secret_parts_of_a_url_are_hidden(url, stored):
    found = without_secrets({"train": [{"path": url}]})
    assert found == {"train": [{"path": stored or url}]}
    assert has_hidden_secret(found) == bool(stored)


@pytest.fixture
def host(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_run_stores_no_password_and_resumes_with_a_new_one(tmp_path, host, caplog, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE", str(tmp_path / "cache"))

    def data(password):
        return [f"data.{key}=http://ada:{password}@{host}/{key}.jsonl" for key in ("train", "eval")]

    with caplog.at_level("INFO", "meshloom"):
        support.train(support.tiny_recipe(tmp_path, *data("swordfish1")))
        run = support.train(support.tiny_recipe(tmp_path, *data("swordfish2"), "train.steps=4"))
        with pytest.raises(api.UserError, match="Give the whole URL again"):
            evaluate(run)
        assert evaluate(run, data("swordfish3"))["step"] == 4
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [p for p in files if b"swordfish" in p.read_bytes() or "swordfish" in str(p)] == []
    assert "swordfish" not in caplog.text


def test_a_checkpoint_url_may_have_no_secret(tmp_path):
    with pytest.raises(api.UserError, match="environment variables") as refusal:
        support.tiny_recipe(tmp_path, "checkpoint.url=az://store/run?sig=swordfish")
    assert "swordfish" not in str(refusal.value)
