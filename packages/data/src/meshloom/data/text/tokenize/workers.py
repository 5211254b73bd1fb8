"""Encodes batches in worker processes, and hands them back in order.

The workers are fresh interpreters on pipes. `multiprocessing` would fork the tokenizer's threads
or import the user's main script again, with torch.
"""

import os
import pickle
import queue
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any, cast

from meshloom.data.errors import DataError
from meshloom.data.text.tokenize.examples import EncodedBatch, RowBatch, RowEncoder

INLINE_BATCHES = 8
"""So many are done before any worker starts: a small file is not worth their start-up."""
_DEFAULT_WORKERS = 4


def encode_all(
    encoder: RowEncoder, batches: Iterable[RowBatch], workers: int | None = None
) -> Generator[EncodedBatch]:
    """Yield `encoder(batch)` for each batch. With `workers=0`, all is done in this process."""
    batches = iter(batches)
    yield from map(encoder, islice(batches, INLINE_BATCHES))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if workers is None:
        workers = min(cores, _DEFAULT_WORKERS) if cores > 1 else 0
    if workers == 0:
        yield from map(encoder, batches)
    elif following := next(batches, None):
        threads = max(1, cores // workers)
        yield from _in_workers(encoder, chain([following], batches), workers, threads)


def _in_workers(
    encoder: RowEncoder, batches: Iterator[RowBatch], count: int, threads: int
) -> Iterator[EncodedBatch]:
    workers = [_Worker(encoder, threads) for _ in range(count)]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def encode(batch: RowBatch) -> EncodedBatch:
        worker = idle.get()
        try:
            return worker.encode(batch)
        finally:
            idle.put(worker)

    pool, pending = ThreadPoolExecutor(count), deque[Future[EncodedBatch]]()
    try:
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            if len(pending) > 3 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for worker in workers:
            worker.process.kill()
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()


class _Worker:
    def __init__(self, encoder: RowEncoder, threads: int) -> None:
        settings = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "RAYON_NUM_THREADS": str(threads),
            "TOKENIZERS_PARALLELISM": str(threads > 1).lower(),
            "OMP_NUM_THREADS": "1",
        }
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **settings},
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        self._requests = cast(IO[bytes], self.process.stdin)
        self._replies = cast(IO[bytes], self.process.stdout)
        self._setup: list[Any] = [(encoder.tokenizer, encoder.options)]

    def encode(self, batch: RowBatch) -> EncodedBatch:
        messages, self._setup = [*self._setup, batch], []
        try:
            for message in messages:
                _send(message, self._requests)
            reply: EncodedBatch | DataError = pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise DataError(
                f"A tokenizing worker ended with status {self.process.wait()} near {batch.name}:"
                f"{batch.rows[0].line}. If memory ran out, lower data.workers."
            ) from None
        if isinstance(reply, DataError):
            raise reply
        return reply

    def close(self) -> None:
        with suppress(OSError):
            self._requests.close()
        self._replies.close()
        self.process.wait()


def _send(message: Any, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Be a worker, until the parent closes the pipe or dies."""
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        encoder = RowEncoder(*pickle.load(requests))
        while True:
            try:
                _send(encoder(pickle.load(requests)), replies)
            except DataError as error:
                _send(error, replies)


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
