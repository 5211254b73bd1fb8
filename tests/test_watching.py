"""Trackers and the report, on a real run that is killed between checkpoints."""

import os
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import support
from meshloom.core import report


@pytest.fixture(autouse=True)
def _local_and_silent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def settings(folder):
    evaluating = f"data.eval={folder}/eval.jsonl", "train.eval_every=2"
    return *evaluating, "train.steps=6", "checkpoint.every=2", "callbacks.tensorboard={}"


def assert_tensorboard_is_whole(run):
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    for tag, key in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        assert [(e.step, pytest.approx(e.value)) for e in events.Scalars(tag)] == support.metrics(
            run, key
        )


def test_a_tracker_that_joins_at_a_resume_gets_the_whole_run(tmp_path, caplog):
    support.train(
        support.tiny_recipe(tmp_path, *settings(tmp_path)[:-1], "callbacks.scripted.stop_at=3")
    )
    run = support.train(support.tiny_recipe(tmp_path, *settings(tmp_path)))
    assert_tensorboard_is_whole(run)
    assert "The tracker" not in caplog.text
    page = report(run).read_text()
    assert "Ended at step 6" in page
    assert f"{support.values_of(run)[-1]:.4g}" in page
    assert "Step time, planned" in page


@pytest.mark.exhaustive
def test_all_trackers_go_on_after_a_kill(tmp_path, caplog):
    import mlflow

    trackers = *settings(tmp_path), "callbacks.mlflow={}", "callbacks.wandb.mode=offline"
    trackers += ("callbacks.samples={count: 1, max_new_tokens: 2}",)
    script = "callbacks.scripted={signal_at: 5, signal: SIGKILL, sleep: 4}"
    recipe = support.tiny_recipe_file(tmp_path, *trackers, "checkpoint.every=3", script)
    with_plugins = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    with support.start("train", recipe, env=with_plugins) as process:
        _, errors = process.communicate()
    assert process.returncode == -signal.SIGKILL, errors
    assert "At step 5 of 6" in report(tmp_path / "run").read_text()
    run = support.train(support.tiny_recipe(tmp_path, *trackers))
    assert "Resuming from step 3" in caplog.text
    assert "The tracker" not in caplog.text
    assert_tensorboard_is_whole(run)
    client = mlflow.MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name("meshloom").experiment_id])
    history = client.get_metric_history(found.info.run_id, "train/loss")
    assert sorted((point.step, point.value) for point in history) == support.metrics(run)
    assert len(list(run.glob("wandb/offline-run-*"))) == 1
