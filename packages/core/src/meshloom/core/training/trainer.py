"""A run in progress on one rank: the things that the loop asks for."""

import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch

from meshloom.core import api
from meshloom.core.checkpoint.manifest import RunState, TrainProgress
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.saver import Saver
from meshloom.core.checkpoint.state import local_pieces
from meshloom.core.checkpoint.writer import CheckpointContents
from meshloom.core.distributed.context import DistContext
from meshloom.core.model.random_init import derive_seed
from meshloom.core.recipe.changes import default_output
from meshloom.core.recipe.schema import Recipe
from meshloom.core.training import metrics, schedule
from meshloom.core.training.callbacks import CallbackList
from meshloom.core.training.live_model import SharedModel
from meshloom.core.training.prefetch import Prefetcher
from meshloom.core.training.train_module import StepResult, TrainModule
from meshloom.core.training.work import FlopCounter
from meshloom.core.utils.console import log
from meshloom.core.utils.profiling import traced


@dataclass
class Trainer:
    recipe: Recipe
    ranks: DistContext
    accelerator: api.Accelerator
    folder: RunFolder
    data: api.PreparedData
    train_module: TrainModule
    saver: Saver
    listeners: CallbackList
    state: RunState
    """What a checkpoint stores. Its `progress` is kept current."""
    first_step: int
    last_step: int
    saved_step: int
    prefetcher: Prefetcher
    work: FlopCounter
    peak_flops: float
    """Of all ranks together."""
    saved_at: float = field(default_factory=time.monotonic)
    run_id: str = ""

    @property
    def progress(self) -> TrainProgress:
        return self.state.progress

    def start(self) -> api.Request:
        if self.ranks.is_main:
            self.run_id = self._identify()
        return self.listeners.start(self.view())

    def _identify(self) -> str:
        """A folder without a checkpoint may be taken over by another recipe, or by other data."""
        facts, made_of = (
            self.folder.facts(),
            [default_output(self.recipe), self.state.data_fingerprint],
        )
        goes_on = "id" in facts and (self.progress.step or facts.get("id_of") == made_of)
        run_id: str = facts["id"] if goes_on else uuid.uuid4().hex
        self.folder.note(id=run_id, id_of=made_of, last_step=self.last_step)
        return run_id

    def train_step(self) -> api.Request:
        started = time.perf_counter()
        examples = self.prefetcher.take(self.progress)
        waited = time.perf_counter() - started
        step, meshes = self.progress.step, self.train_module.forward.model.meshes
        at, dp = meshes.coords, 0 if meshes.layout.shares_samples else meshes.coords.dp
        # Seeding each step leaves no random state to store. Tensor ranks drop the same values.
        torch.manual_seed(derive_seed(self.recipe.train.seed, step, at.pp, dp, at.cp))
        lr = float(self.recipe.optimizer.lr) * schedule.lr_factor(self.recipe.lr_schedule, step)
        try:
            with self._profiled(step):
                result = self.train_module.step(examples, lr, self.saver.before_update)
        except torch.OutOfMemoryError as error:
            raise api.RunError(
                f"Step {step} ran out of device memory. Lower train.micro_batch_tokens or "
                "data.max_length, set train.recompute=full, or shard over more devices."
            ) from error
        self._check(result, examples)
        peak, waited = self.ranks.all_max(self.accelerator.peak_memory(), waited)
        line = {"step": step, **metrics.step_line(result, examples, lr)}
        flops, seconds = self.work.of_step(result, line["tokens"]), time.perf_counter() - started
        line |= metrics.speed_line(line["tokens"], flops, seconds, self.peak_flops)
        line |= {"data_wait_s": waited, "peak_memory_mb": peak / 2**20}
        if scale := self.train_module.loss_scale:
            line["loss_scale"] = scale.value
        self.ranks.heartbeat()
        return self._record("on_step", line, _rows_of(examples))

    def _profiled(self, step: int) -> AbstractContextManager[None]:
        wanted = self.recipe.train.profile
        if step != (min(self.first_step + 2, self.last_step) if wanted is True else wanted):
            return nullcontext()
        return traced(self.folder.path / "profile" / f"step-{step}-rank-{self.ranks.rank}.json")

    def _check(self, result: StepResult, examples: Sequence[api.Example]) -> None:
        self.progress.bad_steps = (self.progress.bad_steps + 1) * (result.outcome == "non-finite")
        if result.outcome == "overflow":
            log.info(
                "Step %d overflowed fp16: skipped, at half the loss scale.", self.progress.step
            )
        if not self.progress.bad_steps:
            return
        rows = api.listing(_rows_of(examples))
        fault = f"Step {self.progress.step} has a non-finite loss or gradient (rows: {rows or '?'})"
        if self.progress.bad_steps <= self.recipe.train.skip_non_finite:
            log.warning("%s, and was skipped.", fault)
            return
        self.saver.wait()
        raise api.RunError(
            f"{fault}. It reached neither the weights nor a checkpoint. Lower optimizer.lr, or "
            "raise train.skip_non_finite to skip such steps."
        )

    def owes_evaluation(self) -> bool:
        """Before the first step: one is due at step 0, and where `train.steps` was lowered to."""
        if (step := self.progress.step) not in (0, self.last_step):
            return False
        lines = self.folder.read_metrics
        return self.ranks.on_main(
            lambda: not any(line["step"] == step and "loss" not in line for line in lines())
        )

    def evaluate(self) -> api.Request:
        self.prefetcher.settle()
        progress, loss = self.progress, self._evaluation_loss()
        line: dict[str, Any] = {"step": progress.step}
        line |= {} if loss is None else {"eval_loss": loss}
        if self.recipe.callbacks:
            view = self.view(line)
            line |= self._model.lend(lambda: self.listeners.measure(view, self._model)) or {}
        request = self._record("on_eval", line) if len(line) > 1 else api.Request.NOTHING
        if loss is None or not (progress.step and self.recipe.checkpoint.keep_best):
            return request
        if progress.best_eval_loss is None or loss < progress.best_eval_loss:
            progress.best_step, progress.best_eval_loss = progress.step, loss
            request |= api.Request.SAVE
        return request

    def _evaluation_loss(self) -> float | None:
        if self.data.eval is None:
            return None
        train, limit = self.recipe.train, len(self.data.eval)
        limit = min(limit, train.fast_dev_run * train.batch_size or limit)
        return metrics.evaluation_loss(
            self.train_module.forward, self.data.eval, train.batch_size, limit, self.ranks.heartbeat
        )

    @cached_property
    def _model(self) -> SharedModel:
        return SharedModel(self.train_module.forward, self.data, self.recipe, self.ranks)

    def view(self, line: Mapping[str, Any] | None = None, rows: Sequence[str] = ()) -> api.RunView:
        shown, recipe = MappingProxyType(dict(line or {})), MappingProxyType(self.state.recipe)
        steps = self.progress.step, self.last_step
        return api.RunView(self.folder.path, *steps, shown, rows, recipe, self.run_id)

    def _record(self, event: str, line: dict[str, Any], rows: Sequence[str] = ()) -> api.Request:
        if self.ranks.is_main:
            self.folder.append_metrics(line)
        return self.listeners.send(event, self.view(line, rows))

    def save_is_due(self) -> bool:
        every, minutes = self.recipe.checkpoint.every, self.recipe.checkpoint.every_minutes
        by_time = minutes is not None and time.monotonic() - self.saved_at >= minutes * 60
        return by_time or bool(every and self.progress.step % every == 0)

    def save(self) -> None:
        """Start saving the current step, unless it is saved already."""
        if self.saved_step == self.progress.step or self.recipe.train.fast_dev_run:
            return
        scale = self.train_module.loss_scale
        changing = {
            "loss_scale": (scale.value, scale.good_steps) if scale else None,
            "callbacks": self.listeners.state_dict(),
        }
        state = self.state.model_copy(update=changing).model_copy(deep=True)
        with_frozen = state.base_identity is None
        model = self.train_module.forward.model
        pieces = local_pieces(model, self.train_module.optimizer, with_frozen=with_frozen)
        files = {}
        if self.ranks.is_main:
            self.folder.sync_metrics()
            files = {p.name: p.read_bytes() for p in self.folder.tokenizer.iterdir() if p.is_file()}
        with self.ranks.no_timeout():  # it waits for the save before
            self.saver.save(CheckpointContents(pieces, state, files))
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()


def _rows_of(examples: Sequence[api.Example]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(example.origin for example in examples if example.origin))
