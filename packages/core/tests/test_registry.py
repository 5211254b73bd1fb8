"""Plugins as real distributions on the path."""

import sys
import uuid

import pytest

from meshloom.core import api
from meshloom.core.recipe import registry

GOOD = "class Plugin(api.Objective):\n    def build(self): ...\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def distribution(name, source):
        module = f"plugin_{uuid.uuid4().hex}"
        (tmp_path / f"{module}.py").write_text(f"from meshloom.core import api\n{source}")
        (info := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[meshloom.objectives]\nmine = {module}:Plugin\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry._entry_points.cache_clear()
        return module

    yield distribution
    registry._entry_points.cache_clear()


def test_a_plugin_is_imported_only_when_it_is_named(install):
    module = install("acme", GOOD)
    assert "mine" in registry.OBJECTIVES.names()
    registry.OBJECTIVES.load("causal_lm")
    assert module not in sys.modules
    assert registry.OBJECTIVES.load("mine").__module__ == module


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_library", "failed to import .*absent_library"),
        ("Plugin = 3", r"is not a subclass of meshloom\.core\.api\.Objective"),
        (f"{GOOD}    api_version = 0", "is written for plugin API 0, and this is API 1"),
        ("class Plugin(api.Objective): ...", "does not define build"),
    ],
)
def test_a_broken_plugin_is_an_error_that_names_its_distribution(install, source, message):
    install("acme", source)
    with pytest.raises(api.UserError, match=f"'mine' of acme 1.0 {message}"):
        registry.OBJECTIVES.load("mine")


def test_a_name_that_two_distributions_register(install):
    install("acme", GOOD)
    install("zenith", GOOD)
    with pytest.raises(api.UserError, match="registered by acme and zenith"):
        registry.OBJECTIVES.load("mine")


def test_a_missing_plugin_of_ours_names_what_to_install(monkeypatch):
    monkeypatch.setattr(registry.Kind, "installed", lambda self: [])
    with pytest.raises(api.UserError, match=r'pip install "meshloom\[lora\]"'):
        registry.TRANSFORMS.load("lora")
    with pytest.raises(api.UserError, match=r"pip install meshloom$"):
        registry.MODELS.load("llama")
