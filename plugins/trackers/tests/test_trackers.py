"""The trackers, read back from what each library stored. The tests play the trainer's part."""

import json
import os
import signal
import struct
import time
from concurrent.futures import Future

import pytest

from meshloom.core import api
from meshloom.trackers import callbacks, relay
from meshloom.trackers.records import MetricsReader, TrackedRun

SAMPLE = {"prompt": "<b>2+2</b>", "reply": "# 4"}
RECIPE = {"train": {"steps": 6}, "data": {"train": ["s3://me:secret@b/a"]}, "callbacks": {"x": 1}}


@pytest.fixture(autouse=True)
def _local_and_silent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setattr(relay, "_POLL_SECONDS", 0.01)


def write_metrics(folder, last):
    """As the trainer leaves them at that step. It evaluates at even steps, and skips step 3."""
    lines = []
    for step in range(last + 1):
        if step:
            lines.append({"step": step, "loss": None if step == 3 else 8.0 - step, "lr": 0.5})
        if step % 2 == 0:
            lines.append({"step": step, "eval_loss": 9.0 - step, "samples": [SAMPLE]})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


WHOLE = {
    "train/loss": [(1, 7), (2, 6), (4, 4), (5, 3), (6, 2)],
    "train/lr": [(step, 0.5) for step in range(1, 7)],
    "eval/loss": [(0, 9), (2, 7), (4, 5), (6, 3)],
}


class KilledError(BaseException):
    pass


def attempt(callback, folder, start, last, *, killed=False, settings=None):
    """Relay in this process. Returns the news."""

    def tell(message):
        news.append(message)
        if killed and not message:
            raise KilledError

    write_metrics(folder, last)
    options, status, news = callback.model_dump(), Future(), []
    order = TrackedRun(
        callback.library, options, str(folder), "k3y", "run", start, settings or {"a": 1}
    )
    if killed:
        with pytest.raises(KilledError):
            relay.relay(order, status, tell)
    else:
        status.set_result("finished")
        relay.relay(order, status, tell)
    return news


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    # Without purging: the files themselves must hold each step once.
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags}, events


@pytest.mark.parametrize("checkpoint", [0, 2, 4])
def test_tensorboard_has_each_step_once_after_a_kill(tmp_path, checkpoint):
    attempt(callbacks.TensorBoard(), tmp_path, 0, 5, killed=True)
    (file,) = (tmp_path / "tensorboard").iterdir()
    os.truncate(file, file.stat().st_size - 7)
    attempt(callbacks.TensorBoard(), tmp_path, checkpoint, 6)
    scalars, events = in_tensorboard(tmp_path / "tensorboard")
    assert scalars == WHOLE
    texts = [(e.step, *e.tensor_proto.string_val) for e in events.Tensors("eval/sample_1")]
    assert texts == [(n, b"    prompt: <b>2+2</b>\n    reply: # 4") for n in (0, 2, 4, 6)]


def test_a_running_tensorboard_forgets_the_repeated_steps(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    attempt(callbacks.TensorBoard(), tmp_path, 0, 5, killed=True)
    live = EventAccumulator(str(tmp_path / "tensorboard"), tensor_size_guidance={"scalars": 0})
    assert len(live.Reload().Tensors("train/lr")) == 5
    attempt(callbacks.TensorBoard(), tmp_path, 2, 6)
    assert [event.step for event in live.Reload().Tensors("train/lr")] == [1, 2, 3, 4, 5, 6]


def test_mlflow_has_one_run_with_each_step_once_after_two_kills(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setattr("meshloom.trackers.to_mlflow._MOST_METRICS", 3)
    tracker = callbacks.MLflow()
    attempt(tracker, tmp_path, 0, 1, killed=True, settings={"steps": 4, "odd[key]": "x" * 7000})
    attempt(tracker, tmp_path, 0, 5, killed=True)
    assert attempt(tracker, tmp_path, 2, 6, settings={"steps": 6})[-1] == {"complete": True}
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("meshloom").experiment_id])
    history = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    assert {k: sorted((m.step, m.value) for m in found) for k, found in history.items()} == WHOLE
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert (run.data.params["steps"], run.data.tags["resumed.steps"]) == ("4", "6")
    stored = mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/samples/step-6.json")
    assert stored["samples"] == [SAMPLE]


def in_wandb(folder):
    """The records of the one offline run. Its file is a LevelDB log, here of a single block."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, records = file.read_bytes(), 7, []
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        assert kind == 1
        records.append(Record.FromString(data[at + 7 : (at := at + 7 + length)]))
    history = {}
    for record in records:
        row = {"/".join(i.nested_key) or i.key: i.value_json for i in record.history.item}
        for key, value in row.items():
            history.setdefault(key, []).append((int(row["_step"]), json.loads(value)))
    return history, next(record.run for record in records if record.HasField("run"))


@pytest.fixture
def wandb():
    import wandb

    yield wandb
    wandb.teardown()


def test_wandb_offline_has_one_whole_run_after_a_kill(tmp_path, wandb):
    tracker = callbacks.WeightsAndBiases(project="p")
    attempt(tracker, tmp_path, 0, 5, killed=True)
    assert attempt(tracker, tmp_path, 2, 6)[-1] == {"complete": True}
    history, run = in_wandb(tmp_path)
    assert {key: history[key] for key in WHOLE} == WHOLE
    assert (run.run_id, run.project, run.display_name) == ("k3y", "p", "run")
    table = next(tmp_path.glob("wandb/offline-run-*/files/media/table/eval/*"))
    assert json.loads(table.read_text())["data"] == [["", "<b>2+2</b>", "", "# 4"]]


def test_wandb_gets_only_the_steps_after_those_that_it_reports(tmp_path, wandb, monkeypatch):
    monkeypatch.setattr(wandb.Run, "step", 5)  # as a server would, of a run with 4 steps
    attempt(callbacks.WeightsAndBiases(), tmp_path, 2, 6)
    history, _ = in_wandb(tmp_path)
    assert (history["train/loss"], history["eval/loss"]) == ([(5, 3), (6, 2)], [(6, 3)])


def test_a_line_that_is_being_written_waits(tmp_path):
    path, tail = tmp_path / "metrics.jsonl", MetricsReader(str(tmp_path))
    path.write_text('{"step": 1, "loss": 1}\n{"step": 2, "lo')
    assert [record.step for record in tail] == [1]
    path.write_text(path.read_text() + 'ss": 2}\n')
    assert [record.numbers for record in tail] == [{"train/loss": 2}]


def view(folder, step=0, status="running", recipe=RECIPE):
    return api.RunView(folder, step, 6, {}, recipe=recipe, run_id="id", status=status)


def started(folder, **options):
    write_metrics(folder, 6)
    listener = callbacks.TensorBoard(**options).build()
    listener.on_start(view(folder))
    return listener


def step_until(listener, folder, caplog, text):
    deadline = time.monotonic() + 120
    while text not in caplog.text:
        assert time.monotonic() < deadline
        listener.on_step(view(folder))
        time.sleep(0.02)


def test_an_outage_is_reported_once_and_loses_nothing(tmp_path, caplog):
    (tmp_path / "board").write_text("in the way")
    listener = started(tmp_path, dir="board", name="mine")
    step_until(listener, tmp_path, caplog, "tensorboard failed (NotADirectoryError")
    (tmp_path / "board").unlink()
    step_until(listener, tmp_path, caplog, "works again")
    listener.on_end(view(tmp_path, 6, "finished"))
    assert len(caplog.records) == 2
    scalars, events = in_tensorboard(next(tmp_path.glob("board/mine-*")))
    assert scalars == WHOLE
    (recipe,) = events.Tensors("recipe")[0].tensor_proto.string_val
    assert recipe == b'    train.steps: 6\n    data.train: ["s3://b/a"]'


def test_a_lasting_failure_ends_with_the_run(tmp_path):
    (tmp_path / "tensorboard").write_text("in the way")
    (news,) = attempt(callbacks.TensorBoard(), tmp_path, 0, 6)
    assert news["error"].startswith("FileExistsError")


@pytest.mark.parametrize(
    ("fate", "message"), [(signal.SIGSTOP, "has not answered"), (signal.SIGKILL, "has crashed")]
)
def test_a_hang_or_a_crash_is_reported_and_holds_nothing_up(tmp_path, caplog, fate, message):
    listener = started(tmp_path, timeout=0.3 if fate == signal.SIGSTOP else 600)
    listener._relay.send_signal(fate)
    step_until(listener, tmp_path, caplog, message)
    listener.on_end(view(tmp_path, 6, "finished"))
    assert "may lack some steps" in caplog.text
    assert listener._relay.returncode == -signal.SIGKILL


def test_the_relay_goes_with_a_killed_trainer(tmp_path):
    with started(tmp_path)._relay as process:
        process.stdin.close()
        assert process.wait(120) == 1


def test_a_relay_that_cannot_start_and_a_trial_run_track_nothing(tmp_path, caplog):
    for recipe in ({"train": {"fast_dev_run": 1}}, RECIPE):
        listener = callbacks.TensorBoard().build()
        listener.load_state_dict({"run_id": "stored"})
        for event in (listener.on_start, listener.on_step, listener.on_end):
            event(view(tmp_path / "missing", recipe=recipe))
        assert listener.state_dict() == {"run_id": "stored"}
        assert ("could not be started" in caplog.text) == (recipe is RECIPE)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(api.UserError, match=r'pip install "meshloom\[wandb\]"'):
        callbacks.WeightsAndBiases().build()
