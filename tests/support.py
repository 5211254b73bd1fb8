"""Helpers for the tests that train: tiny recipes, and ways to read what a run stored."""

import subprocess
import sys

import pytest
import yaml

from meshloom.conformance import runs
from meshloom.conformance.compare import (
    assert_close as assert_close,
    assert_identical as assert_identical,
    relative_error as relative_error,
)
from meshloom.conformance.runs import (
    SGD as SGD,
    first_gradients as first_gradients,
    metrics as metrics,
    stored as stored,
    tiny_run,
    token_rows as token_rows,
    values_of as values_of,
    write_rows as write_rows,
)
from meshloom.core import cli
from meshloom.core.recipe import registry
from meshloom.core.recipe.loading import parse_recipe, with_overrides

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 263  # a prime, above the 257 of the byte tokenizer

LORA = (
    "lora={rank: 3, alpha: 1.5}",
    "lora.target_modules=all-linear",
    "lora.init_lora_weights=false",
)


def tiny_values(folder, *overrides, family="llama"):
    """A recipe for three steps of a tiny random model. Runs may share a folder's data."""
    config = {**registry.MODELS.load(family).tiny, "vocab_size": VOCABULARY}
    model = {"family": family, "config": config | {"initializer_range": 0.1}}
    return with_overrides({"model": model, **tiny_run(folder)}, overrides)


def tiny_recipe(folder, *overrides, family="llama"):
    return parse_recipe(tiny_values(folder, *overrides, family=family))


def tiny_recipe_file(folder, *overrides, family="llama"):
    values = tiny_values(folder, *overrides, family=family)
    (folder / "tiny.yaml").write_text(yaml.safe_dump(values))
    return folder / "tiny.yaml"


def train(recipe, nproc=1):
    """Train, and return the run folder."""
    from meshloom.core import train as run
    from meshloom.core.distributed import launcher

    if nproc > 1:
        launcher.preload(PRELOAD)
    return run(recipe, nproc).folder


PRELOAD = (
    "meshloom.core.workflows.train",
    "meshloom.conformance.accelerators",
    "meshloom.core.workflows.dry_run",
    "meshloom.core.model.pipeline",
    "meshloom.core.workflows.workbench",
    "meshloom.hf.families.gpt2",
    "meshloom.hf.families.qwen3",
    "meshloom.hf.generic.family",
    "meshloom.checkpoint.huggingface",
    "meshloom.core.builtin.cpu",
    "meshloom.core.builtin.optimizers",
    "meshloom.data.plugin.adapters",
    "meshloom.data.plugin.source",
    "meshloom.data.text.dataset.load",
    "meshloom.lora.transform",
    "meshloom.planner.plan",
    "meshloom.planner.plugin",
    "meshloom.planner.recipes",
    "pyarrow",
    "pytest",
    "rich.progress",
    "transformers.models.auto.tokenization_auto",
    "transformers.tokenization_utils_tokenizers",
)


def assert_same_run(run, reference, tolerance=1e-5):
    """The kit passes over any gradient that is tiny. Here that is only a key's bias."""
    runs.assert_same_run(run, reference, tolerance)
    found, expected = (
        {name: g for name, g in first_gradients(folder).items() if not name.endswith("k_proj.bias")}
        for folder in (run, reference)
    )
    assert_close(found, expected, tolerance, "gradients")


def command(capsys, *arguments):
    """Run the CLI in this process. Returns the exit status, stdout and stderr."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        cli.main([str(argument) for argument in arguments])
    return stop.value.code, *capsys.readouterr()


def start(*arguments, launcher=(), **options):
    """Start the CLI in a process of its own, with its output captured."""
    words = [sys.executable, *launcher, "-m", "meshloom", *map(str, arguments)]
    return subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )
