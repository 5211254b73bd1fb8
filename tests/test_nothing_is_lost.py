"""meshloom deletes or replaces only what it wrote for this run, and nothing that a run needs."""

import json
import os
import random
import shutil
import stat
import sys
import threading

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import on_ranks
import support
from meshloom.core import api, convert_checkpoint, export, load_recipe, parse_recipe
from meshloom.core.checkpoint import own_files, ownership
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.distributed import launcher
from meshloom.core.recipe.loading import with_overrides
from meshloom.core.setup import inference, pins

QUIET = "callbacks.progress.enable=false"
IDS = torch.arange(1, 9)[None]


def _train(folder, name, *keys):
    every = "checkpoint={every: 1, keep: 1}", "optimizer.lr=0.01"
    return support.train(
        support.tiny_recipe(folder, QUIET, *every, f"output={folder / name}", *keys)
    )


def _on(folder, name, source, *keys):
    """A run that starts from another's weights."""
    values = support.tiny_values(folder, QUIET, "optimizer.lr=0.01", f"output={folder / name}")
    values["model"] = {"source": str(source)}
    return support.train(parse_recipe(with_overrides(values, keys)))


def _logits(source):
    return inference.load_source(str(source), exact=True).logits(IDS)


def _steps(place):
    return sorted(int(path.name[5:]) for path in place.glob("step-*"))


def _contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _truncate(checkpoint):
    (checkpoint / "rank-0.safetensors").write_bytes(b"cut")


def test_an_export_keeps_the_users_files(tmp_path, caplog):
    run = _train(tmp_path, "run", *support.LORA)
    export(run, merge=True)
    mine = [run / "export/notes.txt", run / "export-merged/gguf/q8.gguf", run / "tokenizer/x.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text(path.name)
    (run / "export/link").symlink_to(tmp_path)
    (run / "export/README.md").write_text("my card")
    (run / "export-merged/model.safetensors.index.json").write_text("of other shards")
    _train(tmp_path, "run", *support.LORA, "train.steps=4")
    export(run)
    export(run, merge=True)
    assert [path.read_text() for path in mine] == [path.name for path in mine]
    assert not list(run.glob("[ce]*/**/x.txt"))
    assert (run / "export/link").resolve() == tmp_path
    assert [path.read_text() for path in run.glob("export/README.md.*")] == ["my card"]
    assert "is kept as README.md.kept-1" in caplog.text
    assert "| Steps | 4 |" in (run / "export/README.md").read_text()
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "export-merged")
    torch.testing.assert_close(model(IDS).logits, _logits(run))


def test_an_export_drops_its_own_old_shards_even_without_their_record(tmp_path):
    run = _train(tmp_path, "run")
    for has_record in (True, False):
        export(run, shard_size="20KB")
        if not has_record:  # as release 1 left it
            (run / ".export.files").unlink()
        export(run)
        assert [path.name for path in run.glob("export/model*")] == ["model.safetensors"]


def test_a_replacement_that_was_killed_loses_nothing(tmp_path, monkeypatch):
    def write(text):
        with own_files.replacing_own(tmp_path / "export") as folder:
            (folder / "ours").write_text(text)

    write("one")
    (tmp_path / "export/theirs").write_text("mine")
    monkeypatch.setattr(own_files, "_move_users_files", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        write("two")
    monkeypatch.undo()
    write("three")
    found = {path.name: path.read_text() for path in (tmp_path / "export").iterdir()}
    assert found == {"ours": "three", "theirs": "mine"}


def test_exported_files_are_as_readable_as_any_other(tmp_path):
    before = os.umask(0o027)
    try:
        run = _train(tmp_path, "run")
        folders = (
            export(run, tmp_path / "a"),
            convert_checkpoint(run, tmp_path / "b"),
            run / "export",
        )
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for f in folders for path in f.iterdir()} == {0o640}


def test_pruning_spares_a_checkpoint_with_the_users_files(tmp_path):
    run = _train(tmp_path, "run")
    (run / "checkpoints/step-3/scores.txt").write_text("mine")
    (run / "checkpoints/step-1").mkdir()
    (run / "checkpoints/step-1/model.pt").write_text("another tool's")
    _train(tmp_path, "run", "train.steps=5")
    assert _steps(run / "checkpoints") == [1, 3, 5]


def test_a_run_without_a_checkpoint_is_kept_when_another_takes_its_folder(tmp_path):
    run = _train(tmp_path, "run")
    shutil.rmtree(run / "checkpoints")
    RunFolder(run).note(saved_step=0, exported_step=0)
    earlier = {(run / name).read_bytes() for name in ("recipe.yaml", "metrics.jsonl")}
    _train(tmp_path, "run", "optimizer.lr=0.02")
    assert earlier <= _contents(run)


def test_an_edited_recipe_is_kept(tmp_path):
    run = _train(tmp_path, "run")
    edited = (run / "recipe.yaml").read_text() + "# lr 0.01 was the best\n"
    (run / "recipe.yaml").write_text(edited)
    support.train(load_recipe([run / "recipe.yaml", "train.steps=4"]))
    assert (run / "recipe.yaml.kept-1").read_text() == edited


@pytest.mark.parametrize(
    "part",
    [
        "export",
        "checkpoints/step-3",
        *(
            pytest.param(part, marks=pytest.mark.exhaustive)
            for part in ("", "export/model.safetensors")
        ),
    ],
)
def test_an_adapter_outlives_the_run_that_it_started_from(part, tmp_path, monkeypatch):
    monkeypatch.setattr(pins, "_PART_BYTES", 1000)  # so that weights are linked
    source = _train(tmp_path, "a") / part
    run = _on(tmp_path, "l", source, *support.LORA)
    before = _logits(run)
    _train(tmp_path, "a", "train.steps=5")
    assert torch.equal(_logits(run), before)
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(run / "export")
    torch.testing.assert_close(exported(IDS).logits, before)
    _on(tmp_path, "l", source, *support.LORA, "train.steps=4")
    shutil.rmtree(tmp_path / "a")
    moved = run.rename(tmp_path / "moved")
    assert len(support.values_of(moved)) == 4
    assert not torch.equal(_logits(moved), before)


def test_a_teacher_and_a_pruned_source_outlive_their_run_without_an_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent = _train(tmp_path, "a")
    keys = f"objective={{type: distillation, teacher: {parent / 'export'}}}", "output=auto"
    keys += ("lr_schedule.decay_steps=4",)
    source = parent / "checkpoints/step-3"
    unbroken = _on(tmp_path, "", source, *keys, "train.steps=4", "output=unbroken")
    run = _on(tmp_path, "", source, *keys, "train.steps=2")
    _train(tmp_path, "a", "train.steps=5")
    assert not source.exists()
    assert _on(tmp_path, "", source, *keys, "train.steps=4") == run
    assert support.values_of(run) == support.values_of(unbroken)


def test_a_full_run_resumes_only_on_the_source_that_it_started_from(tmp_path):
    source = export(_train(tmp_path, "a"), tmp_path / "first")
    other = export(_train(tmp_path, "a", "train.steps=4"), tmp_path / "other")
    _on(tmp_path, "run", source)
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(api.UserError, match=r"weights of .*other are not those"):
        _on(tmp_path, "run", other, "train.steps=4")
    assert len(support.values_of(_on(tmp_path, "run", moved, "train.steps=4"))) == 4


def test_of_two_runs_that_start_together_on_one_url_one_is_refused(tmp_path, monkeypatch):
    url, both, outcomes = tmp_path / "store", threading.Barrier(2, timeout=60), {}
    claim, trains = ownership.claim, threading.Lock()

    def claim_together(*arguments):
        trains.release()
        both.wait()
        try:
            claim(*arguments)
        finally:
            both.wait()
            trains.acquire()

    def start(name):
        with trains:  # one process has one random state and one logger
            try:
                outcomes[name] = _train(tmp_path, name, f"checkpoint.url={url}")
            except api.UserError as error:
                outcomes[name] = str(error)

    monkeypatch.setattr(ownership, "claim", claim_together)
    threads = [threading.Thread(target=start, args=[name]) for name in "ab"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    refusal, run = sorted(outcomes.values(), key=lambda outcome: not isinstance(outcome, str))
    assert f"holds the checkpoints of the run {run}" in refusal
    assert torch.equal(_logits(run), _logits(run / "export"))


def test_a_claim_that_is_still_being_written_is_waited_for(tmp_path, monkeypatch):
    (url := tmp_path / "store").mkdir()
    (owner := url / ownership.OWNER).touch()
    winner = json.dumps({"folder": str(tmp_path / "winner"), "recipe": "runs/winner"})
    monkeypatch.setattr(ownership.time, "sleep", lambda seconds: owner.write_text(winner))
    recipe = support.tiny_recipe(tmp_path, f"checkpoint.url={url}")
    with pytest.raises(api.UserError, match=r"checkpoints of the run .*winner"):
        ownership.claim(recipe, RunFolder(tmp_path / "run"), None)
    assert owner.read_text() == winner


def test_a_copied_run_continues_by_itself(tmp_path):
    run = _train(tmp_path, "run")
    copy, before = shutil.copytree(run, tmp_path / "copy"), _contents(run)
    assert support.train(load_recipe([copy / "recipe.yaml", "train.steps=5"])) == copy
    assert (_contents(run), _steps(copy / "checkpoints")) == (before, [5])
    moved = copy.rename(tmp_path / "moved")
    assert support.train(load_recipe([moved / "recipe.yaml", "train.steps=6"])) == moved


def test_a_copy_never_touches_the_originals_url_unless_it_takes_over(tmp_path):
    url = tmp_path / "store"
    run = _train(tmp_path, "run", f"checkpoint.url={url}")
    copy = shutil.copytree(run, tmp_path / "copy")

    def go_on(folder, *keys):
        return support.train(load_recipe([folder / "recipe.yaml", "train.steps=5", *keys]))

    with pytest.raises(api.UserError, match=f"holds the checkpoints of the run {run}"):
        go_on(copy)
    branch, allowed = shutil.copytree(url, tmp_path / "branch"), "checkpoint.allow_changes=[output]"
    go_on(shutil.copytree(copy, tmp_path / "third"), f"checkpoint.url={branch}", allowed)
    assert (_steps(url), _steps(branch)) == ([3], [5])
    go_on(copy, allowed)
    with pytest.raises(api.UserError, match=f"now holds the checkpoints of the run {copy}"):
        export(run)
    with pytest.raises(api.RunError, match="has taken over"):
        ownership.check_still_owner(RunFolder(run), str(url))


def test_an_older_step_never_replaces_the_last_copy_of_a_newer_one(tmp_path):
    run = _train(tmp_path, "run", "checkpoint.keep=3")
    good = (run / "export/model.safetensors").read_bytes()
    _truncate(run / "checkpoints/step-3")
    with pytest.raises(api.UserError, match=r"step 3 is damaged.*--output"):
        export(run)
    assert (export(run, tmp_path / "older") / "model.safetensors").read_bytes() != good
    _train(tmp_path, "run", "train.steps=2")
    assert (run / "export.kept-1/model.safetensors").read_bytes() == good


def test_early_stopping_keeps_and_exports_the_step_that_it_calls_best(tmp_path):
    keys = f"data.eval={tmp_path / 'eval.jsonl'}", "train.eval_every=1", "train.steps=12"
    keys += "callbacks.exact_match={}", "checkpoint.keep_best=false", "optimizer.lr=0.003"
    stop = "callbacks.early_stopping={metric: token_accuracy, mode: max, patience: 6}"
    rows = [{"input_ids": [n % 5 + 1] * 9} for n in range(20)]
    for name in ("train", "eval"):
        support.write_rows(tmp_path / f"{name}.jsonl", rows)
    run = _train(tmp_path, "run", *keys, stop, "train.steps=40")
    scores = support.metrics(run, "token_accuracy")
    best, last = max(scores, key=lambda pair: pair[1])[0], scores[-1][0]
    assert 0 < best < last < 40
    assert _steps(run / "checkpoints") == [best, last]
    weights = load_file(run / "export/model.safetensors")
    torch.testing.assert_close(weights, support.stored(run, best), rtol=0, atol=0)
    assert torch.equal(_logits(run), _logits(export(run)))
    assert torch.equal(_logits(run), _logits(run / f"checkpoints/step-{best}"))
    _truncate(run / f"checkpoints/step-{best}")
    with pytest.raises(api.UserError, match="best step, so export/ is left as it was"):
        _train(tmp_path, "run", *keys, stop, "train.steps=40")
    assert export(run, tmp_path / "last").is_dir()


def test_the_best_step_of_an_earlier_evaluation_set_is_kept(tmp_path):
    run = _train(tmp_path, "run", f"data.eval={tmp_path / 'eval.jsonl'}", "train.eval_every=1")
    best = min(support.metrics(run, "eval_loss")[1:], key=lambda pair: pair[1])[0]
    other = support.write_rows(tmp_path / "other.jsonl", support.token_rows(5, seed=7))
    _train(tmp_path, "run", f"data.eval={other}", "train.eval_every=1", "train.steps=6")
    assert best in _steps(run / "checkpoints")


@pytest.mark.distributed
def test_hosts_without_a_shared_folder_are_refused_before_they_train(tmp_path):
    launcher.preload(support.PRELOAD)
    recipe = support.tiny_recipe(tmp_path, QUIET)
    with pytest.raises(api.UserError, match="hosts do not share"):
        launcher.run_ranks(2, on_ranks.train_as_a_host_of_its_own, recipe)
    assert not list(tmp_path.glob("run-*/metrics.jsonl"))
    shared = support.tiny_recipe(tmp_path, QUIET, f"checkpoint.url={tmp_path / 'store'}")
    launcher.run_ranks(2, on_ranks.train_as_a_host_of_its_own, shared)
    assert (tmp_path / "run-0/export/model.safetensors").is_file()


class _World:
    """A few related runs, with what each should answer and the user's files among them."""

    def __init__(self, folder, rng):
        self.folder, self.rng, self.foreign, self.answers = folder, rng, set(), {}
        self.recipes = {}
        self._finished(_train(folder, "0", "train.steps=1"), _starter(_train))

    def _finished(self, run, again):
        self.recipes[run], self.answers[run] = again, _logits(run)

    def _pick(self):
        return self.rng.choice(sorted(self.answers))

    def _name(self):
        return str(len(self.answers))

    def derive(self):
        parent = self._pick()
        part = self.rng.choice([parent, parent / "export", max(parent.glob("checkpoints/step-?"))])
        keys = "checkpoint={every: 1, keep: 1}", *(support.LORA if self.rng.random() < 0.7 else ())
        again = _starter(_on, part, *keys)
        self._finished(again(self.folder, self._name(), "train.steps=1"), again)

    def go_on(self):
        run = self._pick()
        steps = f"train.steps={min(len(support.values_of(run)) + 1, 9)}"
        if self.rng.random() < 0.5:
            found = support.train(load_recipe([run / "recipe.yaml", steps]))
        else:
            found = self.recipes[run](self.folder, run.name, steps)
        assert found == run
        self._finished(run, self.recipes[run])

    def copy(self):
        run = self._pick()
        self._finished(shutil.copytree(run, self.folder / self._name()), self.recipes[run])

    def export(self):
        export(self._pick(), merge=self.rng.random() < 0.5)

    def strew(self):
        run = self._pick()
        places = [
            run,
            run / "export",
            run / "export-merged",
            run / "export/mine",
            run / "tokenizer",
        ]
        place = self.rng.choice([*places, *sorted(run.glob("checkpoints/step-*"))])
        place.mkdir(exist_ok=True)
        if not (path := place / self.rng.choice(["notes.txt", "q4.gguf", "eval.json"])).exists():
            path.write_text(str(path))
            self.foreign.add(path)

    def check(self):
        assert [path for path in self.foreign if path.read_text() != str(path)] == []
        for run, expected in self.answers.items():
            assert torch.equal(_logits(run), expected)
            torch.testing.assert_close(_logits(run / "export"), expected, rtol=1e-4, atol=1e-5)


def _starter(start, *fixed):
    return lambda folder, name, *keys: start(folder, name, *fixed, *keys)


@pytest.mark.parametrize(
    "seed", [s if s < 1 else pytest.param(s, marks=pytest.mark.exhaustive) for s in range(12)]
)
def test_random_commands_lose_no_file_and_change_no_other_runs_answers(seed, tmp_path):
    world = _World(tmp_path, rng := random.Random(seed))
    moves = [world.derive, world.go_on, world.go_on, world.copy, world.export]
    for move in [world.derive, *rng.choices(moves, k=9)]:
        world.strew()
        world.strew()
        move()
    world.check()
    assert len({json.dumps(answer.tolist()) for answer in world.answers.values()}) > 1
