"""No file of the user's is lost or hidden, no password is kept, and no small file runs on."""

import base64
import functools
import gzip
import http.server
import json
import shutil
import threading

import numpy as np
import pytest
import zstandard

from meshloom.data import ShardReader, ShardWriter, convert
from meshloom.data.errors import DataError
from meshloom.data.text import TextSource, inspect_data, prepare
from meshloom.data.text.readers import streams
from meshloom.data.urls import public_url

ROWS = [{"prompt": f"Q{n}", "response": "A"} for n in range(3)]


def _contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("output", ["data", "."])
@pytest.mark.parametrize("overwrite", [False, True])
def test_shards_never_hide_data_files(output, overwrite, write, load, byte_tokenizer, tmp_path):
    source = TextSource(write("top/data/a.jsonl", ROWS))
    write("top/data/b.jsonl", ROWS)
    before = _contents(top := tmp_path / "top")
    with pytest.raises(DataError, match=r"a\.jsonl, which shards there would hide") as raised:
        prepare(source, byte_tokenizer, top / output, overwrite=overwrite)
    assert _contents(top) == before
    prepare(source, byte_tokenizer, advised := str(raised.value).split()[-1].rstrip("."))
    assert len(load(advised).train) == 3
    assert [len(load(top / name).train) for name in ("data", "data/**/*")] == [6, 6]


def test_a_write_replaces_only_its_own_data_set(write, tmp_path):
    write("theirs/index.json", '{"mine": 1}')
    with pytest.raises(DataError, match="that meshloom did not write"):
        ShardWriter(tmp_path / "theirs", mode="overwrite")
    for name in ("README.md", f"shard-{'0' * 32}.bin", ".writing/mine/a", ".writing/b"):
        write(f"ours/{name}", "mine")
    before = _contents(folder := tmp_path / "ours")
    for value in (1, 2):
        with ShardWriter(folder, mode="overwrite") as writer:
            writer.write(value)
    assert before.items() <= _contents(folder).items()
    assert (list(ShardReader(folder)), len(list(folder.glob("shard-*")))) == ([2], 2)


def test_a_source_is_not_overwritten_by_what_is_made_of_it(byte_tokenizer, tmp_path):
    with ShardWriter(folder := tmp_path / "rows") as writer:
        writer.write(ROWS[0])
    (link := tmp_path / "link").symlink_to(folder)
    with pytest.raises(DataError, match="holds the rows to prepare"):
        prepare(TextSource(str(folder)), byte_tokenizer, link, overwrite=True)
    with pytest.raises(DataError, match="in place"):
        convert(folder, link, mode="overwrite")


def test_files_beside_shards_are_not_passed_over_in_silence(write, load, byte_tokenizer, tmp_path):
    prepare(TextSource(path := write("a.jsonl", ROWS)), byte_tokenizer, folder := tmp_path / "out")
    write("out/b.jsonl", ROWS)
    assert "passed over: b.jsonl" in load(folder).notes[0]
    shutil.copy(path, folder)  # as the first release left a folder that was prepared into itself
    with pytest.raises(DataError, match=r"b\.jsonl that are not in them"):
        load(folder)


class _Guarded(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        known = [f"Basic {base64.b64encode(b'al:hunter%d' % n).decode()}" for n in (1, 2)]
        if self.headers["Authorization"] in known:
            return super().send_head()
        return self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    handler = functools.partial(_Guarded, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_password_is_used_and_never_kept(host, write, load, byte_tokenizer, tmp_path):
    write("a.jsonl", [*ROWS, {"prompt": "", "response": "A"}])
    prepare(TextSource(f"http://al:hunter1@{host}/a.jsonl"), byte_tokenizer, tmp_path / "prepared")
    with ShardWriter(tmp_path / "ids") as writer:
        writer.write(np.arange(100, dtype=np.int32))
    for name in ("a.jsonl", "prepared", "ids"):
        one, two = (load(f"http://al:hunter{n}@{host}/{name}", max_length=32) for n in (1, 2))
        assert one.train.fingerprint == two.train.fingerprint
        shown = json.dumps(inspect_data(one))
        assert f"http://{host}/" in shown
        assert "hunter" not in shown
    assert not any(b"hunter" in bytes(path) + data for path, data in _contents(tmp_path).items())


@pytest.mark.parametrize(
    "url",
    [
        "http://al:hunter3@{}/a.jsonl",
        "http://al:hunter1@{}/none.jsonl",
        "http://al:hunter1@{}/bad.jsonl",
        "http://al:hunter1@{}",
        "http://hunter@{}/a.jsonl",
        "http://{}/a.jsonl?X-Amz-Signature=hunter&x=1",
        "http://{}/shards?sig=hunter",
        "ftp://al:hun ter@{}/a.jsonl",
    ],
)
def test_no_error_shows_a_secret(url, host, write, load):
    write("bad.jsonl", "{\n")
    with pytest.raises(DataError, match=host) as raised:
        load(url.format(host))
    assert "hun" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://al:p@ss@host:8/a", "https://host:8/a"),
        ("s3://KEY:se/cret@bucket/a", "s3://bucket/a"),
        *((url, url) for url in ("https://host:8/a@b", "s3://b/part-?.csv", "hf://a/b@c", "a:b@c")),
        ("abfss://container@account/a",) * 2,
    ],
)
def test_only_secrets_leave_a_url(url, public):
    assert public_url(url) == public


def _repeated(piece, start=b"", pack=gzip.compress):
    """About 5 GB in a few megabytes. Both formats allow one frame after another."""
    return pack(start) + pack(piece * (2**22 // len(piece))) * 1200


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz"])
def test_an_endless_line_is_refused_at_the_row_limit(name, write, load):
    with pytest.raises(DataError, match=":1: the row is larger than the limit"):
        load(write(name, _repeated(b"a", b'{"text": "')))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("a.txt.gz", (b"a ", "é".encode())),
        ("a.jsonl.gz", (b"\n", '{"text": "é"}'.encode())),
        ("a.jsonl.zst", (b"a", b'{"text": "', zstandard.compress)),
        ("a.parquet.gz", (b"\0", b"PAR1\x15")),
    ],
)
def test_endless_repetition_is_refused(name, arguments, write, load, monkeypatch):
    monkeypatch.setattr(streams, "MAX_EXPANSION_FROM_BYTES", 2**25)
    with pytest.raises(DataError, match="more than the limit of 250 times its size"):
        load(write(name, _repeated(*arguments)), malformed="skip")
