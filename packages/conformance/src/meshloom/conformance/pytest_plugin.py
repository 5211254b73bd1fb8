"""Makes a test of each check: mark a test `conformance(NAME)`, and call its `plugin_check`."""

from collections.abc import Callable

import pytest

from meshloom.conformance import Check, NotApplicable, checks_for
from meshloom.core import api


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "conformance(name, kind, options, only, accelerator, compiler): run once for each of a "
        "meshloom plugin's checks, which is the fixture plugin_check",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "plugin_check" not in metafunc.fixturenames:
        return
    if not (marks := list(metafunc.definition.iter_markers("conformance"))):
        pytest.fail("plugin_check needs @pytest.mark.conformance(NAME).", pytrace=False)
    try:
        found = [(m, check) for m in marks for check in checks_for(*m.args, **m.kwargs)]
    except api.UserError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    cases = [
        pytest.param(check, id=f"{mark.args[0] if mark.args else mark.kwargs['name']}-{check.name}")
        for mark, check in found
    ]
    metafunc.parametrize("plugin_check", cases, indirect=True)


@pytest.fixture
def plugin_check(request: pytest.FixtureRequest) -> Callable[[], str]:
    """One check of the plugin that the test's `conformance` mark names."""
    check: Check = request.param

    def run() -> str:
        try:
            return check()
        except NotApplicable as reason:
            pytest.skip(str(reason))

    return run
