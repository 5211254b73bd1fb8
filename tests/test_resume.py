"""A resumed run is the unbroken run."""

import errno
import json
import pickle
import shutil
import signal
import time
from pathlib import Path

import filelock
import probes
import pytest
import safetensors.torch
import yaml

import on_ranks
import oracles
import support
from meshloom.core import (
    api,
    evaluate,
    export,
    inspect_checkpoint,
    load_recipe,
    train,
    verify_checkpoints,
)
from meshloom.core.checkpoint import manifest
from meshloom.core.checkpoint.storage import LocalStorage
from meshloom.core.distributed import launcher
from support import LORA

SIX = ("train.steps=6", "optimizer.lr=0.01", "data.shuffle=true")
DROPOUT = ("model.dropout=true", "model.config.attention_dropout=0.2")
STOP = "callbacks.scripted.stop_at=2"


def _steps(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def _assert_identical_runs(run, unbroken, step=6):
    for key in ("loss", "grad_norm", "lr", "tokens"):
        assert support.metrics(run, key) == support.metrics(unbroken, key)
    support.assert_identical(support.stored(run, step, ""), support.stored(unbroken, step, ""))


@pytest.mark.parametrize(
    ("settings", "nproc"),
    [
        (DROPOUT, 1),
        ((*LORA, "lora.dropout=0.3", "train.recompute=full"), 1),
        (("train.precision=16-mixed", "train.loss_scale=1e6"), 1),
        *(
            pytest.param(
                (*DROPOUT, "parallel.tp=2"),
                n,
                marks=[pytest.mark.distributed, pytest.mark.exhaustive],
            )
            for n in (2, 4)
        ),
    ],
)
def test_the_same_layout_repeats_bit_for_bit(tmp_path, settings, nproc):
    def run(folder, *more):
        return support.train(support.tiny_recipe(tmp_path / folder, *SIX, *settings, *more), nproc)

    assert _steps(run("broken", STOP)) == ["step-2"]
    _assert_identical_runs(run("broken"), run("unbroken"))


@pytest.mark.parametrize("setting", [DROPOUT, (*LORA, "lora.dropout=0.3")])
def test_dropout_is_off_unless_asked_for(tmp_path, setting):
    def first_loss(folder, *more):
        return support.values_of(support.train(support.tiny_recipe(tmp_path / folder, *more)))[0]

    without = [key for key in setting if not key.startswith(("model.dropout", "lora.dropout"))]
    plain = first_loss("plain", *(key for key in without if "attention" not in key))
    assert first_loss("off", *without) == plain != first_loss("on", *setting)


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_moe", ()), pytest.param("gpt2", LORA, marks=pytest.mark.exhaustive)],
)
def test_a_chain_of_layouts(tmp_path, family, settings):
    experts = ["parallel.ep=2"] * (family == "qwen3_moe")
    legs = [
        (2, ["parallel.pp=2", "parallel.schedule=zbv"]),
        (4, ["parallel.tp=2", *experts]),
        (1, []),
    ]
    common = (*SIX, *settings, "model.config.tie_word_embeddings=true", "checkpoint.every=1")

    def recipe(folder, *more):
        return support.tiny_recipe(tmp_path / folder, *common, *more, family=family)

    for leg, (nproc, layout) in enumerate(legs):
        if leg:
            again = tmp_path / f"again{leg}"
            launcher.run_ranks(nproc, on_ranks.load_and_save, recipe("chain", *layout), again)
            loaded = support.stored(again, 2 * leg, "")
            support.assert_identical(loaded, support.stored(tmp_path / "chain/run", 2 * leg, ""))
        run = support.train(
            recipe("chain", *layout, f"callbacks.scripted.stop_at={2 * leg + 2}"), nproc
        )
    unbroken = support.train(recipe("unbroken"))
    assert [step for step, _ in support.metrics(run)] == [1, 2, 3, 4, 5, 6]
    assert support.values_of(run) == pytest.approx(support.values_of(unbroken), rel=1e-4)


def test_more_steps_continue_a_finished_run_on_its_schedule(tmp_path, caplog):
    support.train(
        support.tiny_recipe(tmp_path, "callbacks={scripted: null}", "lr_schedule.decay_steps=3")
    )
    run = support.train(support.tiny_recipe(tmp_path, "train.steps=6", "callbacks.scripted={}"))
    unbroken = support.tiny_recipe(tmp_path / "b", "train.steps=6", "lr_schedule.decay_steps=3")
    _assert_identical_runs(run, support.train(unbroken))
    assert "at its floor after step 3" in caplog.text
    state = json.loads((run / "checkpoints/step-6/checkpoint.json").read_text())["state"]
    assert state["callbacks"]["scripted"] == {"seen": 6}
    support.assert_identical(
        oracles.parameters(oracles.load(run / "export")), support.stored(run, 6)
    )


@pytest.mark.parametrize("through_its_recipe", [False, True])
def test_an_automatic_schedule_stretches_with_the_run(tmp_path, through_its_recipe):
    run = support.train(support.tiny_recipe(tmp_path, "train.steps=2"))
    longer = "train.steps=1000", "callbacks.scripted.stop_at=5"
    again = load_recipe([run / "recipe.yaml", *longer]) if through_its_recipe else None
    support.train(again or support.tiny_recipe(tmp_path, *longer))
    fresh = support.train(support.tiny_recipe(tmp_path / "b", *longer))
    assert support.metrics(run, "lr")[2:] == support.metrics(fresh, "lr")[2:]
    assert support.values_of(run, "lr")[-1] == pytest.approx(6e-4 * 5 / 50)


def test_a_finished_run_is_left_alone_and_a_lost_export_comes_back(tmp_path):
    recipe = support.tiny_recipe(tmp_path, f"data.eval={tmp_path / 'eval.jsonl'}")
    run = support.train(recipe)
    before = (run / "metrics.jsonl").read_text()
    shutil.rmtree(run / "export")
    support.train(recipe)
    assert (run / "metrics.jsonl").read_text() == before
    assert (run / "export/model.safetensors").is_file()


def test_the_stored_recipe_reproduces_the_run_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = "data.train=train.jsonl", "output=auto", "train.micro_batch_tokens=auto"
    run = support.train(support.tiny_recipe(tmp_path, *SIX, *settings))
    assert run.parent == tmp_path / "runs"
    assert run.name.startswith("llama-train-")
    assert support.train(support.tiny_recipe(tmp_path, *SIX, *settings, "checkpoint.keep=9")) == run
    stored = (run / "recipe.yaml").read_text().replace(str(tmp_path), "")
    assert "auto" not in stored.replace("cp_method: auto", "")  # it follows from the sizes alone
    monkeypatch.chdir(tmp_path / "runs")
    again = load_recipe([str(run / "recipe.yaml"), "output=again", "train.steps=6"])
    _assert_identical_runs(support.train(again), run)


def test_another_change_is_refused_with_the_difference_unless_allowed(tmp_path, caplog):
    run = support.train(support.tiny_recipe(tmp_path, *SIX, STOP))
    before = (run / "recipe.yaml").read_text()
    changed = (*SIX, "train.batch_size=3", "train.steps=null", "train.epochs=1")
    with pytest.raises(api.UserError, match=r"train.batch_size: 7 -> 3"):
        support.train(support.tiny_recipe(tmp_path, *changed))
    assert (run / "recipe.yaml").read_text() == before
    allowed = "checkpoint.allow_changes=[train.batch_size]"
    support.train(support.tiny_recipe(tmp_path, *changed, allowed))
    every_token = sum(len(row["input_ids"]) for row in support.token_rows(23))
    assert sum(support.values_of(run, "tokens")) == every_token
    assert "Continuing with a change: train.batch_size" in caplog.text


def test_another_model_is_refused_even_if_changes_are_allowed(tmp_path):
    support.train(support.tiny_recipe(tmp_path, *LORA))
    changed = support.tiny_recipe(tmp_path, *LORA, "lora.rank=5", "checkpoint.allow_changes=true")
    with pytest.raises(api.UserError, match=r"another model.*stored \(3, 32\), model \(5, 32\)"):
        support.train(changed)


def test_changed_data_is_refused_unless_allowed_and_moved_data_is_not(tmp_path):
    support.train(support.tiny_recipe(tmp_path, "train.steps=1"))
    moved = f"data.train={shutil.move(tmp_path / 'train.jsonl', tmp_path / 'moved.jsonl')}"
    support.train(support.tiny_recipe(tmp_path, "train.steps=2", moved))
    rows = support.token_rows(9, seed=5)
    support.write_rows(tmp_path / "moved.jsonl", rows)
    with pytest.raises(api.UserError, match="training data is not that of the run"):
        support.train(support.tiny_recipe(tmp_path, moved))
    run = support.train(support.tiny_recipe(tmp_path, moved, "checkpoint.allow_changes=[data]"))
    assert support.values_of(run, "tokens")[2] == sum(len(row["input_ids"]) for row in rows[:7])


def test_lora_stores_only_the_adapter_and_knows_its_base(tmp_path):
    source = oracles.save_tiny(tmp_path / "model")
    run = support.train(oracles.from_source(tmp_path, source, *LORA, STOP))
    assert all(".lora_" in name for name in support.stored(run, 2))
    moved = source.rename(tmp_path / "moved")
    support.train(oracles.from_source(tmp_path, moved, *LORA))
    weights = safetensors.torch.load((moved / "model.safetensors").read_bytes())
    weights["model.norm.weight"][0] += 1
    safetensors.torch.save_file(weights, moved / "model.safetensors", {"format": "pt"})
    with pytest.raises(api.UserError, match="not those that it was trained on"):
        support.train(oracles.from_source(tmp_path, moved, *LORA, "train.steps=4"))


def test_what_is_kept(tmp_path):
    settings = (
        *("train.steps=8", "train.eval_every=1", "checkpoint={every: 1, keep: 2}"),
        *("optimizer.lr=0.05", f"data.eval={tmp_path / 'eval.jsonl'}"),
    )
    run = support.train(support.tiny_recipe(tmp_path, *settings))
    best, loss = min(support.metrics(run, "eval_loss")[1:], key=lambda pair: pair[1])
    assert best < 7
    assert _steps(run) == [f"step-{best}", "step-7", "step-8"]
    assert evaluate(run / f"checkpoints/step-{best}") == {
        "step": best,
        "eval_loss": pytest.approx(loss),
    }


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("checkpoint.every_minutes=1e-9", [1, 2, 3]), ("callbacks.scripted.save_at=1", [1, 3])],
)
def test_saves_by_the_clock_and_on_request(tmp_path, setting, expected):
    run = support.train(support.tiny_recipe(tmp_path, "checkpoint.every=null", setting))
    assert _steps(run) == [f"step-{step}" for step in expected]


def _flip_a_byte(folder):
    content = bytearray((folder / "rank-0.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "rank-0.safetensors").write_bytes(content)


def _edit_manifest(folder, old, new):
    text = (folder / manifest.NAME).read_text()
    assert old in text
    (folder / manifest.NAME).write_text(text.replace(old, new))


def _forge_manifest(folder, old, new):
    """An edit whose author also knows how to mend the checksum."""
    _edit_manifest(folder, old, new)
    whole = json.loads((folder / manifest.NAME).read_text())
    body = {key: whole[key] for key in ("state", "files", "tensors")}
    (folder / manifest.NAME).write_text(json.dumps(whole | {"xxh3": manifest.checksum(body)}))


def _link_outside(folder):
    outside = shutil.move(folder / "rank-0.safetensors", folder.parent.parent / "outside")
    (folder / "rank-0.safetensors").symlink_to(outside)


DAMAGE = {
    "checksum": _flip_a_byte,
    "has 3 bytes": lambda folder: (folder / "rank-0.safetensors").write_text("abc"),
    "safetensors is missing": lambda folder: (folder / "rank-0.safetensors").unlink(),
    "json is missing": lambda folder: (folder / manifest.NAME).unlink(),
    "json does not match": lambda folder: _edit_manifest(folder, '"position":21', '"position":20'),
    "is not JSON": lambda folder: (folder / manifest.NAME).write_bytes(
        pickle.dumps(probes.Bomb(folder.parent.parent / "exploded"))
    ),
    "not a meshloom manifest": lambda folder: (folder / manifest.NAME).write_text("[]"),
    "should match pattern": lambda folder: _forge_manifest(
        folder, '"rank-0.', '"../step-2/rank-0.'
    ),
    "do not cover": lambda folder: _forge_manifest(folder, '"shape":[32]', '"shape":[33]'),
    "outside the tensor": lambda folder: _forge_manifest(folder, '"start":[0]', '"start":[1]'),
    "outside its file": lambda folder: _forge_manifest(folder, '"offset":', '"offset":9999'),
    "links outside": _link_outside,
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return support.train(support.tiny_recipe(folder, "checkpoint.every=1"))


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, finished, caplog, fault):
    run = shutil.copytree(finished, tmp_path / "run")
    DAMAGE[fault](run / "checkpoints/step-3")
    assert [fault in (found or "") for found in verify_checkpoints(run).values()] == [
        True,
        False,
        False,
    ]
    support.train(support.tiny_recipe(tmp_path))
    assert fault in caplog.text
    assert "Falling back to step 2" in caplog.text
    _assert_identical_runs(run, finished, step=3)
    assert "damaged-step-3" in _steps(run)
    assert not (run / "exploded").exists()


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(tmp_path):
    run = support.train(support.tiny_recipe(tmp_path))
    _flip_a_byte(run / "checkpoints/step-3")
    with pytest.raises(api.UserError, match="No whole checkpoint is left"):
        support.train(support.tiny_recipe(tmp_path))
    assert (_steps(run), len(support.metrics(run))) == (["step-3"], 3)


@pytest.mark.parametrize("file", ["checkpoints/step-3/checkpoint.json", "run.json"])
def test_a_newer_format_is_refused_and_is_no_damage(tmp_path, finished, file):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / file).write_text(json.dumps(json.loads((run / file).read_text()) | {"version": 2}))
    with pytest.raises(api.UserError, match=r"format version 2.*Upgrade"):
        support.train(support.tiny_recipe(tmp_path))


def test_the_tensor_files_are_plain_safetensors(finished):
    tensors = safetensors.torch.load_file(finished / "checkpoints/step-3/rank-0.safetensors")
    assert tensors["model/lm_head.weight@0,0"].equal(support.stored(finished, 3)["lm_head.weight"])
    assert inspect_checkpoint(finished)["tensors"]["model/lm_head.weight"]["shape"] == [263, 32]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, finished, monkeypatch):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    run = shutil.copytree(finished, tmp_path / "run")
    write = LocalStorage.write

    def onto_a_full_device(storage, checkpoint, name, chunks):
        (folder := run / f"checkpoints/.{checkpoint}.partial").mkdir(exist_ok=True)
        (folder / name).symlink_to("/dev/full")
        write(storage, checkpoint, name, chunks)

    monkeypatch.setattr(LocalStorage, "write", onto_a_full_device)
    with pytest.raises(api.RunError, match=r"step-4: No space left on device") as failure:
        support.train(
            support.tiny_recipe(tmp_path, "train.steps=9", "checkpoint={every: 1, keep: 1}")
        )
    assert failure.value.__cause__.errno == errno.ENOSPC
    assert _steps(run) == ["step-1", "step-2", "step-3"]
    assert not any(verify_checkpoints(run).values())


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_and_stops(tmp_path, name):
    script = f"callbacks.scripted={{signal_at: 2, signal: {name}}}"
    result = train(support.tiny_recipe(tmp_path, script))
    assert (result.step, result.signal) == (2, signal.Signals[name])
    assert _steps(result.folder) == ["step-2"]
    assert not (result.folder / "export").exists()


def test_two_jobs_cannot_write_one_folder(tmp_path):
    recipe = support.tiny_recipe(tmp_path)
    with (
        filelock.FileLock(tmp_path / "run/.lock"),
        pytest.raises(api.UserError, match="Another job is writing"),
    ):
        support.train(recipe)


def test_a_folder_with_the_users_own_files_is_not_overwritten(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"mine": 1}))
    with pytest.raises(api.UserError, match=r"would overwrite its recipe\.yaml"):
        support.train(support.tiny_recipe(tmp_path, f"output={tmp_path}"))


def test_a_run_is_never_started_over_or_cut_back_silently(tmp_path):
    url = f"checkpoint.url={tmp_path / 'elsewhere'}"
    run = support.train(support.tiny_recipe(tmp_path, url))
    other = f"output={tmp_path / 'other'}"
    for overrides, message in [
        ((), "was started with checkpoint.url="),
        ((url, "train.steps=2"), "is at step 3, past train.steps=2"),
        ((url, other), "holds the checkpoints of the run"),
    ]:
        with pytest.raises(api.UserError, match=message):
            support.train(support.tiny_recipe(tmp_path, *overrides))
    taken = support.tiny_recipe(tmp_path, url, other, "checkpoint.allow_changes=[output]")
    assert (support.train(taken) / "export").is_dir()
    shutil.rmtree(tmp_path / "elsewhere")
    with pytest.raises(api.UserError, match="its checkpoints are gone"):
        support.train(support.tiny_recipe(tmp_path, url))
    assert len(support.metrics(run)) == 3


def test_a_source_whose_config_has_changed_is_refused(tmp_path):
    source = oracles.save_tiny(tmp_path / "model")
    support.train(oracles.from_source(tmp_path, source, STOP))
    oracles.save_tiny(source, rms_norm_eps=0.5)
    with pytest.raises(api.UserError, match=r"rms_norm_eps: 1e-06 -> 0\.5"):
        support.train(oracles.from_source(tmp_path, source))


def test_the_best_step_is_chosen_again_for_another_evaluation_set(tmp_path):
    settings = "optimizer.lr=0.02", "checkpoint.keep=1", "train.batch_size=23"
    support.train(support.tiny_recipe(tmp_path, *settings, f"data.eval={tmp_path / 'train.jsonl'}"))
    harder = f"data.eval={tmp_path / 'eval.jsonl'}", "train.steps=4"
    run = support.train(support.tiny_recipe(tmp_path, *settings, *harder))
    *_, before, after = support.values_of(run, "eval_loss")
    assert (after > before, _steps(run)) == (True, ["step-3", "step-4"])
    state = json.loads((run / "checkpoints/step-4/checkpoint.json").read_text())["state"]
    assert state["progress"]["best_step"] == 4


def test_files_that_other_hosts_wrote_elsewhere_are_not_committed(tmp_path):
    storage = LocalStorage(tmp_path)
    storage.write("step-1", "rank-0.safetensors", [b"here"])
    with pytest.raises(OSError, match=r"cannot see rank-1\.safetensors"):
        storage.commit("step-1", b"{}", ["rank-0.safetensors", "rank-1.safetensors"])
    assert not storage.committed()


@pytest.mark.parametrize("state", [{"best": float("inf")}, {"by step": {1: 2}}])
def test_callback_state_that_json_would_change_is_refused(tmp_path, monkeypatch, state):
    monkeypatch.setattr(api.Listener, "state_dict", lambda self: state)
    with pytest.raises(api.RunError, match="callback progress would not come back"):
        support.train(support.tiny_recipe(tmp_path))


def test_an_unfinished_run_whose_checkpoints_are_out_of_sight_does_not_start_over(tmp_path):
    url = f"checkpoint.url={tmp_path / 'scratch'}"
    support.train(support.tiny_recipe(tmp_path, "train.steps=1"))
    shutil.copytree(tmp_path / "run/checkpoints", tmp_path / "scratch")
    run = train(support.tiny_recipe(tmp_path, url, "callbacks.scripted.signal_at=2")).folder
    with pytest.raises(api.UserError, match="url=None has only step 1"):
        support.train(support.tiny_recipe(tmp_path))
    (tmp_path / "scratch").rename(tmp_path / "unmounted")
    with pytest.raises(api.UserError, match=r"reached step 2.*gone from .*scratch"):
        support.train(support.tiny_recipe(tmp_path, url))
    assert len(support.metrics(run)) == 2


def test_a_failure_waits_for_the_save_that_is_under_way(tmp_path, monkeypatch):
    commit = LocalStorage.commit

    def fail(self, run):
        if run.step == 2:
            raise api.RunError("a callback's bug")

    monkeypatch.setattr(LocalStorage, "commit", lambda *given: time.sleep(0.3) or commit(*given))
    monkeypatch.setattr(api.Listener, "on_step", fail)
    settings = "checkpoint.every=1", "callbacks.progress.enable=false"
    with pytest.raises(api.RunError, match="bug"):
        support.train(support.tiny_recipe(tmp_path, *settings))
    assert _steps(tmp_path / "run") == ["step-1"]


def test_a_run_that_is_ended_where_it_was_interrupted_is_evaluated(tmp_path):
    evaluating = f"data.eval={tmp_path / 'eval.jsonl'}"
    train(support.tiny_recipe(tmp_path, evaluating, "callbacks.scripted.signal_at=2"))
    run = support.train(support.tiny_recipe(tmp_path, evaluating, "train.steps=2"))
    assert [step for step, _ in support.metrics(run, "eval_loss")] == [0, 2]


def test_evaluating_on_rows_that_were_not_held_out_is_refused(tmp_path, caplog):
    run = support.train(support.tiny_recipe(tmp_path, "data.eval=0.2", "train.steps=1"))
    evaluate(run)
    evaluate(run, [f"data.eval={tmp_path / 'eval.jsonl'}"])
    assert "held out" not in caplog.text
    with pytest.raises(api.UserError, match="may have been trained on these rows"):
        evaluate(run, ["data.eval=0.5"])


def test_a_finished_adapter_finds_a_base_that_has_moved(tmp_path, finished, caplog):
    source = shutil.copytree(finished / "export", tmp_path / "model")
    settings = f"model={{source: {source}}}", f"data.eval={tmp_path / 'eval.jsonl'}", *LORA
    run = support.train(support.tiny_recipe(tmp_path, *settings))
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(api.UserError, match=r"set model\.source in .*recipe\.yaml"):
        evaluate(run)
    assert evaluate(run, [f"model.source={moved}"])["step"] == 3
    recipe = run / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace(str(source), str(moved)))
    loss = evaluate(run / "checkpoints/step-3")["eval_loss"]
    assert loss == pytest.approx(support.values_of(run, "eval_loss")[-1])
    config = json.loads((export(run, dtype="bfloat16") / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(moved)
    assert "An adapter is always float32" in caplog.text


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.distributed)])
def test_a_whole_model_is_evaluated_without_its_source(tmp_path, finished, nproc):
    source = shutil.copytree(finished / "export", tmp_path / "model")
    settings = f"model={{source: {source}}}", f"data.eval={tmp_path / 'eval.jsonl'}"
    run = support.train(support.tiny_recipe(tmp_path, *settings, "train.steps=1"))
    shutil.rmtree(source)
    if nproc > 1:
        launcher.preload(support.PRELOAD)
    loss = evaluate(run, nproc=nproc)["eval_loss"]
    assert loss == pytest.approx(support.values_of(run, "eval_loss")[-1])


def test_an_automatic_interval_saves_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("meshloom.core.training.save_timing._FIRST_SECONDS", 0)
    recipe = support.tiny_recipe(tmp_path, "checkpoint.every=auto", "train.steps=4")
    run = support.train(recipe)
    # The first save follows three steps. The next is minutes away, so only the last step follows.
    assert sorted(one.name for one in (run / "checkpoints").iterdir()) == ["step-3", "step-4"]
    support.train(recipe.with_values({"train.steps": 5, "checkpoint.every": 100}))
    assert [step for step, _ in support.metrics(run)] == [1, 2, 3, 4, 5]
