"""Checks for meshloom's plugins, and helpers for their authors' own tests.

Importing this does not import torch, because pytest loads it for every suite.
"""

from meshloom.conformance.autograd.database import undeclared_functions
from meshloom.conformance.catalogue import check_plugin, checks_for
from meshloom.conformance.checks import Check, NotApplicable
from meshloom.conformance.compare import assert_close, relative_error
from meshloom.conformance.ranks import run_on_ranks

__all__ = [
    "Check",
    "NotApplicable",
    "assert_close",
    "check_plugin",
    "checks_for",
    "relative_error",
    "run_on_ranks",
    "undeclared_functions",
]
