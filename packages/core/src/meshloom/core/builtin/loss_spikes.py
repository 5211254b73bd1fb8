"""Warn when the loss jumps, and name the rows of that step."""

import collections
import statistics
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from meshloom.core import api
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.training.metrics import append_line
from meshloom.core.utils.console import log

_LEAST_STEPS = 10
_DEVIATIONS_PER_MAD = 1.4826
"""For normal noise: the standard deviation over the median absolute deviation."""


class LossSpikes(api.Callback):
    """Warns of a loss far above the recent ones, and lists the step's rows in spikes.jsonl."""

    window: Annotated[api.Count, Field(ge=_LEAST_STEPS)] = 50
    """How many steps count as recent."""
    threshold: api.Positive = 6.0
    """How many standard deviations above their median a spike lies."""
    min_rise: api.NonNegative = 0.1
    """A smaller rise is no spike, however calm the loss was."""

    def build(self) -> api.Listener:
        return _Lookout(self)


class _Lookout(api.Listener):
    def __init__(self, options: LossSpikes) -> None:
        self._options = options
        self._recent: collections.deque[float] = collections.deque(maxlen=options.window)
        self._was_high = False

    def on_step(self, run: api.RunView) -> None:
        if (loss := run.metrics["loss"]) is None:
            return  # the trainer itself names the rows of a step that is not finite
        is_high = len(self._recent) >= _LEAST_STEPS and loss > self._limit()
        if is_high:
            self._report(run, loss)
        self._recent.append(loss)
        self._was_high = is_high

    def _limit(self) -> float:
        # Medians, so that one spike does not hide the next.
        usual = statistics.median(self._recent)
        spread = _DEVIATIONS_PER_MAD * statistics.median(abs(n - usual) for n in self._recent)
        return usual + max(self._options.threshold * spread, self._options.min_rise)

    def _report(self, run: api.RunView, loss: float) -> None:
        usual, path = statistics.median(self._recent), RunFolder(run.folder).spikes
        append_line(path, {"step": run.step, "loss": loss, "usual": usual, "rows": list(run.rows)})
        if not self._was_high:
            log.warning(
                "The loss spiked at step %d: %.4f, against a recent %.4f. Its rows: %s. See %s.",
                *(run.step, loss, usual, api.listing(run.rows, 16) or "unknown", path),
            )

    def state_dict(self) -> Mapping[str, Any]:
        return {"recent": list(self._recent), "was_high": self._was_high}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent.extend(state["recent"])
        self._was_high = state["was_high"]
