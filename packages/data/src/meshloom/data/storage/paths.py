"""Paths as users type them. pathlib raises for an unknown `~user` or a name that is too long."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH113
import os
import re
from pathlib import Path
from typing import Literal

WILDCARD = re.compile(r"[*?\[]")


def expand_user(path: str | Path) -> Path:
    """Return `path` with `~` replaced."""
    return Path(os.path.expanduser(path))


def path_kind(path: str | Path) -> Literal["file", "folder", "other"] | None:
    """Return what is at `path`, or None if nothing is."""
    path = expand_user(path)
    if not os.path.exists(path):
        return None
    return "file" if os.path.isfile(path) else "folder" if os.path.isdir(path) else "other"
