"""Parse YAML, JSON and TOML into plain data, within limits."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from meshloom.core.api import UserError

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
"""Counted after YAML aliases are expanded."""
MAX_DEPTH = 32

_NUMBERS = {
    "int": r"[-+]?(0|[1-9][0-9_]*)$",
    "float": r"[-+]?([0-9][0-9_]*\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?$"
    r"|[-+]?\.(inf|nan)$",
}


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars (1e-4 is a number; 010, 1:30 and dates are text), and no repeated key."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH}")
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(node, yaml.MappingNode):
            _unique([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        return node


_Loader.yaml_implicit_resolvers = {
    first: [pair for pair in pairs if not pair[0].endswith((":int", ":float", ":timestamp"))]
    for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern in _NUMBERS.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(_pattern), list("-+.0123456789")
    )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} stands twice in one section")
        found[key] = value
    return found


def _check_size(root: Any) -> None:
    """Walk parsed data or YAML nodes as they would be expanded, and stop at the limits."""
    pending, seen = [(root, 0)], 0
    while pending:
        item, depth = pending.pop()
        children = _children(item)
        seen += len(children)
        if seen > MAX_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH}")
        pending.extend((child, depth + 1) for child in children)


def _children(item: Any) -> list[Any]:
    if isinstance(item, yaml.MappingNode):
        return [node for pair in item.value for node in pair]
    if isinstance(item, yaml.SequenceNode):
        return list(item.value)
    if isinstance(item, dict):
        return list(item.values())
    return item if isinstance(item, list) else []


def _yaml(text: str) -> Any:
    loader = _Loader(text)
    if (node := loader.get_single_node()) is None:
        return None
    _check_size(node)
    return loader.construct_document(node)


def parse(text: str, what: str, suffix: str = ".yaml") -> Any:
    """Parse `text` by the file ending `suffix`. `what` names it in messages."""
    try:
        if suffix not in (".json", ".toml"):
            return _yaml(text)
        is_json = suffix == ".json"
        data = json.loads(text, object_pairs_hook=_unique) if is_json else tomllib.loads(text)
        _check_size(data)
        return data
    except RecursionError:
        cause = f"it is nested deeper than the limit of {MAX_DEPTH}"
    except yaml.MarkedYAMLError as error:
        where = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = f"{error.problem}{where}"
    except (ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
    raise UserError(f"Cannot read {what}: {cause}.")


def read_file(path: Path, what: str = "the recipe") -> Any:
    """Parse a recipe file. It may be a pipe, so its size is known only by reading."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {what} {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(
            f"{what.capitalize()} {path} is larger than the limit of {MAX_BYTES // 1024} KiB. "
            "If it is data, give it as data.train=PATH."
        )
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"Line {line} of {what} {path} is not UTF-8. Save it as UTF-8.") from None
    return parse(text, f"{what} {path}", path.suffix.lower())
