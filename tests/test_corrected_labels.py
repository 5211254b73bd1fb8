"""A run of release 1 resumes on labels that were corrected since, and not on other data.

Release 1 wrote format1/corrected/run. It trained each row's first reply without its reasoning.
"""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

import support
from meshloom.core import api, load_recipe


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "format1/corrected", tmp_path / "copy")
    monkeypatch.chdir(folder)
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - 60,) * 2)
    Path("rows.jsonl").touch()  # As after a new download.


def resume(*keys):
    return support.train(load_recipe(["recipe.yaml", "train.steps=3", *keys]))


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new, 1))


def test_it_resumes_with_a_clear_word_and_only_once(caplog):
    run = resume()
    assert "the labels of its data have been corrected" in caplog.text
    assert "as many rows and tokens" in caplog.text
    assert "Resuming from step 1." in caplog.text
    state = json.loads((run / "checkpoints/step-3/checkpoint.json").read_text())["state"]
    assert state["progress"]["position"] == 4  # Of the 8 examples that the 4 rows now give.
    edit("rows.jsonl", "Q0", "Q9")
    with pytest.raises(api.UserError, match="is not that of the run"):
        resume("train.steps=4")


def test_files_that_were_not_written_to_need_no_count(caplog):
    edit("run/run.json", '"tokens": ', '"tokens": 1')  # As if a message had had a key dropped.
    os.utime("rows.jsonl", (0, 0))
    resume()
    assert "have not been written to since" in caplog.text


def test_an_edited_file_is_refused_and_the_advice_works():
    edit("rows.jsonl", "More", "Much more")
    with pytest.raises(api.UserError, match=r"may not be that.*allow_changes=\[data.train\]"):
        resume()
    assert support.values_of(resume("checkpoint.allow_changes=[data.train]"))[2]


@pytest.mark.parametrize("change", ["row", "template", "data.shuffle=false", "data.eval=0.3"])
def test_other_changes_are_refused(change):
    if change == "row":
        edit("rows.jsonl", "\n", "\n" + Path("rows.jsonl").read_text())
    if change == "template":
        edit("template.jinja", "<close>", "<final>")
    with pytest.raises(api.UserError, match="is not that of the run"):
        resume(*[change] * ("=" in change))


def test_data_that_no_correction_touches_is_compared_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format1", tmp_path / "ids"))
    rows = Path("train.jsonl").read_text().splitlines(keepends=True)
    Path("train.jsonl").write_text("".join(reversed(rows)))
    with pytest.raises(api.UserError, match="is not that of the run"):
        resume()
