"""`export --push`, with the Hub's own client and a Hub of our own on loopback."""

import base64
import hashlib
import http.server
import json
import threading
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import transformers

import support
from meshloom.checkpoint.upload import Upload
from meshloom.core import api

TOKEN = "hf_swordfish0123456789"
NAME = "me/tuned"


class Hub(http.server.BaseHTTPRequestHandler):
    """The part of the Hub's protocol that an upload through Git LFS uses."""

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT":
            if len(hub.blobs) >= hub.room:
                return self.answer(400, {"error": f"no room for {self.path}"})
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            hub.puts.append(path)
            return self.answer(200, {})
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(403, {"error": f"refused: {self.headers['Authorization']}"})
        return self.answer(*self.route(hub, path, body))

    do_POST = do_PUT = do_GET

    def route(self, hub, path, body):
        if path == "/api/whoami-v2":
            return 200, {"name": "me"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked, is_new = json.loads(body), hub.private is None
            if is_new:
                hub.private = asked.get("private") or asked.get("visibility") == "private"
            return 200 if is_new else 409, {"url": f"{hub.url}/{NAME}"}
        if hub.private is None or NAME not in path:
            return 404, {}
        if "/tree/" in path:
            return 200, [
                {"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files
            ]
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            for file in files:
                is_large = file["path"].endswith((".safetensors", ".gguf"))
                file |= {"uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            return 200, {"files": files}
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for entry in (entry for entry in objects if entry["oid"] not in hub.blobs):
                entry["actions"] = {"upload": {"href": f"{hub.url}/{entry['oid']}?sig=swordfish"}}
            return 200, {"transfer": "basic", "objects": objects}
        if "/commit/" in path:
            for change in map(json.loads, body.splitlines()):
                key, value = change["key"], change["value"]
                if key == "file":
                    hub.files[value["path"]] = base64.b64decode(value["content"])
                elif key == "lfsFile":
                    hub.files[value["path"]] = hub.blobs[value["oid"]]
                elif key == "deletedFile":
                    del hub.files[value["path"]]
            return 200, {"commitUrl": f"{hub.url}/{NAME}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {"id": NAME, "private": hub.private, "sha": "0" * 40}

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.url, server.token = f"http://127.0.0.1:{server.server_port}", TOKEN
    server.private, server.files, server.blobs, server.puts, server.room = None, {}, {}, [], 1000
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    settings = {"ENDPOINT": server.url, "HF_TOKEN_PATH": str(tmp_path / "no-login")}
    settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return support.train(support.tiny_recipe(folder, *support.LORA, "train.steps=1"))


@pytest.fixture
def push(run, hub, capsys):
    def call(*words, name=NAME):
        status, out, error = support.command(capsys, "export", run, "--push", name, *words)
        stored = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
        assert "swordfish" not in out + error
        assert not any(b"swordfish" in content for content in (*stored, *hub.files.values()))
        return status, error

    return call


def test_a_private_repository_gets_the_export_and_none_of_the_users_files(push, hub, run, tmp_path):
    (run / "export/notes.txt").write_text("mine")
    status, error = push(name="tuned")
    assert (status, hub.private) == (0, True)
    assert f"Uploaded to {hub.url}/{NAME}" in error
    assert "names a folder of this machine" in error
    files = [p for p in (run / "export").rglob("*") if p.is_file() and p.name != "notes.txt"]
    assert hub.files == {str(path.relative_to(run / "export")): path.read_bytes() for path in files}
    assert b"library_name: peft" in hub.files["README.md"]

    hub.files["LICENSE"] = b"theirs"
    assert push("--merge")[0] == 0
    assert "adapter_config.json" not in hub.files
    assert hub.files["LICENSE"] == b"theirs"
    for name in (name for name in hub.files if "/" not in name):
        (tmp_path / name).write_bytes(hub.files[name])
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)).__name__.startswith(
        "Llama"
    )


def test_a_gguf_file_goes_with_its_modelfile_and_a_card(push, hub, tmp_path):
    assert push("--format=gguf", "--public", "-o", tmp_path / "out/tuned.gguf")[0] == 0
    assert (hub.private, hub.files.keys()) == (False, {"tuned.gguf", "Modelfile", "README.md"})
    assert hub.files["tuned.gguf"] == (tmp_path / "out/tuned.gguf").read_bytes()
    assert not (tmp_path / "out/README.md").exists()


def test_the_same_command_again_sends_only_what_has_not_arrived(push, hub, tmp_path):
    words, hub.room = ("--merge", "--shard-size=20KB", "-o", tmp_path / "out"), 1
    status, error = push(*words)
    assert (status, hub.files) == (1, {})
    assert "Run the same command again" in error
    arrived, hub.room = len(hub.puts), 1000
    assert push(*words)[0] == 0
    assert 0 < arrived < len(hub.puts) == len(set(hub.puts))
    assert len(hub.puts) == len(list((tmp_path / "out").glob("*.safetensors")))


@pytest.mark.parametrize(
    ("state", "words", "message"),
    [
        ({"private": False}, [], "is public. Add --public"),
        ({"private": True}, ["--public"], "is private"),
        ({"token": "another"}, [], "does not let this login write"),
        ({}, ["--push=https://me:swordfish@hub/x"], "OWNER/NAME"),
    ],
)
def test_what_would_go_wrong_is_refused(push, hub, tmp_path, state, words, message):
    vars(hub).update(state)
    status, error = push(*words, "-o", tmp_path / "out")
    assert (status, hub.files, hub.blobs, (tmp_path / "out").exists()) == (2, {}, {}, False)
    assert message in error


def test_a_login_is_needed(push, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    status, error = push()
    assert status == 2
    assert "hf auth login" in error


def test_offline_mode_is_named(push, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    status, error = push()
    assert status == 2
    assert "Unset HF_HUB_OFFLINE" in error


def test_an_adapter_does_not_replace_its_own_base(hub, tmp_path):
    hub.private, hub.files = True, {"model.safetensors": b"base"}
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": NAME}))
    with pytest.raises(api.UserError, match="is the adapter's base"):
        Upload(NAME, False).send(tmp_path)
    assert hub.files == {"model.safetensors": b"base"}
