"""Installs the deliberately broken plugins, for the tests that ask for them."""

import importlib
import sys
from pathlib import Path

import pytest

import support
from meshloom.conformance import check_plugin
from meshloom.core.distributed import launcher
from meshloom.core.recipe import registry

_MODULES = ("broken_families", "broken_functions", "broken_others")


@pytest.fixture(autouse=True)
def _warm_ranks():
    launcher.preload(support.PRELOAD)


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """Register each public class in broken/ under its own name, as one distribution."""
    folder = tmp_path_factory.mktemp("broken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sys, "path", [str(folder), str(Path(__file__).with_name("broken")), *sys.path]
        )
        classes = [
            value
            for module in map(importlib.import_module, _MODULES)
            for name, value in vars(module).items()
            if isinstance(value, type) and value.__module__ in _MODULES and name[0] != "_"
        ]
        lines = []
        for kind in registry.KINDS:
            own = (one for one in classes if issubclass(one, kind.base))
            lines += [f"[meshloom.{kind.name}]"]
            lines += [f"{one.__name__} = {one.__module__}:{one.__name__}" for one in own]
        (info := folder / "broken-0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 0\n")
        (info / "entry_points.txt").write_text("\n".join(lines))
        registry._entry_points.cache_clear()
        yield
    registry._entry_points.cache_clear()


@pytest.fixture
def fault(broken):
    """Run one check, require that it fails, and return what it says."""

    def run(name, check, **options):
        (outcome,) = check_plugin(name, options=options, only=[check])
        assert outcome.status == "failed", outcome
        return outcome.detail.partition("\n")[0]

    return run
