"""Data sets, ranks and loopback servers for the streaming tests."""

import http.server
import itertools
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

from meshloom.data import ShardWriter

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


@pytest.fixture(autouse=True)
def _nothing_outside(monkeypatch, tmp_path_factory):
    """No rank, proxy or cloud account of the machine leaks into a test."""
    pattern = r"AWS_.*|AZURE_.*|GOOGLE_.*|(GLOBAL_)?RANK|WORLD_SIZE|.*_PROXY"
    for name in [name for name in os.environ if re.fullmatch(pattern, name.upper())]:
        monkeypatch.delenv(name)
    absent = str(tmp_path_factory.getbasetemp() / "absent")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):  # obstore ignores the switch above
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", absent)
    monkeypatch.setenv("AWS_CONFIG_FILE", absent)


@pytest.fixture
def write(tmp_path):
    """Write samples to a new folder and return it."""
    numbers = itertools.count()

    def write(samples, chunk_size=10, folder=None, **options):
        folder = folder or tmp_path / f"data{next(numbers)}"
        with ShardWriter(folder, chunk_size=chunk_size, **options) as writer:
            for sample in samples:
                writer.write(sample)
        return folder

    return write


@pytest.fixture
def flat():
    """Join batches of numbers into one list."""
    return lambda batches: [value for batch in batches for value in batch.tolist()]


@pytest.fixture
def assert_same():
    """Compare values and their types, at any depth."""

    def same(found, expected):
        if hasattr(expected, "getbands"):
            assert (found.mode, found.size) == (expected.mode, expected.size)
            assert found.convert("RGBA").tobytes() == expected.convert("RGBA").tobytes()
            return
        assert type(found) is type(expected)
        if isinstance(expected, dict):
            assert list(found) == list(expected)
            same(list(found.values()), list(expected.values()))
        elif isinstance(expected, list | tuple):
            for pair in zip(found, expected, strict=True):
                same(*pair)
        elif hasattr(expected, "dtype"):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert found.tolist() == expected.tolist()
        else:
            assert found == expected

    return same


@pytest.fixture
def flip():
    """Invert one byte of a file."""

    def flip(path, offset):
        data = np.fromfile(path, np.uint8)
        data[offset] ^= 0xFF
        path.unlink()
        data.tofile(path)

    return flip


class _Files(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET(body=False)

    def do_GET(self, body=True):
        path = self.server.root / unquote(self.path).lstrip("/")
        if not path.is_file():
            self.send_error(404)
            return
        data, status, size = path.read_bytes(), 200, path.stat().st_size
        self.server.gets[path.name] += body
        faults = self.server.faults.get(path.name)
        fault = faults.pop(0) if faults else None
        if fault == "busy":
            self.send_error(503)
            return
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data, status = data[int(span[1]) : int(span[2]) + 1], 206
        data = {"flip": bytes([data[0] ^ 1]) + data[1:], "short": data[:-1]}.get(fault, data)
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Last-Modified", self.date_time_string(path.stat().st_mtime))
        if self.server.etags:
            self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        if span:
            self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{size}")
        self.end_headers()
        if body:
            self.wfile.write(data[: len(data) // 2] if fault == "hang up" else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    """Serve tmp_path. `gets` counts downloads; `faults[name]` lists what the next ones suffer."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Files)
    server.root, server.gets, server.faults, server.etags = tmp_path, Counter(), {}, False
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


class S3Server:
    """moto's server in a process of its own, with one bucket named "bucket"."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder = folder
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self.port}",
            "aws_access_key_id": "test",
            "aws_secret_access_key": "test",
            "region_name": "us-east-1",
        }

    def start(self):
        """Start, with the files under `folder` in the bucket."""
        script = Path(__file__).with_name("s3_server.py")
        self.process = subprocess.Popen([sys.executable, script, str(self.port), self.folder])
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.05)
        self.kill()
        raise RuntimeError("The S3 server did not start. Is moto[server] installed?")

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("bucket"))
    server.start()
    yield server
    server.kill()
