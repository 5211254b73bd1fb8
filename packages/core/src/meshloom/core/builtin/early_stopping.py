"""Stop when the evaluations no longer improve."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from meshloom.core import api
from meshloom.core.utils.console import log
from meshloom.core.utils.metric_names import is_lower_better


class EarlyStopping(api.Callback):
    """Ends the run after `patience` evaluations without improvement, and exports the best step."""

    metric: str = "eval_loss"
    """A number in the evaluations' lines of metrics.jsonl."""
    mode: Literal["auto", "min", "max"] = "auto"
    """Which end is better. `auto` is `min` for `mae` and a name that ends in "loss", else `max`."""
    patience: api.Count = 3
    min_delta: api.NonNegative = 0.0
    """An improvement must be larger than this."""

    measures: ClassVar[bool] = False

    def build(self) -> api.Listener:
        return Patience(self)


class Patience(api.Listener):
    """Follows a metric of the evaluations, for the callback `name`."""

    def __init__(self, options: EarlyStopping, name: str = "early_stopping") -> None:
        self._options, self._name = options, name
        is_loss = options.mode == "auto" and is_lower_better(options.metric)
        self._sign = -1 if is_loss or options.mode == "min" else 1
        self._best: float | None = None
        self._best_step = self._misses = 0
        self._data: Any = None
        self._rows: str | None = None

    def on_start(self, run: api.RunView) -> api.Request | None:
        needs_data = self._options.metric == "eval_loss" and not run.recipe["data"].get("eval")
        if needs_data or not any(map(run.recipe["train"].get, ("eval_every", "evals_per_epoch"))):
            raise api.UserError(
                f"callbacks.{self._name} needs evaluations during the run. Set "
                f"{'data.eval and ' * needs_data}train.eval_every or train.evals_per_epoch."
            )
        data, rows = run.recipe["data"].get("eval"), run.eval_fingerprint
        if self._rows != rows if self._rows else self._data != data:  # the best is of other rows
            self._best, self._misses = None, 0
        self._data, self._rows = data, rows
        return self._verdict()

    def on_eval(self, run: api.RunView) -> api.Request | None:
        metric = self._options.metric
        numbers = {key: n for key, n in run.metrics.items() if isinstance(n, int | float)}
        if metric not in numbers:
            raise api.UserError(
                f"callbacks.early_stopping.metric is {metric!r}, and an evaluation has only "
                f"{api.listing(numbers)}. Choose one, or add the callback that measures it."
            )
        value = numbers[metric]
        if self._best is None or self._sign * (value - self._best) > self._options.min_delta:
            self._best, self._best_step, self._misses = value, run.step, 0
            return api.Request.BEST
        self._misses += 1
        return self._verdict()

    def _verdict(self) -> api.Request | None:
        if self._misses < self._options.patience:
            return None
        log.info(
            "Stopping early: %s was best at step %d (%.4f), and has not improved in %d "
            "evaluations. Raise callbacks.%s.patience to go on.",
            *(self._options.metric, self._best_step, self._best, self._misses, self._name),
        )
        return api.Request.STOP

    def state_dict(self) -> Mapping[str, Any]:
        counts = {"best": self._best, "step": self._best_step, "misses": self._misses}
        data = {"data": self._data, "rows": self._rows}
        return {"of": [self._options.metric, self._sign], **data, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["of"] == self.state_dict()["of"]:
            self._data, self._best = state["data"], state["best"]
            self._rows = state.get("rows")
            self._best_step, self._misses = state["step"], state["misses"]
