"""The training loop."""

from meshloom.core.api import Request
from meshloom.core.launch.signals import deferred_signals
from meshloom.core.run.session import Session


def run_loop(run: Session) -> int:
    """Train to the last step, or until asked to stop. Return the signal that stopped it, or 0."""
    progress, eval_every = run.progress, run.recipe.train.eval_every
    stop = signal = 0.0
    run.notify("on_start")
    try:
        with deferred_signals() as signals:
            if progress.step == 0:
                run.evaluate()
            while progress.step < run.last_step and not (stop or signal):
                request = run.train_step()
                # Callbacks run on one rank, and clocks and signals differ: all act on one answer.
                (stop,) = run.job.largest(Request.STOP in request)
                at_end = stop or progress.step == run.last_step
                if at_end or (eval_every and progress.step % eval_every == 0):
                    request |= run.evaluate()
                save, stop, signal = run.job.largest(
                    Request.SAVE in request or run.save_is_due(),
                    Request.STOP in request,
                    max(signals, default=0),
                )
                if save:
                    run.save()
            run.save()
            with run.job.unhurried():
                run.saver.wait()
    finally:
        run.feed.close()
        run.saver.close()
        run.notify("on_end")
    return int(signal) if progress.step < run.last_step else 0
