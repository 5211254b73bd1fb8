"""The code stays easy to follow: small folders, and a step that moves in one direction."""

import collections
import sys
from pathlib import Path

import pytest

import support
from meshloom.core.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
MAX_MODULES = 20
MAX_FILES_IN_A_STEP = 30


def test_no_folder_has_many_modules():
    files = [*ROOT.glob("packages/*/src/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")]
    counts = collections.Counter(file.parent for file in files if file.name != "__init__.py")
    assert len(counts) > 30
    assert {folder: n for folder, n in counts.items() if n > MAX_MODULES} == {}


def _own_files(frame):
    """meshloom's files on the stack, outermost first."""
    files = []
    while frame:
        _, found, file = frame.f_code.co_filename.rpartition("/src/meshloom/")
        files += [file] if found else []
        frame = frame.f_back
    return tuple(reversed(files))


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    """Every call stack of the second step of a LoRA run. The first also sets up the kernels."""
    seen, train_step = set(), Trainer.train_step

    def record(frame, event, _):
        if event == "call" and "/src/meshloom/" in frame.f_code.co_filename:
            seen.add(_own_files(frame))

    def traced(trainer):
        sys.setprofile(record if trainer.progress.step == 1 else None)
        try:
            return train_step(trainer)
        finally:
            sys.setprofile(None)

    recipe = support.tiny_recipe(tmp_path_factory.mktemp("run"), *support.LORA)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_step", traced)
        support.train(recipe)
    return {stack[stack.index("core/training/trainer.py") :] for stack in seen}


def test_a_lora_step_crosses_few_files(stacks):
    files = sorted({file for stack in stacks for file in stack})
    assert {"core/training/train_module.py", "core/kernels/projections.py"} <= set(files)
    assert len(files) <= MAX_FILES_IN_A_STEP, "\n".join(files)


def test_a_step_returns_to_no_folder_that_it_has_left(stacks):
    for stack in stacks:
        folders = [Path(file).parent for file in stack if not file.startswith("core/kernels/")]
        entered = [b for a, b in zip([None, *folders], folders, strict=False) if a != b]
        assert len(entered) == len(set(entered)), stack
