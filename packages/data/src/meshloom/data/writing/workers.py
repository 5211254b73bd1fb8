"""Running tasks in processes, and noticing when one dies."""

import multiprocessing
import pickle
import sys
from multiprocessing import connection
from typing import Any

from meshloom.data.errors import DataError, OptionError, WriteError
from meshloom.data.writing.tasks import ProgressCallback, Task, run_in_worker


def run_tasks(tasks: list[Task], report: ProgressCallback, start_method: str | None) -> None:
    """Run each task in its own process. Return only if every one said that it had finished."""
    context: Any = multiprocessing.get_context(start_method or _default_start_method())
    running: dict[connection.Connection, Any] = {}
    started = []
    try:
        for task in tasks:
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=run_in_worker, args=(task, theirs))
            _start(process)
            theirs.close()
            running[ours] = process
            started.append(process)
        while running:
            # The timeout catches a dead worker whose pipe is held open by a child of its own.
            connection.wait(list(running), timeout=1)
            running = {pipe: p for pipe, p in running.items() if _listen(pipe, p, report)}
    except BaseException:
        for process in started:
            process.terminate()
        for process in started:
            process.join(2)
            process.kill()
        raise
    finally:
        for process in started:
            process.join()


def _default_start_method() -> str:
    """Forking starts at once and takes any function, but not macOS's libraries or a live GPU."""
    torch = sys.modules.get("torch")
    kind = torch.accelerator.current_accelerator() if torch else None
    is_live = torch and kind and getattr(torch.get_device_module(kind), "is_initialized", bool)()
    return "spawn" if sys.platform != "linux" or is_live else "fork"


def _start(process: Any) -> None:
    try:
        process.start()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise OptionError(
            f"fn and inputs cannot be sent to a worker ({error}). "
            "Define fn at the top level of a module, or pass num_workers=0."
        ) from None


def _listen(pipe: connection.Connection, process: Any, report: ProgressCallback) -> bool:
    """Pass on a worker's next message, if there is one, and return whether it is still at work."""
    alive = process.is_alive()
    if alive and not pipe.poll():
        return True
    try:
        message: Any = pipe.recv() if pipe.poll() else EOFError
    except (EOFError, OSError):
        message = EOFError
    if message is EOFError:
        process.join(5)
        raise WriteError(
            f"A worker died with exit code {process.exitcode}, and nothing was published. "
            "If it ran out of memory, lower num_workers or chunk_bytes."
        )
    if isinstance(message, DataError):
        raise message
    if message is not None:
        report(message)
    return message is not None
