"""Keys that depend on the data's size: shares of the run, counts for each epoch, caps on rows."""

import collections
import json

import pytest

import support
from meshloom.conformance.runs import metrics, write_rows
from meshloom.core import api, load_recipe
from meshloom.core.recipe.changes import default_output
from meshloom.core.recipe.sections import ScheduleSection
from meshloom.core.setup import planning
from meshloom.core.setup.auto import schedule_for
from meshloom.data.text.options import TextOptions
from meshloom.data.text.rows import Passage, Row
from meshloom.data.text.tokenize.selection import RowSelection, count_rows

_BY_EPOCH = "train.steps=null", "train.batch_size=4"  # 23 examples: 6 steps an epoch


def _train(folder, *keys):
    return support.train(support.tiny_recipe(folder, *keys))


@pytest.mark.parametrize(
    ("keys", "warmup"),
    [
        ({}, 49),
        ({"warmup_ratio": 0.1}, 100),
        ({"warmup_ratio": 0.1, "warmup_rounding": "down"}, 99),
        ({"warmup_ratio": 0.1, "max_warmup_steps": 20}, 20),
        ({"warmup_ratio": 0}, 0),
    ],
)
def test_a_share_becomes_steps(keys, warmup):
    assert schedule_for(ScheduleSection(**keys), 995)["lr_schedule.warmup_steps"] == warmup


def test_shares_and_counts_follow_the_run_through_resumes(tmp_path, caplog):
    keys = (
        *_BY_EPOCH,
        *("optimizer.lr=0.01", "lr_schedule={type: constant, warmup_ratio: 0.6}"),
        *(f"data.eval={tmp_path}/eval.jsonl", "train.evals_per_epoch=2"),
        "checkpoint={saves_per_epoch: 1.5, every: 1, keep: null, keep_best: false}",
    )

    def warmup():
        return load_recipe([run / "recipe.yaml"]).lr_schedule.warmup_steps

    run = _train(tmp_path, *keys)
    assert [lr for _, lr in metrics(run, "lr")] == pytest.approx(
        [0.0025, 0.005, 0.0075] + [0.01] * 3
    )
    support.train(load_recipe([run / "recipe.yaml", "train.epochs=2"]))
    assert warmup() == 8
    assert [step for step, _ in metrics(run, "eval_loss")] == [0, 3, 6, 9, 12]
    saved = [int(one.name.rpartition("-")[2]) for one in (run / "checkpoints").glob("step*")]
    assert sorted(saved) == [4, 6, 8, 12]
    changed = *keys, "train.epochs=2", "lr_schedule.warmup_ratio=0.25"
    with pytest.raises(api.UserError, match=r"warmup_ratio: 0\.6 -> 0\.25"):
        _train(tmp_path, *changed)
    _train(tmp_path, *changed, "checkpoint.allow_changes=[lr_schedule]")
    assert warmup() == 3
    assert "set it to auto" not in caplog.text
    _train(tmp_path, *changed, "lr_schedule.warmup_steps=1", "checkpoint.allow_changes=true")
    assert "For the 3 of lr_schedule.warmup_ratio, set it to auto" in caplog.text


def test_a_batch_in_tokens_is_settled_once(tmp_path, caplog):
    write_rows(tmp_path / "train.jsonl", [{"input_ids": [7] * n} for n in [5] * 6 + [15] * 6])
    recipe = support.tiny_recipe(tmp_path, "train.batch_tokens=31")
    assert planning.describe(recipe, read_data=True).recipe.train.batch_size == 3
    support.train(recipe)
    run = _train(tmp_path, "train.batch_tokens=31", "train.steps=4")
    assert [count for _, count in metrics(run, "tokens")] == [15, 15, 45, 45]
    assert "For the 7 of train.batch_size" in caplog.text
    with pytest.raises(api.UserError, match=r"allow_changes=\[train\.batch_tokens\]"):
        _train(tmp_path, "train.batch_tokens=60", "train.steps=5")
    stepped = f"data.train=[{{path: {tmp_path}/train.jsonl, weight_from_step: {{2: 3}}}}]"
    with pytest.raises(api.UserError, match="weight_from_step needs the batch size"):
        _train(tmp_path, "train.batch_tokens=31", stepped, f"output={tmp_path}/other")


def test_intervals_do_not_name_the_default_folder(tmp_path):
    def name(*keys):
        return default_output(support.tiny_recipe(tmp_path, *keys))

    assert name("train.evals_per_epoch=2", "checkpoint.saves_per_epoch=2") == name()
    others = "data.max_rows=3", "lr_schedule.warmup_ratio=0.1", "train.batch_tokens=9"
    assert len({name(), *map(name, others)}) == 4


@pytest.fixture
def build(tmp_path):
    """Builds the data of 50 numbered rows, which lie in two files."""
    (tmp_path / "rows").mkdir()
    for name, numbers in {"a": range(20), "b": range(20, 50)}.items():
        write_rows(tmp_path / f"rows/{name}.jsonl", [{"input_ids": [n, n]} for n in numbers])

    def built(*keys, **entry):
        source = json.dumps([{"path": str(tmp_path / "rows"), **entry}])
        recipe = support.tiny_recipe(tmp_path, f"data.train={source}", *keys)
        return recipe.data.build(recipe.data_context(show_progress=False))

    return built


def _numbers(examples):
    return [int(one.input_ids[0]) for one in examples.read(0, 0, len(examples))]


@pytest.mark.parametrize("cap", [3, 20, 21, 99, "1.5%", "5%", "7%", "45%", "100%"])
def test_a_cap_takes_the_rows_of_a_slice_in_datasets(build, cap):
    from datasets.arrow_reader import ReadInstruction

    spec = "train[:2%]" if cap == "1.5%" else f"train[:{cap}]"  # it has only whole shares
    (expected,) = ReadInstruction.from_spec(spec).to_absolute({"train": 50})
    assert _numbers(build(max_rows=cap).train) == list(range(expected.to))


def test_a_cap_is_part_of_the_data_and_spares_the_evaluation(tmp_path, build):
    data = build("data.max_rows=4", f"data.eval={tmp_path}/rows")
    assert (len(data.train), len(data.eval)) == (4, 50)
    assert build(max_rows=50).train.fingerprint == build().train.fingerprint
    assert data.train.fingerprint != build().train.fingerprint
    split = build("data.max_rows=10", "data.eval=0.2")
    assert sorted(_numbers(split.train) + _numbers(split.eval)) == list(range(10))
    with (tmp_path / "rows/b.jsonl").open("a") as file:
        file.write("not a row\n")
    assert len(build(max_rows=50).train) == 50


@pytest.mark.parametrize("cap", [0, -1, 0.2, "0%", "101%", "20", True, "0.1%"])
def test_a_cap_that_means_nothing_is_refused(build, cap):
    with pytest.raises(api.UserError, match=r"such as 20%|is no row"):
        build(max_rows=cap)


def test_token_ids_have_no_rows_to_cap(tmp_path, build):
    (tmp_path / "ids.bin").write_bytes(bytes([1, 0] * 5000))
    with pytest.raises(api.UserError, match="holds token ids"):
        build("data.token_dtype=uint16", path=str(tmp_path / "ids.bin"), max_rows=2)


def test_rows_are_drawn_from_the_whole_source(build):
    few = _numbers(build(sample_rows=30).train)
    assert len(set(few)) == len(few) == 30
    assert max(few) >= 30
    many = collections.Counter(_numbers(build(sample_rows=80).train))
    assert (len(many), many.total()) == (50, 80)
    again = _numbers(build(sample_rows=50, sample_with_replacement=True).train)
    assert len(set(again)) < len(again) == 50
    assert set(_numbers(build(max_rows=5, sample_rows=9).train)) == set(range(5))


def test_a_document_in_passages_is_one_row():
    parts = [Passage("a", last=False), Passage("b", first=False), Passage("c")]
    rows = [Row(1, part, 1) for part in parts]
    selection = RowSelection(
        TextOptions(max_rows="50%", sample_rows=2), lambda: count_rows(rows), ""
    )
    assert "".join(row.value.text for row in selection.of(rows)) == "abab"
