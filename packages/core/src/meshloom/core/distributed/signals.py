"""Turn SIGTERM and Ctrl-C into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_signals(react: Callable[[int], None] = lambda number: None) -> Iterator[list[int]]:
    """Collect the signals that arrive in the block. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)
        react(number)

    can_handle = threading.current_thread() is threading.main_thread()
    wanted = (signal.SIGTERM, signal.SIGINT) if can_handle else ()
    # The ranks of --nproc ignore Ctrl-C; their parent passes it on as SIGTERM, once.
    handled = [number for number in wanted if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handle) for number in handled}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
