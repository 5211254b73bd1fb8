"""The coverage gate can fail: run for real, on a small repository with our settings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODULE = "packages/core/src/meshloom/core/thing.py"
COVERED = "".join(f"value_{n} = {n}\n" for n in range(100))
UNCOVERED = "def never_called():\n    a = 1\n    b = 2\n    return a + b\n"


def _run(folder, *command):
    env = {
        k: v for k, v in os.environ.items() if not k.startswith(("COVERAGE", "DIFF_BASE", "GIT_"))
    }
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def _git(folder, *arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    done = _run(folder, "git", *identity, *arguments)
    assert done.returncode == 0, done.stderr


def _commit(folder):
    _git(folder, "add", "--all")
    _git(folder, "commit", "--message=change")


def _gate(folder):
    measured = _run(folder, sys.executable, "-m", "coverage", "run", MODULE)
    assert measured.returncode == 0, measured.stderr
    _run(folder, sys.executable, "-m", "coverage", "combine")
    done = _run(folder, sys.executable, ROOT / "ci/coverage_gate.py")
    return done.stderr.splitlines()[-1] if done.returncode else "passed"


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "origin"
    (folder / MODULE).parent.mkdir(parents=True)
    (folder / MODULE).write_text(COVERED)
    for name in ("pyproject.toml", ".gitignore"):
        (folder / name).write_text((ROOT / name).read_text())
    _git(folder, "init", "--initial-branch=main")
    _commit(folder)
    return folder


def test_covered_changes_pass_and_are_reported(repository):
    assert _gate(repository) == "passed"
    (repository / MODULE).write_text(COVERED + "more = 1\n")
    assert _gate(repository) == "passed"
    assert all(
        "thing" in (repository / f"reports/diff-coverage.{end}").read_text()
        for end in ("html", "md")
    )


@pytest.mark.parametrize("state", ["edited", "new file", "on a branch", "in a fresh clone"])
def test_an_uncovered_change_fails_although_the_total_is_high(repository, tmp_path, state):
    if state == "on a branch":
        _git(repository, "checkout", "-b", "work")
    if state == "new file":
        (repository / MODULE).with_name("never_imported.py").write_text(UNCOVERED)
    else:
        (repository / MODULE).write_text(COVERED + UNCOVERED)
    if state in ("on a branch", "in a fresh clone"):
        _commit(repository)
        (repository / "README.md").write_text("A later commit that touches no source.")
        _commit(repository)
    if state == "in a fresh clone":
        _git(tmp_path, "clone", repository, "clone")
        repository = tmp_path / "clone"
    assert _gate(repository) == "Coverage of changed lines is below 90%."


def test_a_low_total_fails_although_the_change_is_covered(repository):
    (repository / MODULE).write_text(COVERED + UNCOVERED * 10)
    _commit(repository)
    (repository / MODULE).write_text(COVERED + UNCOVERED * 10 + "more = 1\n")
    assert _gate(repository) == "Coverage of all lines is below 90%."
