"""A run in progress on one rank: the things that the loop asks for."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch

from meshloom.core import api
from meshloom.core.console import log
from meshloom.core.launch.job import Job
from meshloom.core.model.random import derive_seed
from meshloom.core.recipe.schema import Recipe
from meshloom.core.resume.manifest import Progress, RunState
from meshloom.core.resume.saver import Saver
from meshloom.core.resume.tensors import local_pieces
from meshloom.core.resume.writing import Contents
from meshloom.core.run import metrics, schedule
from meshloom.core.run.feed import Feed
from meshloom.core.run.folder import RunFolder
from meshloom.core.run.listeners import Listeners
from meshloom.core.run.profiling import traced
from meshloom.core.run.work import Work
from meshloom.core.step.stepper import Stepper, StepResult


@dataclass
class Session:
    recipe: Recipe
    job: Job
    accelerator: api.Accelerator
    folder: RunFolder
    data: api.PreparedData
    stepper: Stepper
    saver: Saver
    listeners: Listeners
    state: RunState
    """What a checkpoint stores. Its `progress` is kept current."""
    first_step: int
    last_step: int
    saved_step: int
    feed: Feed
    work: Work
    peak_flops: float
    """Of all ranks together."""
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def progress(self) -> Progress:
        return self.state.progress

    def train_step(self) -> api.Request:
        started = time.perf_counter()
        examples = self.feed.take(self.progress)
        waited = time.perf_counter() - started
        step, meshes = self.progress.step, self.stepper.forward.model.meshes
        at, dp = meshes.at, 0 if meshes.layout.shares_samples else meshes.at.dp
        # Seeding each step leaves no random state to store. Tensor ranks drop the same values.
        torch.manual_seed(derive_seed(self.recipe.train.seed, step, at.pp, dp, at.cp))
        lr = float(self.recipe.optimizer.lr) * schedule.lr_factor(self.recipe.lr_schedule, step)
        try:
            with self._profiled(step):
                result = self.stepper.step(examples, lr, self.saver.before_update)
        except torch.OutOfMemoryError as error:
            raise api.RunError(
                f"Step {step} ran out of device memory. Lower train.micro_batch_tokens or "
                "data.max_length, set train.recompute=full, or shard over more devices."
            ) from error
        self._check(result, examples)
        peak, waited = self.job.largest(self.accelerator.peak_memory(), waited)
        line = {"step": step, **metrics.step_line(result, examples, lr)}
        flops, seconds = self.work.of_step(result, line["tokens"]), time.perf_counter() - started
        line |= metrics.speed_line(line["tokens"], flops, seconds, self.peak_flops)
        line |= {"data_wait_s": waited, "peak_memory_mb": peak / 2**20}
        if scale := self.stepper.loss_scale:
            line["loss_scale"] = scale.value
        self.job.tick()
        return self._record("on_step", line)

    def _profiled(self, step: int) -> AbstractContextManager[None]:
        wanted = self.recipe.train.profile
        if step != (min(self.first_step + 2, self.last_step) if wanted is True else wanted):
            return nullcontext()
        return traced(self.folder.path / "profile" / f"step-{step}-rank-{self.job.seat.rank}.json")

    def _check(self, result: StepResult, examples: Sequence[api.Example]) -> None:
        self.progress.bad_steps = (self.progress.bad_steps + 1) * (result.outcome == "non-finite")
        if result.outcome == "overflow":
            log.info(
                "Step %d overflowed fp16: skipped, at half the loss scale.", self.progress.step
            )
        if not self.progress.bad_steps:
            return
        rows = api.listing(dict.fromkeys(example.origin for example in examples if example.origin))
        fault = f"Step {self.progress.step} has a non-finite loss or gradient (rows: {rows or '?'})"
        if self.progress.bad_steps <= self.recipe.train.skip_non_finite:
            log.warning("%s, and was skipped.", fault)
            return
        self.saver.wait()
        raise api.RunError(
            f"{fault}. It reached neither the weights nor a checkpoint. Lower optimizer.lr, or "
            "raise train.skip_non_finite to skip such steps."
        )

    def evaluate(self) -> api.Request:
        if self.data.eval is None:
            return api.Request.NOTHING
        self.feed.settle()
        train, progress = self.recipe.train, self.progress
        limit = len(self.data.eval)
        limit = min(limit, train.fast_dev_run * train.batch_size or limit)
        loss = metrics.evaluation_loss(
            self.stepper.forward, self.data.eval, train.batch_size, limit, self.job.tick
        )
        request = self._record("on_eval", {"step": progress.step, "eval_loss": loss})
        is_best = progress.best_eval_loss is None or loss < progress.best_eval_loss
        if is_best and progress.step and self.recipe.checkpoint.keep_best:
            progress.best_step, progress.best_eval_loss = progress.step, loss
            request |= api.Request.SAVE
        return request

    def notify(self, event: str, line: dict[str, Any] | None = None) -> api.Request:
        shown = MappingProxyType(line or {})
        view = api.RunView(self.folder.path, self.progress.step, self.last_step, shown)
        return self.listeners.send(event, view)

    def _record(self, event: str, line: dict[str, Any]) -> api.Request:
        if self.job.is_first:
            self.folder.append_metrics(line)
        return self.notify(event, line)

    def save_is_due(self) -> bool:
        every, minutes = self.recipe.checkpoint.every, self.recipe.checkpoint.every_minutes
        by_time = minutes is not None and time.monotonic() - self.saved_at >= minutes * 60
        return by_time or bool(every and self.progress.step % every == 0)

    def save(self) -> None:
        """Start saving the current step, unless it is saved already."""
        if self.saved_step == self.progress.step or self.recipe.train.fast_dev_run:
            return
        scale = self.stepper.loss_scale
        changing = {
            "loss_scale": (scale.value, scale.good_steps) if scale else None,
            "callbacks": self.listeners.state_dict(),
        }
        state = self.state.model_copy(update=changing).model_copy(deep=True)
        with_frozen = state.base_identity is None
        model = self.stepper.forward.model
        pieces = local_pieces(model, self.stepper.optimizer, with_frozen=with_frozen)
        files = {}
        if self.job.is_first:
            self.folder.sync_metrics()
            files = {p.name: p.read_bytes() for p in self.folder.tokenizer.iterdir() if p.is_file()}
        with self.job.unhurried():  # it waits for the save before
            self.saver.save(Contents(pieces, state, files))
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()
