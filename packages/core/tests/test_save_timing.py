"""When a checkpoint is due, on a clock that the test moves."""

import types

import pytest

from meshloom.core.recipe.sections import CheckpointSection
from meshloom.core.training import save_timing
from meshloom.core.training.save_timing import SaveTimer, best_interval


def _saves(monkeypatch, section, steps, stall=0.0, slowing=0.0, world_size=1, compiling=25):
    """The times of the saves among steps of 10 s. A save slows the three steps after it."""
    now, found, beside = 0.0, [], 0
    monkeypatch.setattr(save_timing, "time", types.SimpleNamespace(monotonic=lambda: now))
    timer = SaveTimer(CheckpointSection(**section), 50, world_size)
    for step in range(1, steps + 1):
        seconds, beside = 10 + slowing * (beside > 0) + compiling * (step == 1), beside - 1
        now += seconds
        timer.step_ended(seconds, 1e12, is_saving=beside > 0)
        if timer.is_due(step):
            now, beside = now + stall, 3
            found.append(now)
            timer.save_started(stall)
    return found


@pytest.mark.parametrize(("stall", "slowing", "world_size"), [(2, 0, 1), (1, 4, 1), (2, 0, 4096)])
def test_auto_saves_early_and_then_as_the_cost_says(monkeypatch, stall, slowing, world_size):
    first, *_, before, last = _saves(
        monkeypatch, {"every": "auto"}, 900, stall, slowing, world_size
    )
    assert 60 <= first < 75
    assert last - before == pytest.approx(best_interval(stall + 3 * slowing, world_size), abs=12)


def test_a_long_first_step_does_not_make_saves_seem_free(monkeypatch):
    first, second, *_ = _saves(monkeypatch, {"every": "auto"}, 900, slowing=15, compiling=90)
    assert second - first == pytest.approx(best_interval(45, 1), abs=12)


@pytest.mark.parametrize(("cost", "world_size", "hours"), [(2, 1, 24), (30, 16384, 2.7)])
def test_no_other_interval_loses_less(cost, world_size, hours):
    def lost(interval):
        return cost / interval + interval / 2 / (hours * 3600)

    best = best_interval(cost, world_size)
    assert lost(best) < min(lost(best * 1.1), lost(best / 1.1))


def test_minutes_and_epochs_come_before_auto(monkeypatch):
    assert _saves(monkeypatch, {"every": "auto", "every_minutes": 2}, 30, 5) == [70, 195, 320]
    assert _saves(monkeypatch, {"every": "auto", "saves_per_epoch": 2}, 50) == [275, 525]
