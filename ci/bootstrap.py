"""Set up .venv with nothing but Python and git, then run the quick start or the checks.

python ci/bootstrap.py quickstart
python ci/bootstrap.py test [lint] [types] [newest-torch]
"""

import os
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = ROOT / ".venv" / "bin"


def _run(*command: str) -> None:
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run([BIN / "python", *command], cwd=ROOT, env={**os.environ, "PATH": path})
    if done.returncode:
        sys.exit(done.returncode)


def _install(*arguments: str) -> None:
    _run("-m", "pip", "install", "--quiet", "-c", "ci/constraints.txt", *arguments)


def _test(sessions: list[str]) -> None:
    """Installing and the other sessions each keep one core busy, so they go in pairs."""
    nox, pip = ("-m", "nox", "--no-venv", "-s"), ("-m", "pip", "install", "--quiet")
    others = [name for name in sessions if name != "newest-torch"]
    with tempfile.TemporaryDirectory() as ahead, ThreadPoolExecutor(1) as beside:
        started = []
        if others != sessions:
            started.append(beside.submit(_run, *pip, "--no-compile", f"--target={ahead}", "torch"))
        _install("-r", "requirements-dev.txt")
        _install("--no-deps", "-r", "ci/requirements-no-deps.txt")
        if started:
            started.append(beside.submit(_run, *nox, "newest-torch", "--", ahead))
        if others:
            _run(*nox, *others)
        for job in started:
            job.result()
    _run(*nox, "tests", "coverage")


def main(arguments: list[str]) -> None:
    if arguments[:1] not in (["quickstart"], ["test"]):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("meshloom needs Python 3.11 or newer.")
    print("Installing into .venv. The first time, this takes a few minutes.", flush=True)
    if not (BIN / "pip").exists():
        venv.create(BIN.parent, with_pip=True)
    _install("pip")
    if arguments[0] == "quickstart":
        _install("-r", "ci/requirements-members.txt")
        _run("examples/quickstart/run.py")
    else:
        _test(arguments[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
