"""Fail when under 90% of all lines, or of the changed lines, were run by the tests."""

import subprocess
import sys
from pathlib import Path

from coverage import CoverageData
from diff_base import choose_base

FLOOR = 90
REPORTS = Path("reports")


def _succeeds(module: str, *arguments: str) -> bool:
    return subprocess.run([sys.executable, "-m", module, *arguments]).returncode == 0


def _empty_tree() -> str:
    command = ["git", "hash-object", "-t", "tree", "--stdin"]
    return subprocess.run(command, input="", capture_output=True, text=True).stdout.strip()


def _add_files_that_never_ran() -> None:
    (data := CoverageData()).read()
    if data.measured_files():
        data.touch_files([str(file) for file in Path.cwd().glob("p*/*/src/**/*.py")])


def main(selection: list[str]) -> None:
    """`selection` holds coverage's `--omit` or `--include`."""
    base, reason = choose_base()
    print(f"Changed lines are counted from {base[:12] or 'nothing'}: {reason}.", flush=True)
    REPORTS.mkdir(exist_ok=True)
    _add_files_that_never_ran()
    measured = REPORTS / "coverage.xml"
    if not _succeeds("coverage", "xml", "--quiet", "-o", str(measured), *selection):
        sys.exit("There is no coverage to judge. Run `nox -s tests` first.")
    total = _succeeds("coverage", "report", f"--fail-under={FLOOR}", "--precision=1", *selection)
    changed = _succeeds(
        "diff_cover.diff_cover_tool",
        str(measured),
        f"--compare-branch={base or _empty_tree()}",
        "--diff-range-notation=..",
        "--include-untracked",
        f"--fail-under={FLOOR}",
        f"--format=html:{REPORTS}/diff-coverage.html,markdown:{REPORTS}/diff-coverage.md",
    )
    if failed := [name for name, ok in (("all", total), ("changed", changed)) if not ok]:
        sys.exit(f"Coverage of {' and of '.join(failed)} lines is below {FLOOR}%.")


if __name__ == "__main__":
    main(sys.argv[1:])
