"""The kit behind `meshloom plugins check`."""

from collections.abc import Iterator, Mapping
from typing import Any

from meshloom.conformance.catalogue import check_plugin
from meshloom.core import api


class Conformance(api.Checker):
    """The conformance checks."""

    def build(
        self, name: str, kind: str | None, options: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> Iterator[api.Outcome]:
        return check_plugin(name, kind, options, **settings)
