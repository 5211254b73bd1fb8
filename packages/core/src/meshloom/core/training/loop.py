"""The training loop."""

from typing import Literal

from meshloom.core.api import Request
from meshloom.core.distributed.signals import deferred_signals
from meshloom.core.training.trainer import Trainer


def run_loop(run: Trainer) -> int:
    """Train to the last step, or until asked to stop. Return the signal that stopped it, or 0."""
    status: Literal["finished", "interrupted", "failed"] = "failed"
    try:
        with deferred_signals() as signals:
            signal = _steps(run, signals)
            run.save()
            with run.ranks.no_timeout():
                run.saver.wait()
        status = "interrupted" if signal else "finished"
    finally:
        run.prefetcher.close()
        run.saver.close()
        with run.ranks.no_timeout():  # a tracker may still be sending
            run.listeners.end(run.view(), status)
            if status != "failed":
                run.ranks.all_gather(None)
    return signal


def _steps(run: Trainer, signals: list[int]) -> int:
    progress, eval_every, signal = run.progress, run.recipe.train.eval_every, 0.0
    # Callbacks run on one rank, and clocks and signals differ: all act on one answer.
    (stop,) = run.ranks.all_max(Request.STOP in run.start() and progress.step > 0)
    if run.owes_evaluation():
        run.evaluate()
    while progress.step < run.last_step and not (stop or signal):
        request = run.train_step()
        (stop,) = run.ranks.all_max(Request.STOP in request)
        at_end = stop or progress.step == run.last_step
        if at_end or (eval_every and progress.step % eval_every == 0):
            request |= run.evaluate()
        save, stop, signal = run.ranks.all_max(
            Request.SAVE in request or run.save_is_due(),
            Request.STOP in request,
            max(signals, default=0),
        )
        if save:
            run.save()
    return int(signal) if progress.step < run.last_step else 0
