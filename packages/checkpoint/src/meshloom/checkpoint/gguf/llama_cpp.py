"""Run llama.cpp's programs, which are found on the PATH."""

import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshloom.core import api

CONTEXT = 512
_HOST = "127.0.0.1"
_PATIENCE_SECONDS = 1800
# On the CPU and with an unrounded cache, so that only the file can be the cause of a difference.
_EXACT = "--device none --flash-attn off --cache-type-k f32 --cache-type-v f32 --no-repack"
_PLAIN = "--jinja --offline --no-warmup --fit off --parallel 1 --cache-ram 0"


def find(program: str, needed_by: str) -> str:
    if not (path := shutil.which(program)):
        raise api.UserError(
            f"{needed_by} needs llama.cpp's {program}, which is not on the PATH. Install "
            "llama.cpp, for example with: conda install -c conda-forge llama.cpp"
        )
    return path


def quantize(source: Path, target: Path, kind: str) -> None:
    words = [find("llama-quantize", f"--quantize {kind}"), str(source), str(target), kind]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        raise api.RunError(f"llama-quantize failed: {_cause(done.stdout)}")


def _cause(output: bytes) -> str:
    lines = output.decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if any(w in line for w in ("error", "failed", "ASSERT"))]
    return " ".join(errors[:2] or lines[-2:])[:500]


@dataclass(frozen=True)
class Server:
    """A running `llama-server`, which answers only on this machine and to this process."""

    port: int
    key: str

    def ask(self, route: str, **body: Any) -> Any:
        try:
            status, content = self.request("POST", route, json.dumps(body))
        except (OSError, http.client.HTTPException) as error:
            raise api.RunError(f"llama-server did not answer {route}: {error}.") from None
        if status != http.client.OK:
            raise api.RunError(f"llama-server refused {route}: {content[:500]}")
        return json.loads(content)

    def request(self, method: str, route: str, body: str | None = None) -> tuple[int, str]:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        with closing(http.client.HTTPConnection(_HOST, self.port, _PATIENCE_SECONDS)) as link:
            link.request(method, route, body, headers)
            response = link.getresponse()
            return response.status, response.read().decode(errors="replace")


@contextmanager
def serving(model: Path, adapter: Path | None = None) -> Iterator[Server]:
    """Serve a GGUF file for the length of the block."""
    with socket.create_server((_HOST, 0)) as free:
        server = Server(free.getsockname()[1], secrets.token_hex())
    words = [find("llama-server", "--verify"), *_EXACT.split(), *_PLAIN.split()]
    words += ["--host", _HOST, "--port", str(server.port), "--ctx-size", str(CONTEXT)]
    if threads := os.environ.get("OMP_NUM_THREADS"):
        words += ["--threads", threads]
    # The user's own settings for llama.cpp, such as another template, are not under test.
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    env["LLAMA_API_KEY"] = server.key
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        for flag, file in (("--model", model), ("--lora", adapter)):
            if file:  # by another name: llama.cpp would split a path at a comma
                (link := Path(folder, f"{flag[2:]}.gguf")).symlink_to(file.absolute())
                words += [flag, link.name]
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, cwd=folder
        )
        try:
            if not _comes_up(server, process):
                raise api.RunError(
                    f"llama.cpp did not load the export: {_cause(log.read_bytes())} If this build "
                    "is older than the architecture, update it."
                )
            yield server
        finally:
            process.kill()
            process.wait()


def _comes_up(server: Server, process: "subprocess.Popen[bytes]") -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, http.client.HTTPException):
            if server.request("GET", "/health")[0] == http.client.OK:
                return True
        time.sleep(0.02)
    return False
