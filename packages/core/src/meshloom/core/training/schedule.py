"""Where a run ends, and each step's learning rate."""

import math

from meshloom.core.checkpoint.manifest import TrainProgress
from meshloom.core.recipe.sections import ScheduleSection, TrainSection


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
