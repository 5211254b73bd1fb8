"""Every use that the kit makes of torch's private API. Each has a test."""

from typing import Any

import torch


def autograd_function_db() -> list[Any]:
    """The `OpInfo` entries with which torch tests its own support for `autograd.Function`."""
    flag = "__allow_nonbracketed_mutation_flag"
    # `torch.backends` is a wrapper; the flag is a global of the module within.
    flags = torch.backends.flags_frozen.__globals__
    before = flags[flag]
    with torch.random.fork_rng(devices=[]):
        from torch.testing._internal import autograd_function_db as module
    flags[flag] = before  # the import forbids all later changes to torch.backends
    return list(module.autograd_function_db)
