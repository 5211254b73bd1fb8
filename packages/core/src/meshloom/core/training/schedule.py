"""Where a run ends, and each step's learning rate."""

import math

from meshloom.core.checkpoint.manifest import RunState, TrainProgress
from meshloom.core.recipe.sections import ScheduleSection, TrainSection
from meshloom.core.setup.auto import schedule_for
from meshloom.core.utils.console import log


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


def stretched(keys: list[str], stored: RunState | None, steps: int) -> dict[str, int]:
    """New values for the automatic keys, if the run now goes past the end of its schedule."""
    if not stored or "decay_steps" not in keys:
        return {}
    if steps <= stored.recipe["lr_schedule"]["decay_steps"]:
        return {}
    log.info("The learning-rate schedule is stretched to the run's new length of %d steps.", steps)
    values = schedule_for(steps)
    return {f"lr_schedule.{key}": values[f"lr_schedule.{key}"] for key in keys}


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
