"""When a checkpoint is due: by steps, by minutes, or by what a save costs against lost work."""

import math
import time

from meshloom.core.recipe.sections import CheckpointSection
from meshloom.core.training import schedule

_FIRST_SECONDS = 60
"""The first save comes early. It measures the cost, and shows that the storage works."""
_FIRST_STEPS = 3
"""But only after so many steps. The first ones compile, and beside them a save would seem free."""
_JOB_HOURS = 24
"""The assumed time between interruptions that hit any job, such as preemption."""
_DEVICE_HOURS = 50_000
"""And between the faults of one device. Llama 3's training had 419 in 54 days on 16,384."""
_SMOOTHING = 0.2


def best_interval(cost: float, world_size: int) -> float:
    """The seconds between saves that lose the least time to saves and to repeated steps.

    This is Young's formula, from a save's `cost` in seconds and the mean time between failures.
    """
    between_failures = 3600 / (1 / _JOB_HOURS + world_size / _DEVICE_HOURS)
    return max(math.sqrt(2 * cost * between_failures), _FIRST_SECONDS)


class SaveTimer:
    """Hears of each step and each save, and says when the next save is due.

    Attributes:
        is_auto: Whether it needs to hear of the steps.
    """

    def __init__(self, section: CheckpointSection, epoch_steps: int, world_size: int) -> None:
        self.is_auto = section.every == "auto" and section.saves_per_epoch is None
        steps = None if section.every == "auto" else section.every
        self._every = schedule.interval(steps, section.saves_per_epoch, epoch_steps)
        self._longest = (section.every_minutes or math.inf) * 60
        self._world_size, self._saved_at, self._is_saving = world_size, time.monotonic(), False
        self._seconds_per_flop: float | None = None
        self._waited = self._slowing = 0.0
        self._steps = 0

    @property
    def cost(self) -> float:
        """The seconds that the last save took: the wait for its start, and its slowing of steps."""
        return self._waited + max(self._slowing, 0)

    def save_started(self, waited: float) -> None:
        self._waited, self._slowing = waited, 0.0
        self._saved_at, self._is_saving = time.monotonic(), True

    def step_ended(self, seconds: float, flops: float, *, is_saving: bool) -> None:
        """`is_saving` says whether the last save is still being written."""
        usual, self._steps = self._seconds_per_flop, self._steps + 1
        if self._is_saving:
            self._slowing += 0 if usual is None else seconds - usual * flops
        elif flops:
            now = seconds / flops  # a faster step counts at once: the first ones compile
            self._seconds_per_flop = min(now, usual + _SMOOTHING * (now - usual)) if usual else now
        self._is_saving = self._is_saving and is_saving

    def is_due(self, step: int) -> bool:
        seconds = self._longest
        if self.is_auto and not self._is_saving and self._steps >= _FIRST_STEPS:
            seconds = min(seconds, best_interval(self.cost, self._world_size))
        by_steps = bool(self._every and step % self._every == 0)
        return by_steps or time.monotonic() - self._saved_at >= seconds
