"""The checks of `meshloom plugins check old_model`, each as a test."""

import pytest


@pytest.mark.conformance("old_model", kind="models")
def test_conformance(plugin_check):
    plugin_check()
