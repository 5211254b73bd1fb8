"""`meshloom sweep`. Most tests train in this process; the exhaustive ones use real processes."""

import json
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import support
from meshloom.core import api, report, sweep
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.utils.console import log
from meshloom.core.workflows import launch
from meshloom.core.workflows.sweep import grid, placement, pool, ranking
from meshloom.core.workflows.sweep.folder import SweepFolder

RATES = "optimizer.lr=[0.0, 0.03, 0.01, 0.001]"


def recipe_file(folder, *overrides):
    """Each run is evaluated on its training rows, so that a higher rate is soon better."""
    own = f"data.eval={folder / 'train.jsonl'}", "train.steps=4", "optimizer={type: sgd, lr: 0.01}"
    return support.tiny_recipe_file(folder, *own, *overrides)


@pytest.fixture
def jobs(monkeypatch):
    """Train in this process. Lists each job's name and share; `before` may raise in its place."""
    started = SimpleNamespace(list=[], before=lambda name, share: None)

    def run_here(count, function, *arguments):
        level, job = log.level, (arguments[3], arguments[1])
        started.list.append(job)
        started.before(*job)
        try:
            return [function(RankInfo(), *arguments)]
        finally:
            log.setLevel(level)

    monkeypatch.setattr(pool.launcher, "run_ranks", run_here)
    monkeypatch.setattr(pool.launcher, "preload", lambda modules: None)
    monkeypatch.setattr(pool, "_stop_when_told", lambda stop: None)
    monkeypatch.setattr(pool.torch, "get_num_threads", lambda: 1)
    return started


def states(found):
    return [(Path(run["folder"]).name, run["status"], run.get("step")) for run in found["runs"]]


def test_a_sweep_halves_resumes_and_equals_plain_runs(tmp_path, jobs, capsys, monkeypatch):
    reads, prepare = [], launch.prepare_data
    monkeypatch.setattr(launch, "prepare_data", lambda *a: reads.append(1) or prepare(*a))
    words = "sweep", recipe_file(tmp_path), "--vary", RATES, "--stop-early"

    def kill(name, share):
        if share == 0.5 and name == "lr=0.01":
            raise SystemExit(137)

    jobs.before = kill
    assert support.command(capsys, *words)[0] == 137
    assert len(reads) == 1 + 5  # once before training, and from the cache in each job
    jobs.before, jobs.list = lambda *job: None, []
    status, out, err = support.command(capsys, *words, "--json")
    assert jobs.list == [("lr=0.01", 0.5), ("lr=0.03", 1.0)]
    assert (status, "[lr=0.03] step 4/4" in err) == (0, True)
    found = json.loads(out)
    assert states(found) == [
        ("lr=0.03", "finished", 4),
        ("lr=0.01", "stopped", 2),
        ("lr=0.001", "stopped", 1),
        ("lr=0.0", "stopped", 1),
    ]
    best = found["runs"][0]
    assert best["values"] == {"optimizer.lr": 0.03}
    assert [path.parent.name for path in tmp_path.glob("run/*/export")] == ["lr=0.03"]
    plain = f"data.eval={tmp_path / 'train.jsonl'}", f"output={tmp_path / 'plain'}", "train.steps=4"
    alone = support.train(support.tiny_recipe(tmp_path, *plain, "optimizer={type: sgd, lr: 0.03}"))
    assert support.values_of(best["folder"]) == support.values_of(alone)
    assert best["eval_loss"] == support.values_of(alone, "eval_loss")[-1]

    jobs.list = []
    head, first, *_ = map(str.split, support.command(capsys, *words)[1].splitlines())
    assert head == ["optimizer.lr", "eval_loss", "step", "status", "folder"]
    assert first == ["0.03", f"{best['eval_loss']:.5g}", "4", "finished", "lr=0.03"]
    page = report(tmp_path / "run").read_text()
    assert "lr=0.03<mark>best</mark>" in page
    assert "Stopped at step 2 of 4" in page

    status, _, err = support.command(capsys, *words, "train.seed=1")
    assert (status, "train.seed: 0 -> 1" in err) == (2, True)
    status, _, err = support.command(capsys, *words, f"data.eval={tmp_path / 'eval.jsonl'}")
    assert (status, "The data is not that of the run" in err, jobs.list) == (2, True, [])


def test_a_failed_run_ends_no_other_and_a_stopped_one_takes_its_place(tmp_path, jobs, capsys):
    def crash(name, share):
        if (name, share) == ("lr=0.03", 1.0):
            raise api.RunError("Rank 0 was killed by <SIGKILL>.")

    jobs.before = crash
    words = "sweep", recipe_file(tmp_path), "--vary", "optimizer.lr=[0.03, 0.01]", "--stop-early"
    status, out, _ = support.command(capsys, *words, "--json")
    found = json.loads(out)
    assert (status, states(found)) == (0, [("lr=0.01", "finished", 4), ("lr=0.03", "failed", None)])
    assert found["runs"][1]["error"] == "Rank 0 was killed by <SIGKILL>."
    assert "Failed. Rank 0 was killed by &lt;SIGKILL&gt;." in report(tmp_path / "run").read_text()


def _values(folder, *keys):
    own = f"data.eval={folder / 'train.jsonl'}", "train.steps=4", "optimizer={type: sgd, lr: 0.01}"
    return support.tiny_values(folder, *own, *keys)


def test_a_new_run_is_not_cut_by_the_end_of_a_finished_one(tmp_path, jobs):
    sweep(_values(tmp_path), {"optimizer.lr": [0.01]})
    result = sweep(_values(tmp_path), {"optimizer.lr": [0.01, 0.02]}, stop_early=True)
    found = [(run.values["optimizer.lr"], run.status) for run in result.runs]
    assert found == [(0.02, "finished"), (0.01, "finished")]


def test_a_pause_uses_none_of_early_stoppings_patience(tmp_path, jobs):
    stopping = "train.eval_every=3", "callbacks.early_stopping={patience: 1, min_delta: 100}"
    result = sweep(_values(tmp_path, *stopping), {"optimizer.lr": [0.01, 0.0]}, stop_early=True)
    assert [run.metrics["step"] for run in result.runs] == [3, 1]


def test_the_metric_is_checked_although_the_first_run_fails(tmp_path, jobs):
    def crash(name, share):
        if name == "lr=0.03":
            raise api.RunError("It crashed.")

    jobs.before = crash
    with pytest.raises(api.UserError, match="--metric is 'eval_los'"):
        sweep(_values(tmp_path), {"optimizer.lr": [0.03, 0.01]}, metric="eval_los")


def test_other_evaluation_rows_are_refused_by_the_url_alone(tmp_path, jobs):
    keys, vary = ("train.steps=1", f"checkpoint.url={tmp_path / 'url'}"), {"optimizer.lr": [0.01]}
    for _ in range(2):
        shutil.rmtree(sweep(_values(tmp_path, *keys), vary).folder)
    with pytest.raises(api.UserError, match="The data is not that of the run in"):
        sweep(_values(tmp_path, *keys, f"data.eval={tmp_path / 'eval.jsonl'}"), vary)


def test_runs_of_dpo_with_other_betas_are_ranked_by_their_accuracy(tmp_path, jobs):
    pair = {"prompt": "the tide is", "chosen": "high", "rejected": "not there"}
    file = support.write_rows(tmp_path / "pairs.jsonl", [pair] * 2)
    keys = "objective.type=dpo", f"data.train={file}", f"data.eval={file}", "train.steps=1"
    result = sweep(_values(tmp_path, *keys), {"objective.beta": [0.1, 0.5]})
    assert (result.metric, result.mode) == ("eval_reward_accuracy", "max")
    assert ranking.Ranking.by("mae").mode == "min"


def test_a_run_is_ranked_by_the_step_that_it_exports(tmp_path, jobs):
    own = "train.steps=2", "train.eval_every=1", "callbacks.early_stopping={}"
    values = support.tiny_values(tmp_path, f"data.eval={tmp_path / 'train.jsonl'}", *own)
    values["lr_schedule"] = {"decay_steps": 1, "min_lr_ratio": 0}  # the second step gains nothing
    values["optimizer"] = {"type": "sgd"}
    (run,) = sweep(values, {"optimizer.lr": [0.1]}).runs
    assert (run.metrics["step"], run.result["step"]) == (2, 1)
    assert SweepFolder(tmp_path / "run").read().runs["lr=0.1"].latest.ranked == run.result


@pytest.mark.parametrize(("error", "status"), [(api.RunError, 1), (api.UserError, 2)])
def test_a_sweep_fails_if_every_run_does(tmp_path, jobs, capsys, error, status):
    def fail(name, share):
        raise error("No room.")

    jobs.before = fail
    found = support.command(capsys, "sweep", recipe_file(tmp_path), "--vary", "train.seed=[1, 2]")
    assert (found[0], len(jobs.list), "No room." in found[status]) == (status, 2, True)
    assert "<mark>" not in report(tmp_path / "run").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a key to vary"),
        (["--vary", "optimizer.lr=0.1"], "takes a key and a list"),
        (["--vary", "optimizer.lr=[]"], "needs a list of values"),
        (["--vary", "a..b=[1]"], "is no recipe key"),
        (["--vary", RATES, "--vary", RATES], "names optimizer.lr twice"),
        (["--vary", "optimizer.lr=[1e-3, 0.001]"], "give the same run"),
        (["--vary", f"train.seed={list(range(1001))}"], "1,001 combinations"),
        (["--vary", "optimizer.rl=[1, 2]"], "error: Unknown recipe key 'optimizer.rl'"),
        (["--vary", "output=[a, b]"], "output cannot vary"),
        (["--vary", "data.eval=[0.1, 0.2]"], "data.eval cannot vary"),
        (["--vary", "data.max_rows=[9, 12]", "data.eval=0.2"], "Give data.eval a file"),
        (["--vary", "train.epochs=[1, 2]"], "train.steps takes its place"),
        (["--vary", RATES, "train.fast_dev_run=true"], "stores nothing"),
        (["--vary", RATES, "--vary", "train.batch_size=[2, 0]"], "With train.batch_size=0: train"),
        (["--vary", "parallel.tp=[1, 2]"], "With parallel.tp=2: "),
        (["--vary", "model.config.vocab_size=[300, 9]"], "vocab_size=9: The data has token ids"),
        (["--vary", RATES, "data.train=absent.jsonl"], "absent.jsonl"),
        (["--vary", "train.seed=[1]", "data.eval=null"], "Set data.eval"),
    ],
)
def test_a_mistake_gets_one_error_before_anything_trains(tmp_path, jobs, capsys, words, message):
    status, out, err = support.command(capsys, "sweep", recipe_file(tmp_path), *words)
    assert (status, out, err.count("error: "), message in err) == (2, "", 1, True), err
    assert (jobs.list, (tmp_path / "run").exists()) == ([], False)


def test_losses_over_other_tokens_rank_nothing(tmp_path, jobs):
    values = support.tiny_values(tmp_path, f"data.eval={tmp_path / 'eval.jsonl'}", "train.steps=1")
    vary = {"data.max_length": [20, 64]}
    with pytest.raises(api.UserError, match=r"data\.max_length changes the tokens"):
        sweep(values, vary)
    with pytest.raises(api.UserError, match="share only eval_loss"):
        sweep(values, vary, metric="acuracy")
    assert {share for _, share in jobs.list} == {0}
    values["callbacks"] = {"exact_match": {}}
    result = sweep(support.parse_recipe(values), vary)
    assert (result.metric, result.mode) == ("exact_match", "max")
    losses = [run.metrics["eval_loss"] for run in sweep(values, vary, metric="eval_loss").runs]
    assert losses[0] < losses[1]


@pytest.mark.parametrize(
    ("shared", "same_loss", "metric"),
    [
        ("eval_loss accuracy macro_f1 score", True, "score"),
        ("eval_loss accuracy macro_f1", True, "macro_f1"),
        ("eval_loss accuracy", False, "accuracy"),
        ("eval_loss eval_reward_accuracy", True, "eval_loss"),
        ("eval_loss eval_reward_accuracy", False, "eval_reward_accuracy"),
        ("eval_loss", False, None),
    ],
)
def test_the_default_metric(shared, same_loss, metric):
    assert ranking.default_metric(shared.split(), same_loss=same_loss) == metric


def test_each_combination_has_a_folder_and_a_url_of_its_own(tmp_path):
    base = {"data": {"train": "d"}, "checkpoint": {"url": "s3://b/c/"}, "output": str(tmp_path)}
    sources = ["../a/M", "../a/m", "https://me:secret@host/m"]
    _, found = grid.expand(base, {"lora.rank": [4], "model.source": sources, "lora": [{}]})
    folders = {Path(one.recipe.output) for one in found}
    assert (len(folders), {folder.parent for folder in folders}) == (3, {tmp_path})
    assert found[0].recipe.checkpoint.url == f"s3://b/c/{found[0].name}"
    assert found[0].recipe.lora.rank == 4
    assert "secret" not in f"{found[2].name} {found[2].values}"


@pytest.mark.parametrize(
    ("devices", "peak_gib", "nproc", "jobs", "firsts"),
    [
        (2, 40, 1, None, [0, 1]),
        (2, 20, 1, None, [0, 1, 0, 1]),
        (2, None, 1, None, [0, 1]),
        (5, 1, 2, None, [0, 2]),
        (2, 40, 1, 3, [0, 1, 0]),
        (None, 10, 1, None, [0] * 4),
        (None, 1, 4, None, [0] * 2),
    ],
)
def test_runs_share_the_devices_if_they_fit(monkeypatch, devices, peak_gib, nproc, jobs, firsts):
    monkeypatch.setattr(placement.torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(placement.os, "cpu_count", lambda: 8)
    accelerator = SimpleNamespace(shared=devices is None, count=lambda: devices)
    hardware = SimpleNamespace(name="kind", accelerator=accelerator, memory=80 << 30)
    trial = SimpleNamespace(hardware=hardware, peak_bytes=peak_gib and peak_gib << 30)
    slots = placement.slots([trial] * 6, nproc, jobs)
    assert [slot.first_device for slot in slots] == firsts
    assert slots[0].is_shared == (len(set(firsts)) < len(firsts))


def test_a_folder_that_is_not_the_sweeps_is_left_alone(tmp_path):
    folder = SweepFolder(tmp_path)
    with folder.claimed(), pytest.raises(api.UserError, match="Another job"), folder.claimed():
        pass
    for content, message in (
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format": "meshloom-sweep", "version": 1, "runs": 3}', "damaged"),
        ('{"format": "meshloom-sweep", "version": 1, "order": ["../a"]}', "damaged"),
        ('{"format": "meshloom-sweep", "version": 2}', "Upgrade meshloom"),
    ):
        (tmp_path / "sweep.json").write_text(content)
        with pytest.raises(api.UserError, match=message):
            report(tmp_path)
    (tmp_path / "run.json").touch()
    with pytest.raises(api.UserError, match="is a run folder"), folder.claimed():
        pass


def _steps_done(folder):
    return sum(path.read_text().count('"loss"') for path in folder.glob("*/metrics.jsonl"))


def _finish(*words):
    out, err = (process := support.start(*words)).communicate()
    assert process.returncode == 0, err
    return json.loads(out)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [("--jobs=2", "--stop-early"), ("--jobs=1",)], ids=" ".join)
def test_a_sweep_killed_twice_ends_with_the_table_of_an_unbroken_one(tmp_path, options):
    recipe = recipe_file(tmp_path, "train.steps=40", "checkpoint.every=4")
    words = "sweep", recipe, "--vary", RATES, "--json", *options
    unbroken = _finish(*words, f"output={tmp_path / 'unbroken'}")
    for steps, number in ((15, signal.SIGKILL), (45, signal.SIGKILL), (62, signal.SIGTERM)):
        process = support.start(*words, start_new_session=True)
        while _steps_done(tmp_path / "run") < steps:
            assert process.poll() is None, process.communicate()
            time.sleep(0.01)
        (os.killpg if steps == 15 else os.kill)(process.pid, number)
        out, err = process.communicate()
        assert (out, process.returncode) == ("", -9 if number == signal.SIGKILL else 143), err
    resumed = _finish(*words)
    assert json.dumps(resumed) == json.dumps(unbroken).replace("/unbroken", "/run")
    assert len({run["eval_loss"] for run in resumed["runs"]}) == 4


@pytest.mark.exhaustive
@pytest.mark.distributed
def test_runs_with_several_ranks_of_which_one_diverges(tmp_path):
    recipe = recipe_file(tmp_path, "optimizer.max_grad_norm=null")
    found = _finish("sweep", recipe, "--vary", "optimizer.lr=[1e30, 0.01]", "--nproc=2", "--json")
    assert states(found) == [("lr=0.01", "finished", 4), (states(found)[1][0], "failed", None)]
    assert "finite" in found["runs"][1]["error"]
    assert len(list(Path(found["runs"][0]["folder"]).glob("checkpoints/step-4/rank-*"))) == 2
