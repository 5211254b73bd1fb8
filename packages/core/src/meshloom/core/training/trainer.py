"""The training loop: batches, steps, evaluations, checkpoints and callbacks."""

import gc
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

import torch

from meshloom.core import api
from meshloom.core.checkpoint.manifest import RunState
from meshloom.core.checkpoint.own_files import read_own
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.saver import Saver
from meshloom.core.checkpoint.state import local_pieces
from meshloom.core.checkpoint.writer import CheckpointContents
from meshloom.core.distributed.context import DistContext
from meshloom.core.distributed.signals import deferred_signals
from meshloom.core.rollouts.judge import TrainerState
from meshloom.core.setup.run_setup import RunSetup
from meshloom.core.training import metrics, schedule, tuning
from meshloom.core.training.callbacks import CallbackList
from meshloom.core.training.evaluation import objective_metrics
from meshloom.core.training.live_model import SharedModel
from meshloom.core.training.on_policy import OnPolicy
from meshloom.core.training.prefetch import Prefetcher
from meshloom.core.training.save_timing import SaveTimer
from meshloom.core.training.train_module import StepResult, TrainModule
from meshloom.core.utils.console import log
from meshloom.core.utils.profiling import traced
from meshloom.core.utils.tensors import derive_seed


@contextmanager
def _short_collections() -> Iterator[None]:
    """Keep Python's collector off what exists already. All ranks would wait while one walked it."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class Trainer:
    """Runs a `TrainModule` over the data, and does all that happens between steps.

    `build_trainer` makes one for each rank. `fit`, `train_step`, `evaluate` and `save` are
    collective. Only the main rank writes metrics and runs the callbacks.

    Args:
        setup: The recipe, with no `auto` left, and its model's description.
        train_module: The model, loaded, with its objective and its optimizer.
        live_model: The same model, as callbacks use it.
        on_policy: Turns prompts into examples, if the objective learns from its own replies.
        data: The training and evaluation examples.
        ranks: The connection to the other ranks.
        accelerator: The kind of device.
        folder: The run folder.
        saver: Writes checkpoints in the background.
        callbacks: With their state restored.
        state: What a checkpoint stores beside tensors. Its `progress` is kept current.
        last_step: The step after which training ends.
        run_id: The run's name for trackers.
    """

    def __init__(
        self,
        *,
        setup: RunSetup,
        train_module: TrainModule,
        live_model: SharedModel,
        on_policy: OnPolicy | None,
        data: api.PreparedData,
        ranks: DistContext,
        accelerator: api.Accelerator,
        folder: RunFolder,
        saver: Saver,
        callbacks: CallbackList,
        state: RunState,
        last_step: int,
        run_id: str,
    ) -> None:
        self.recipe, self.train_module, self.data = setup.recipe, train_module, data
        self.ranks, self.accelerator, self.folder = ranks, accelerator, folder
        self.saver, self.callbacks, self.state = saver, callbacks, state
        self.progress, self.last_step, self.run_id = state.progress, last_step, run_id
        self.saved_step = self.progress.step
        self.pause_step = last_step
        """Where `fit` returns. A sweep compares its runs before their last step."""
        self._first_step, self._metrics_file = self.progress.step + 1, folder.metrics
        train, read = self.recipe.train, partial(train_module.read_batch, data.train)
        self._prefetcher = Prefetcher(data.train, train.batch_size, last_step, read)
        self._epoch_size = len(data.train)
        epoch_steps = math.ceil(self._epoch_size / train.batch_size)
        self._eval_every = schedule.interval(train.eval_every, train.evals_per_epoch, epoch_steps)
        self._save_timer = SaveTimer(self.recipe.checkpoint, epoch_steps, ranks.world_size)
        self._live_model, self._on_policy = live_model, on_policy
        self._flops = metrics.FlopCounter.of(setup)
        self._peak_flops = self._time_products()
        at = setup.layout.coordinates(ranks.rank)
        # No tensor rank is in it: they drop the same values.
        self._seed_parts = at.pp, 0 if setup.layout.shares_samples else at.dp, at.cp

    def fit(self) -> int:
        """Train to the last step, or until asked to stop. Return the stopping signal, or 0."""
        status: Literal["finished", "interrupted", "failed"] = "failed"
        try:
            with deferred_signals() as signals, _short_collections():
                try:
                    signal = self._loop(signals)
                except api.RolloutError as error:
                    self._save_and_wait()
                    saved = f" Step {self.saved_step} is saved, and the same command resumes."
                    raise api.UserError(f"{error}{saved * bool(self.saved_step)}") from None
                self._save_and_wait()
            status = "interrupted" if signal else "finished"
        finally:
            self._prefetcher.close()
            self.saver.close()
            if self._on_policy:
                self._on_policy.close()
            with self.ranks.no_timeout():  # a tracker may still be sending
                self.callbacks.end(self._view(), status)
                if status != "failed":
                    self.ranks.all_gather(None)
        return signal

    def _save_and_wait(self) -> None:
        self.save()
        with self.ranks.no_timeout():
            self.saver.wait()

    def _loop(self, signals: list[int]) -> int:
        progress, eval_every, signal = self.progress, self._eval_every, 0.0
        # Callbacks run on one rank, and clocks and signals differ: all ranks act on one answer.
        request = self.callbacks.start(self._view())
        (stop,) = self.ranks.all_max(api.Request.STOP in request and progress.step > 0)
        if progress.is_evaluating:
            self.ranks.on_main(lambda: self.folder.forget_evaluation(progress.step))
            (stop,) = self.ranks.all_max(api.Request.STOP in self.evaluate() or stop)
        elif self._owes_evaluation():
            self.evaluate()
        while progress.step < self.pause_step and not (stop or signal):
            request = self.train_step()
            save, stop, signal = self._agreed(request, signals)
            is_due = stop or progress.step == self.last_step
            is_due = bool(is_due or (eval_every and progress.step % eval_every == 0))
            if is_due or progress.step == self.pause_step:
                request |= self.evaluate(tells_callbacks=is_due)
                save, stop, signal = self._agreed(request, signals)
            if save:
                self.save()
        return int(signal) if progress.step < self.pause_step else 0

    def _agreed(self, request: api.Request, signals: list[int]) -> list[float]:
        """Whether to save, whether to stop, and the signal that any rank got. Collective."""
        is_due = self.ranks.is_main and self._save_timer.is_due(self.progress.step)
        wanted = api.Request.SAVE in request or is_due, api.Request.STOP in request
        return self.ranks.all_max(*wanted, max(signals, default=0))

    def train_step(self) -> api.Request:
        """Train on the next global batch, record its metrics, and return the callbacks' request."""
        started = time.perf_counter()
        examples = self._prefetcher.next_batch(self.progress)
        waited, step = time.perf_counter() - started, self.progress.step + 1
        rows = self._prefetcher.next_rows(self.progress)
        examples, sampled = self._sampled(examples) if self._on_policy else (examples, {})
        self._prefetcher.advance(self.progress)  # this counts the step
        # Seeding each step leaves no random state to store.
        torch.manual_seed(derive_seed(self.recipe.train.seed, step, *self._seed_parts))
        lr = float(self.recipe.optimizer.lr) * schedule.multiplier(self.recipe.lr_schedule, step)
        updates = self._on_policy.plan.updates if self._on_policy else 1
        with self._profiled(step):
            for _ in range(updates):
                result = self.train_module.train_batch(examples, lr, self.saver.before_update)
                if result.outcome == "non-finite":
                    break
        self._check_outcome(result, rows)
        peak, waited = self.ranks.all_max(self.accelerator.peak_memory(), waited)
        line = {"step": step, **metrics.step_line(result, lr), **sampled}
        flops = updates * self._flops.of_step(result, line["tokens"])
        seconds = time.perf_counter() - started
        if self._save_timer.is_auto:
            self._save_timer.step_ended(seconds, flops, is_saving=self.saver.is_saving)
        if flops / seconds > self._peak_flops:  # the device was busy when it was timed
            self._peak_flops = self._time_products(again=True)
        line |= metrics.speed_line(line["tokens"], flops, seconds, self._peak_flops)
        line |= {"data_wait_s": waited, "peak_memory_mb": peak / 2**20}
        line["epoch"] = self.progress.epoch + self.progress.position / self._epoch_size
        if scale := self.train_module.loss_scale:
            line["loss_scale"] = scale.value
        line |= metrics.recorded_line(result.stats, line)
        self.ranks.heartbeat()
        return self._record("on_step", line, rows)

    def _sampled(
        self, prompts: Sequence[api.Example]
    ) -> tuple[Sequence[api.Example], dict[str, Any]]:
        """The examples that the replies to the next step's prompts give, and their metrics."""
        assert self._on_policy
        started, step = time.perf_counter(), self.progress.step + 1
        torch.manual_seed(derive_seed(self.recipe.train.seed, step))  # a reward may draw from it
        following = partial(self._prefetcher.batch_after_next, self.progress)
        experience = self._on_policy.collect(prompts, self._trainer_state(), following)
        if self.ranks.is_main:
            metrics.append_line(self.folder.rollouts, {"step": step, **experience.record})
        seconds = time.perf_counter() - started
        return experience.examples, {**experience.metrics, "sampling_time_s": seconds}

    def _trainer_state(self) -> TrainerState:
        epoch = self.progress.epoch + self.progress.position / len(self.data.train)
        return TrainerState(self.progress.step, self.last_step, epoch)

    def evaluate(self, *, tells_callbacks: bool = True) -> api.Request:
        """Record the evaluation loss and the callbacks' measures, and return their request.

        At a pause the callbacks are not told, or early stopping would end another run than usual.
        """
        self._prefetcher.wait()
        progress, train, loss = self.progress, self.recipe.train, None
        line: dict[str, Any] = {"step": progress.step}
        progress.is_evaluating = True
        if (examples := self.data.eval) is not None:
            limit = min(len(examples), train.fast_dev_run * train.batch_size or len(examples))
            scored = self.train_module, self._on_policy, self.data, train.batch_size, limit
            found = objective_metrics(*scored, self._trainer_state(), self.ranks.heartbeat)
            line |= found.metrics
            loss = line["eval_loss"]
            if found.details and self.ranks.is_main:
                self.folder.write_classification({"step": progress.step, **found.details})
        if self.recipe.callbacks:
            view, model = self._view(line), self._live_model
            line |= model.run_on_main(lambda: self.callbacks.measure(view, model)) or {}
        progress.is_evaluating = False
        event = "on_eval" if tells_callbacks else None
        request = self._record(event, line) if len(line) > 1 else api.Request.NOTHING
        (is_best,) = self.ranks.all_max(api.Request.BEST in request and progress.step > 0)
        if is_best:
            progress.chosen_step = progress.step
            request |= api.Request.SAVE
        if loss is None or not (progress.step and self.recipe.checkpoint.keep_best):
            return request
        if progress.best_eval_loss is None or loss < progress.best_eval_loss:
            progress.best_step, progress.best_eval_loss = progress.step, loss
            request |= api.Request.SAVE
        return request

    def save(self) -> None:
        """Start saving the current step, unless it is saved already."""
        if self.saved_step == self.progress.step or self.recipe.train.fast_dev_run:
            return
        started = time.perf_counter()
        module, scale = self.train_module, self.train_module.loss_scale
        changing = {
            "loss_scale": (scale.value, scale.good_steps) if scale else None,
            "callbacks": self.callbacks.state_dict(),
        }
        state = self.state.model_copy(update=changing).model_copy(deep=True)
        state.recipe["train"]["micro_batch_tokens"] = module.batcher.max_tokens  # if it shrank
        frozen, block = state.base_identity is None, self.recipe.optimizer.state_block
        pieces = local_pieces(module.model, module.optimizer, with_frozen=frozen, state_block=block)
        files = {}
        if self.ranks.is_main:
            self.folder.sync_metrics()
            files = read_own(self.folder.tokenizer)
        with self.ranks.no_timeout():  # it waits for the save before
            self.saver.save(CheckpointContents(pieces, state, files))
        self.saved_step = self.progress.step
        self._save_timer.save_started(time.perf_counter() - started)

    def _time_products(self, *, again: bool = False) -> float:
        device, dtype = self.ranks.device, self.train_module.model.compute_dtype
        return tuning.peak_flops(self.accelerator, device, dtype, again) * self.ranks.world_size

    def _owes_evaluation(self) -> bool:
        """Before the first step: one is due at step 0, and where `train.steps` was lowered to."""
        if (step := self.progress.step) not in (0, self.pause_step):
            return False
        lines = self.folder.read_metrics
        return self.ranks.on_main(
            lambda: not any(line["step"] == step and "loss" not in line for line in lines())
        )

    def _profiled(self, step: int) -> AbstractContextManager[None]:
        wanted = self.recipe.train.profile
        if step != (min(self._first_step + 2, self.last_step) if wanted is True else wanted):
            return nullcontext()
        return traced(self.folder.path / "profile" / f"step-{step}-rank-{self.ranks.rank}.json")

    def _check_outcome(self, result: StepResult, rows: Sequence[str]) -> None:
        progress = self.progress
        progress.bad_steps = progress.bad_steps + 1 if result.outcome == "non-finite" else 0
        if result.outcome == "overflow":
            log.info("Step %d overflowed fp16: skipped, at half the loss scale.", progress.step)
        if not progress.bad_steps:
            return
        named = api.listing(rows) or "?"
        fault = f"Step {progress.step} has a non-finite loss or gradient (rows: {named})"
        if progress.bad_steps <= self.recipe.train.skip_non_finite:
            log.warning("%s, and was skipped.", fault)
            return
        self.saver.wait()
        is_fp16 = self.train_module.loss_scale is not None
        in_fp16 = " Some models overflow fp16, and need train.precision=fp32."
        raise api.RunError(
            f"{fault}. It reached neither the weights nor a checkpoint. Lower optimizer.lr, or "
            f"raise train.skip_non_finite to skip such steps.{in_fp16 * is_fp16}"
        )

    def _record(
        self, event: str | None, line: dict[str, Any], rows: Sequence[str] = ()
    ) -> api.Request:
        if self.ranks.is_main:
            metrics.append_line(self._metrics_file, line)
        return self.callbacks.send(event, self._view(line, rows)) if event else api.Request.NOTHING

    def _view(self, line: Mapping[str, Any] | None = None, rows: Sequence[str] = ()) -> api.RunView:
        shown, recipe = MappingProxyType(dict(line or {})), MappingProxyType(self.state.recipe)
        steps = self.progress.step, self.last_step
        about = *steps, shown, rows, recipe, self.run_id
        return api.RunView(self.folder.path, *about, eval_fingerprint=self.progress.best_on)
