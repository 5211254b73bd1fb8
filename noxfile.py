"""The project's checks. `nox -l` lists them; with `--no-venv` they use the current environment."""

import argparse
import re
import shutil
import sys
import tempfile
import xml.etree.ElementTree as ET
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "coverage"]
nox.options.default_venv_backend = "venv"

PINS = ("-c", str(Path("ci/constraints.txt").resolve()))
REPORTS = Path("reports")
MEMBERS = [file.parent for file in sorted(Path().glob("p*/*/pyproject.toml"))]
VARIED = ["torch", "transformers"]
ON_THE_NEWEST_TORCH = (
    "tests/test_against_transformers.py::test_adamw_with_decay_clipping_and_a_schedule_over_two_epochs",
    "tests/test_against_transformers.py::test_compiled_blocks_are_reused_as_the_lengths_vary",
    "tests/test_gpu_kernels.py::test_a_whole_step_has_the_gradients_of_plain_torch",
    "tests/test_shortcuts.py::test_on_ranks",
)
"""A peer's result, torch.compile, its Triton, and every kind of parallelism."""
# Only hardware can run these. They are left out of the CPU gate, and `accelerator` measures them.
HARDWARE_MODULES = {
    "cuda": "*/meshloom/core/builtin/cuda.py,*/meshloom/core/kernels/cuda/flash.py",
    "mps": "*/meshloom/core/builtin/mps.py",
    "npu": "*/meshloom/npu/ascend.py",
}


def _install(session: nox.Session, *arguments: str) -> None:
    if session.venv_backend != "none":
        session.install(*PINS, *arguments)


def _install_everything(session: nox.Session) -> None:
    _install(session, "-r", "requirements-dev.txt")
    _install(session, "--no-deps", "-r", "ci/requirements-no-deps.txt")


def _pytest(session: nox.Session, markers: str, *options: str) -> None:
    """Run tests under coverage, which follows them into their ranks and subprocesses."""
    _install_everything(session)
    # Under PYTHONDONTWRITEBYTECODE, every rank and subprocess would compile the source again.
    session.run("python", "-m", "compileall", "-q", *(str(folder / "src") for folder in MEMBERS))
    # Absolute paths, because tests start processes in other folders.
    env = {"COVERAGE_ROOT": str(Path.cwd()), "COVERAGE_FILE": str(Path.cwd() / ".coverage")}
    session.run("coverage", "erase", env=env)
    session.run(
        "coverage", "run", "-m", "pytest", "-m", markers, *options, *session.posargs, env=env
    )
    session.run("coverage", "combine", "--quiet", env=env)


_IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and check the import rules."""
    _install_everything(session)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Run strict mypy on the source."""
    _install_everything(session)
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the gate: the unit tests and a covering sample of the distributed ones."""
    _pytest(session, "not exhaustive and not requires", *_IN_PARALLEL)


@nox.session
def coverage(session: nox.Session) -> None:
    """Fail below 90% of all lines or of the changed ones, as the last test session measured."""
    _install(session, "coverage", "diff-cover")
    session.run("python", "ci/coverage_gate.py", f"--omit={','.join(HARDWARE_MODULES.values())}")


@nox.session
def distributed(session: nox.Session) -> None:
    """Run every test that starts ranks, on gloo."""
    _pytest(session, "distributed and not requires", *_IN_PARALLEL)


@nox.session
def conformance(session: nox.Session) -> None:
    """Run the conformance checks on every plugin of the project, and on the broken ones."""
    suites = "packages/conformance", "plugins/example", "tests/test_conformance.py"
    _pytest(session, "not requires", *_IN_PARALLEL, *suites)


@nox.session
def plugin_author(session: nox.Session) -> None:
    """Outside the checkout, write a plugin, install it, check it and train it with tp 2."""
    if session.venv_backend == "none":
        session.error("This session installs the project, so it needs an environment of its own.")
    session.install(*PINS, ".[conformance,lora,planner]", "pytest")
    data = Path("examples/pretrain/reports.jsonl").resolve()
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        session.run("pip", "uninstall", "--yes", "meshloom-family-my-model", silent=True)
        session.run("meshloom", "plugins", "new", "my_model")
        session.install(*PINS, "./my_model")
        session.run("meshloom", "plugins", "check", "my_model")
        session.run("pytest", "--quiet", "my_model")
        keys = "model.family=my_model", f"data.train={data}", "data.max_length=128", "train.steps=3"
        session.run("meshloom", "train", *keys, "parallel.tp=2", "output=run", "--nproc=2")
        session.run("meshloom", "generate", "run/export", "--prompt=The", "--max-new-tokens=4")


@nox.session
def float8(session: nox.Session) -> None:
    """Test float8 by emulation. Once torchao is installed, every import of a model is slower."""
    _install(session, "torchao")
    _pytest(session, "not requires", "tests/test_float8.py")


@nox.session
def full(session: nox.Session) -> None:
    """Run every test that needs no accelerator."""
    _install_everything(session)
    _install(session, "--no-deps", "-r", "ci/requirements-corpus-peers.txt")
    # In a folder of its own: transformers and accelerate act otherwise once they can import it.
    with tempfile.TemporaryDirectory() as folder:
        wanted = "deepspeed", "einops", "hjson", "msgpack", "ninja", "py-cpuinfo"
        session.run(
            "pip", "install", *PINS, "--no-deps", f"--target={folder}", *wanted, silent=True
        )
        session.env["DEEPSPEED_FOLDER"] = folder
        _pytest(session, "not requires", *_IN_PARALLEL)


@nox.session
def accelerator(session: nox.Session) -> None:
    """Run the tests for the devices that are present, and gate the modules that only they run."""
    results = REPORTS / "accelerator.xml"
    kind = "npu" if shutil.which("npu-smi") else "mps" if sys.platform == "darwin" else "cuda"
    if kind == "npu":
        _install(session, "torch-npu")  # the pin of torch chooses its release
    else:
        _install(session, "torchao")
    _pytest(session, "requires", f"--junitxml={results}")
    cases = list(ET.parse(results).iter("testcase"))
    if all(case.find("skipped") is not None for case in cases):
        session.error("Every test was skipped: this machine has no CUDA, MPS or NPU device.")
    session.run("python", "ci/coverage_gate.py", f"--include={HARDWARE_MODULES[kind]}")


@nox.session
def benchmark(session: nox.Session) -> None:
    """Run meshloom and its peers in turns: nox -s benchmark -- DATA_FOLDER [JOB ...]."""
    _install_everything(session)
    session.run("python", "benchmarks/speed/compare.py", *session.posargs)


@nox.session(name="gpu-report")
def gpu_report(session: nox.Session) -> None:
    """Test, measure and profile one GPU: nox -s gpu-report -- DATA_FOLDER [PART ...], or --tiny."""
    _install_everything(session)
    if "--tiny" not in session.posargs:
        _install(session, "liger-kernel", "torchao")
    session.run("python", "benchmarks/speed/report.py", *session.posargs)


def _oldest(library: str) -> str:
    """The highest of the floors that the members declare."""
    texts = "".join((folder / "pyproject.toml").read_text() for folder in MEMBERS)
    floors = re.findall(rf'"{library}>=([0-9.]+)"', texts)
    return f"{library}=={max(floors, key=lambda floor: [*map(int, floor.split('.'))])}"


def _test_with(session: nox.Session, ahead: str, *options: str) -> None:
    """Run tests of the gate with the libraries in `ahead` in place of the pinned ones."""
    # The pinned Hub client registers a pytest plugin, which an older one lacks.
    env = {"PYTHONPATH": ahead, "PYTEST_ADDOPTS": "-p no:huggingface_hub"}
    shown = ", ".join(f"'{name}', {name}.__version__" for name in VARIED)
    session.run("python", "-c", f"import {', '.join(VARIED)}; print({shown})", env=env)
    session.run("pytest", "-m", "not exhaustive and not requires", *options, env=env)


@nox.session
@nox.parametrize("end", ["oldest", "newest"], ids=["oldest", "newest"])
def versions(session: nox.Session, end: str) -> None:
    """Run the gate's tests with the oldest or the newest torch and transformers.

    After `--`, --only=transformers keeps the pinned torch, and the rest goes to pytest.
    """
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--only", choices=VARIED)
    chosen, for_pytest = parser.parse_known_args(session.posargs)
    libraries = [chosen.only] if chosen.only else VARIED
    _install_everything(session)
    # In a folder of their own, which leaves the environment as it is.
    with tempfile.TemporaryDirectory() as ahead:
        wanted = map(_oldest, libraries) if end == "oldest" else libraries
        session.run("pip", "install", "--no-compile", f"--target={ahead}", *wanted, silent=True)
        _test_with(session, ahead, *(for_pytest or _IN_PARALLEL))


@nox.session(name="newest-torch")
def newest_torch(session: nox.Session) -> None:
    """Run a sample on the torch that `pip install` gives users. -- FOLDER names one that has it."""
    _install_everything(session)
    with tempfile.TemporaryDirectory() as ahead:
        if not session.posargs:
            session.run("pip", "install", "--no-compile", f"--target={ahead}", "torch", silent=True)
        _test_with(session, (*session.posargs, ahead)[0], *ON_THE_NEWEST_TORCH)


def _build_all(session: nox.Session) -> None:
    """Each wheel is made from its sdist, so a file that the sdist lacks is missed."""
    _install(session, "build")
    shutil.rmtree("dist", ignore_errors=True)
    for folder in (".", *MEMBERS):
        session.run("python", "-m", "build", "--outdir=dist", str(folder), silent=True)


@nox.session
def members(session: nox.Session) -> None:
    """Test each member's wheel with only what it declares: nox -s members -- [MEMBER ...]."""
    _install_everything(session)
    _build_all(session)
    session.run("python", "ci/isolate.py", *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Build all into dist/, train from the wheels and from a git URL, then run `members`."""
    if session.venv_backend == "none":
        session.error("This session installs the project, so it needs an environment of its own.")
    _build_all(session)
    session.notify("members")
    root = Path.cwd()
    names = ["meshloom", *(f"meshloom-{folder.name}" for folder in MEMBERS)]
    (wheel,) = root.glob("dist/meshloom-[0-9]*.whl")
    for requirement in (
        (f"--find-links={root / 'dist'}", f"{wheel}[all]"),
        (f"meshloom[all] @ git+file://localhost{root.as_posix()}",),
    ):
        session.run("pip", "uninstall", "--yes", *names, silent=True)
        with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
            session.install(*PINS, *requirement)
            shutil.copytree(root / "examples", "examples")
            recipe = "examples/pretrain/recipe.yaml", "train.steps=2", "lora.rank=2", "output=run"
            session.run("meshloom", "train", *recipe)
            session.run("meshloom", "generate", "run", "--prompt=The", "--max-new-tokens=4")
