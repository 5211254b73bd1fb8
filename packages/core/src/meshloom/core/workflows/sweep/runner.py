"""Take a grid's runs through their rounds, and rank them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from meshloom.core import api
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.recipe.schema import Recipe
from meshloom.core.utils.console import log, messages_by_default
from meshloom.core.workflows.sweep import grid, placement, ranking, trials
from meshloom.core.workflows.sweep.folder import Outcome, SweepFolder
from meshloom.core.workflows.sweep.pool import Pool
from meshloom.core.workflows.sweep.ranking import LOSS, Mode, Ranking
from meshloom.core.workflows.sweep.results import SweepResult, SweepRun
from meshloom.core.workflows.sweep.trials import Trial

_HALVINGS = (0.25, 0.5)
"""The shares of their steps after which the worse half of the runs is stopped."""


def sweep(
    recipe: Recipe | Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]],
    *,
    metric: str | None = None,
    mode: Mode = "auto",
    stop_early: bool = False,
    nproc: int = 1,
    jobs: int | None = None,
) -> SweepResult:
    """Train a run for each combination of values, under `output`. The same call again resumes.

    A run that fails does not end the others. Each has processes of its own, so in a script the
    call belongs under `if __name__ == "__main__":`.

    Args:
        recipe: A recipe, or its nested dicts, which may lack the keys that vary.
        vary: The values of each dotted key, such as `{"optimizer.lr": [1e-4, 3e-4]}`.
        metric: The number of the evaluations that ranks the runs. By default it is the first of
            `score`, `macro_f1`, `accuracy` and `eval_loss` that all runs have.
        mode: Which end is better. `auto` is `min` for `mae` and the losses, else `max`.
        stop_early: Stop the worse half of the runs after a quarter of their steps, and again
            after half.
        nproc: The ranks of each run.
        jobs: The runs that train at once. By default, as many as fit.
    """
    _check_options(mode, nproc, jobs)
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump(mode="json", by_alias=True, exclude_unset=True)
    path, combinations = grid.expand(recipe, vary)
    trials.check_rows(combinations)
    with messages_by_default():
        ready = trials.prepare(combinations, nproc)
        if metric in (None, LOSS) and any(trial.record.data[1] is None for trial in ready):
            raise api.UserError(
                "A sweep ranks its runs by their evaluations. Set data.eval to a file, or to a "
                "share of the rows to hold out, such as data.eval=0.05."
            )
        slots = placement.slots(ready, nproc, jobs)
        with (folder := SweepFolder(path)).claimed():
            rounds = _Rounds(folder, ready, Pool(slots, nproc), metric, mode)
            log.info("Sweeping %d runs in %s, %d at a time.", len(ready), path, len(slots))
            return rounds.play(_HALVINGS if stop_early else ())


def _check_options(mode: str, nproc: int, jobs: int | None) -> None:
    if mode not in get_args(Mode):
        raise api.UserError(f"mode is {mode!r}, and should be auto, min or max.")
    if nproc < 1 or (jobs is not None and jobs < 1):
        raise api.UserError(f"nproc is {nproc} and jobs is {jobs}. Each should be at least 1.")
    if RankInfo.from_environment().world_size > 1:
        raise api.UserError("A sweep starts its own ranks. Run it without torchrun, with --nproc.")


class _Rounds:
    """Every decision waits for all runs of its round, and rests only on their evaluations.

    So neither the order in which runs end nor a kill can change one.
    """

    def __init__(
        self, folder: SweepFolder, ready: list[Trial], pool: Pool, metric: str | None, mode: Mode
    ) -> None:
        self._folder, self._trials, self._pool = folder, ready, pool
        self._metric, self._mode = metric, mode
        self._loss_differs = trials.why_losses_differ(ready)
        self._errors: list[Exception] = []
        self._state = folder.read()
        for trial in ready:
            trials.carry_over(trial, self._state.runs.get(trial.name))
        self._state.runs |= {trial.name: trial.record for trial in ready}

    def play(self, halvings: Sequence[float]) -> SweepResult:
        self._check_metric()
        running = self._trials
        for share in halvings:
            if len(running) > 1:
                running = self._halved(running, share)
        self._advance(running, 1.0)
        # If all that were kept have failed, the best of the stopped runs gets its turn.
        while not (self._pool.signal or self._with("finished")) and self._with("stopped"):
            self._advance(self._with("stopped")[:1], 1.0)
        self._store()
        if self._pool.signal:
            log.warning("Stopped and saved. The same command resumes.")
        elif not self._with("finished") and all(type(e) is api.UserError for e in self._errors):
            raise api.UserError(f"Every run failed. {self._errors[0]}")
        return self._result()

    def _check_metric(self) -> None:
        """If the metric is in doubt, evaluate before the first step to see what is measured."""
        if self._metric == LOSS and self._loss_differs:
            log.warning("Ranking by eval_loss, although %s.", self._loss_differs)
        if self._metric == LOSS or not (self._metric or self._loss_differs):
            return
        while (probes := self._probes()) and not self._pool.signal:
            self._advance(probes, 0.0)
        if not (shared := self._shared_metrics()):
            return
        if self._metric and self._metric not in shared:
            raise api.UserError(
                f"--metric is {self._metric!r}, and the runs' evaluations share only "
                f"{api.listing(shared)}. Choose one, or add the callback that measures it. Runs "
                "that have finished are not evaluated again, and then need another output."
            )
        if not (self._metric or ranking.default_metric(shared, same_loss=False)):
            others = api.listing(name for name in shared if name != LOSS)
            remedy = f"Choose --metric from {others}" if others else "Add callbacks.exact_match={}"
            raise api.UserError(
                f"The runs cannot be ranked by eval_loss: {self._loss_differs}. {remedy}, or "
                "give --metric eval_loss to rank by it all the same."
            )

    def _probes(self) -> list[Trial]:
        """One run of each kind that has no evaluation yet. The next stands in for a failed one."""
        sound = [trial for trial in self._trials if trial.record.status != "failed"]
        return [probe for probe in trials.of_each_kind(sound) if not probe.record.outcomes]

    def _halved(self, running: list[Trial], share: float) -> list[Trial]:
        """Take the runs to this share of their steps, and return those that go on."""
        self._advance(running, share)
        if self._pool.signal:
            return running
        there = [trial for trial in running if trial.record.status != "failed"]
        found = {trial.name: _evaluation_at(trial, share) for trial in there}
        # A run that an earlier command took further, and never evaluated here, cannot be compared.
        ahead = {name for name, evaluation in found.items() if not evaluation}
        there = [trial for trial in there if trial.name not in ahead]
        by, keep = self._ranking(), math.ceil((len(running) - len(ahead)) / 2)
        there.sort(key=lambda trial: by.key(found[trial.name]))
        for trial in (trial for trial in there[keep:] if trial.record.status != "finished"):
            trial.record.status = "stopped"
            log.info("%s is in the worse half after %.0f%%: stopped.", trial.name, share * 100)
        kept = ahead | {trial.name for trial in there[:keep]}
        return [trial for trial in running if trial.name in kept]

    def _advance(self, running: Sequence[Trial], share: float) -> None:
        due = [trial for trial in running if _is_due(trial, share)]
        for trial in running:
            if (latest := trial.record.latest) and latest.has_ended:
                trial.record.status = "finished"
        self._store()
        if due and 0 < share < 1:
            log.info("Training %d runs to %.0f%% of their steps.", len(due), share * 100)
        for trial, found in self._pool.advance(due, share):
            record = trial.record
            if isinstance(found, Outcome):
                record.outcomes[share] = found
                record.status = "finished" if found.has_ended else "unfinished"
            else:
                record.status, record.error = "failed", str(found)
                self._errors.append(found)
                log.warning("%s failed, and the sweep goes on. %s", trial.name, found)
            self._store()

    def _shared_metrics(self) -> list[str]:
        outcomes = (trial.record.latest for trial in self._trials)
        return ranking.shared_metrics([outcome.ranked for outcome in outcomes if outcome])

    def _ranking(self) -> Ranking:
        usual = ranking.default_metric(self._shared_metrics(), same_loss=not self._loss_differs)
        return Ranking.by(self._metric or usual or LOSS, self._mode)

    def _ranked(self) -> list[Trial]:
        """A run that came further stands first, and equals keep the grid's order."""
        by = self._ranking()

        def key(trial: Trial) -> tuple[float, float]:
            if (latest := trial.record.latest) is None:
                return math.inf, 0
            return -(1 if latest.has_ended else max(trial.record.outcomes)), by.key(latest.ranked)

        return sorted(self._trials, key=key)

    def _with(self, status: str) -> list[Trial]:
        return [trial for trial in self._ranked() if trial.record.status == status]

    def _store(self) -> None:
        self._state.ranking = self._ranking()
        self._state.order = [trial.name for trial in self._ranked()]
        self._folder.write(self._state)

    def _result(self) -> SweepResult:
        by, runs = self._ranking(), []
        for trial in self._ranked():
            record, latest = trial.record, trial.record.latest
            found = (latest.evaluation, latest.result) if latest else ({}, None)
            runs.append(
                SweepRun(trial.folder.path, record.values, record.status, *found, record.error)
            )
        return SweepResult(self._folder.path, by.metric, by.mode, runs, self._pool.signal)


def _is_due(trial: Trial, share: float) -> bool:
    """Whether the run has yet to get as far as this."""
    record = trial.record
    is_there = any(at >= share or one.has_ended for at, one in record.outcomes.items())
    return not is_there and record.status != "failed"


def _evaluation_at(trial: Trial, share: float) -> dict[str, Any]:
    """A run's evaluation at this share of its steps, or at its end if that came sooner."""
    outcomes, step = trial.record.outcomes, math.ceil(share * trial.folder.facts()["last_step"])
    outcome = outcomes.get(share) or outcomes[max(outcomes)]
    if outcome.evaluation["step"] <= step:
        return outcome.ranked
    lines = trial.folder.read_metrics()
    return next((line for line in lines if line["step"] == step and "loss" not in line), {})
