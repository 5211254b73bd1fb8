"""Import the functions that a recipe names, and call them within a time limit."""

import asyncio
import functools
import importlib
import inspect
import operator
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import xxhash

from meshloom.core import api

T = TypeVar("T")


class Hung(BaseException):
    """A call ran past its limit. It is no `Exception`, which the called code might catch."""


def load_function(reference: str) -> Callable[..., Any]:
    """Import an `api.FunctionReference`. As under `python`, a file can import its neighbours."""
    place, _, name = reference.rpartition(":")
    file = Path(place).expanduser().absolute() if place.endswith(".py") else None
    if file and not file.is_file():
        raise api.UserError(f"The file of the function {reference} does not exist.")
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        module = _from_file(file, file.read_bytes()) if file else importlib.import_module(place)
    except Exception as error:  # the user's code may fail in any way
        raise api.UserError(f"Importing {place} raised {described(error)}.") from None
    try:
        function: Callable[..., Any] = operator.attrgetter(name)(module)
    except AttributeError:
        hint = api.did_you_mean(name, dir(module))
        raise api.UserError(f"{place} has no function {name!r}.{hint}") from None
    if not callable(function):
        raise api.UserError(f"{reference} is not a function.")
    return function


@functools.cache
def _from_file(file: Path, source: bytes) -> ModuleType:
    """A file runs once, however many of its functions are named."""
    name = f"{file.stem}_{xxhash.xxh32_hexdigest(bytes(file))}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def described(error: BaseException) -> str:
    """An exception in one line, with the first line of the user's code on its way."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = str(Path(__file__).parents[1]), str(Path(asyncio.__file__).parents[1]), "<"
    frame = next((one for one in frames if not one.filename.startswith(ours)), None)
    where = f" ({Path(frame.filename).name}:{frame.lineno})" if frame else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}{where}"


def call_all(calls: Sequence[Callable[[], Any]], seconds: float) -> list[Any]:
    """Return each call's result, or what it raised. Those that are async run at the same time.

    A call that takes more than `seconds` gives `Hung`, as do the later ones, which are not made.
    """
    results: list[Any] = []
    for call in calls:
        has_hung = results and isinstance(results[-1], Hung)
        results.append(Hung() if has_hung else _outcome(call, seconds))
    waiting = {at: _started(one) for at, one in enumerate(results) if inspect.isawaitable(one)}
    deadline = time.monotonic() + seconds
    for at, future in waiting.items():
        results[at] = _awaited(future, max(deadline - time.monotonic(), 0))
    return results


def _outcome(call: Callable[[], T], seconds: float) -> T | BaseException:
    if threading.current_thread() is not threading.main_thread():  # no signal can reach it
        future = Future[Any]()
        future.set_running_or_notify_cancel()  # so that it still takes a result that comes late
        threading.Thread(target=_fulfil, args=(future, call), daemon=True).start()
        return _awaited(future, seconds)
    # Not in a thread: libraries that rewards use, such as Math-Verify, set alarms of their own.
    try:
        with _interrupted_after(seconds):
            return call()
    except (Exception, Hung, SystemExit) as error:
        return error


def _fulfil(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


def _awaited(future: Future[T], seconds: float) -> T | BaseException:
    try:
        return future.exception(seconds) or future.result()
    except TimeoutError:
        future.cancel()
        return Hung()


def _started(awaitable: Awaitable[T]) -> Future[T]:
    async def result() -> T:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(result(), _loop())


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, because a client may be bound to the loop that it met."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="meshloom-rewards", daemon=True).start()
    return loop


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        if not done.is_set():
            raise Hung

    def watch(thread: int) -> None:
        wait = seconds
        while not done.wait(wait):
            signal.pthread_kill(thread, signal.SIGURG)  # without a handler, it does nothing
            wait = 1

    done, before = threading.Event(), signal.signal(signal.SIGURG, interrupt)
    threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.signal(signal.SIGURG, before)
