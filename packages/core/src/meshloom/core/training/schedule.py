"""Where a run ends, and each step's learning rate."""

import math
import sys

from meshloom.core.checkpoint.manifest import RunState, TrainProgress
from meshloom.core.recipe.sections import ScheduleSection, TrainSection
from meshloom.core.setup.auto import schedule_for
from meshloom.core.utils.console import log

_WARMUP_SHARE = ("warmup_ratio", "warmup_rounding", "max_warmup_steps")


def last_step(train: TrainSection, examples: int, progress: TrainProgress) -> int:
    """The step at which a run that has come as far as `progress` ends."""
    if train.fast_dev_run:
        return int(train.fast_dev_run)
    if train.steps is not None:
        return train.steps

    def steps(count: int) -> int:
        return math.ceil(max(count, 0) / train.batch_size)

    epoch, position = divmod(max(round(train.epochs * examples), 1), examples)
    if epoch <= progress.epoch:
        return progress.step + (
            steps(position - progress.position) if epoch == progress.epoch else 0
        )
    between = (epoch - progress.epoch - 1) * steps(examples)
    return progress.step + steps(examples - progress.position) + between + steps(position)


def interval(every: int | None, per_epoch: float | None, epoch_steps: int) -> int | None:
    """The steps between two evaluations or saves."""
    if per_epoch is None:
        return every
    return max(math.ceil(min(round(epoch_steps / per_epoch, 6), sys.maxsize)), 1)


def automatic_keys(schedule: ScheduleSection, stored: RunState | None) -> list[str]:
    """The schedule's lengths that follow from the run's length, and not from the user.

    A run's recipe.yaml has the numbers that `auto` became, so those count as `auto` too.
    """
    given = schedule.model_dump(include={"warmup_steps", "decay_steps"})
    if stored is None:
        return [key for key, value in given.items() if value == "auto"]
    was_auto = stored.automatic
    return [
        key
        for key, value in given.items()
        if (value == "auto" if was_auto is None else key in was_auto)
        if value in ("auto", stored.recipe["lr_schedule"][key])
    ]


def stretched(
    schedule: ScheduleSection, keys: list[str], stored: RunState | None, steps: int
) -> dict[str, int]:
    """New values for the automatic keys, if the run outgrows its schedule or its share changes."""
    values = schedule_for(schedule, steps)
    warmup = values["lr_schedule.warmup_steps"]
    is_fixed = "warmup_steps" not in keys and schedule.warmup_steps != warmup
    if is_fixed and schedule.warmup_ratio is not None:
        log.warning(
            "Warm-up takes %s steps, as lr_schedule.warmup_steps says. For the %d of "
            "lr_schedule.warmup_ratio, set it to auto.",
            schedule.warmup_steps,
            warmup,
        )
    if not stored:
        return {}
    old = stored.recipe["lr_schedule"]
    if "decay_steps" in keys and steps > old["decay_steps"]:
        log.info(
            "The learning-rate schedule is stretched to the run's new length of %d steps.", steps
        )
        return {f"lr_schedule.{key}": values[f"lr_schedule.{key}"] for key in keys}
    before = ScheduleSection().model_dump() | old
    has_changed = any(before[key] != getattr(schedule, key) for key in _WARMUP_SHARE)
    return {"lr_schedule.warmup_steps": warmup} if has_changed and "warmup_steps" in keys else {}


def multiplier(schedule: ScheduleSection, step: int) -> float:
    """The share of the peak learning rate at `step`, counted from 1. No step is wasted at 0."""
    warmup, end = schedule.warmup_steps, schedule.decay_steps
    assert warmup != "auto"
    assert end != "auto"
    if step <= warmup:
        return step / warmup
    done = min((step - 1 - warmup) / max(end - warmup, 1), 1.0)
    left = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min((1 - done) / schedule.decay_fraction, 1.0),
    }[schedule.type]
    return schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * left
