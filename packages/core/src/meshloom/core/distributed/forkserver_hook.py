"""Imported first by the process from which ranks are forked, and by no other.

Ctrl-C at the terminal also reaches that process, and would print a traceback of its imports.
"""

import sys
from typing import Any


def _report(kind: type[BaseException], *details: Any) -> None:
    if not issubclass(kind, KeyboardInterrupt):
        sys.__excepthook__(kind, *details)


sys.excepthook = _report
