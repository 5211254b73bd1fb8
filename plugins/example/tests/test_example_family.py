"""The example is what `meshloom plugins new` writes, and what the tutorial shows."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest

import support
from meshloom.core import api, generate, new_plugin
from meshloom.core.workflows import scaffold

ROOT = Path(__file__).parents[3]
SOURCE = ROOT / "plugins/example/src/meshloom/example"


def test_it_is_the_scaffold_under_another_name():
    files = scaffold.render("example").items()
    expected = {Path(path).name: text for path, text in files if path.startswith("src/")}
    assert {file.name: file.read_text() for file in SOURCE.glob("*.py")} == expected


def _words(code):
    return " ".join(code.split())


def test_the_tutorial_quotes_it():
    page = (ROOT / "docs/plugins/models.md").read_text()
    tutorial = page.partition("## Tutorial")[2].partition("\n## ")[0]
    source = "".join(file.read_text() for file in SOURCE.glob("*.py"))
    quoted = re.findall(r"```python\n(.*?)```", tutorial, re.DOTALL)
    assert len(quoted) >= 4
    assert [block for block in quoted if _words(block) not in _words(source)] == []


def test_it_trains_without_a_config_and_generates(tmp_path):
    keys = "model={family: example}", "model.config.tie_word_embeddings=true", "train.steps=1"
    run = support.train(support.tiny_recipe(tmp_path, *keys, family="example"))
    assert generate(run / "export", "a", max_new_tokens=3) == generate(run, "a", max_new_tokens=3)
    with pytest.raises(api.UserError, match="multiple of twice"):
        support.train(
            support.tiny_recipe(tmp_path, "model.config.hidden_size=12", family="example")
        )


def test_new_writes_a_package_whose_entry_point_is_its_family(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    status, out, err = support.command(capsys, "plugins", "new", "my-net_2")
    assert (status, out) == (0, f"{tmp_path / 'my-net_2'}\n")
    assert "meshloom plugins check my-net_2" in err
    project = tomllib.loads(Path("my-net_2/pyproject.toml").read_text())["project"]
    module, _, name = project["entry-points"]["meshloom.models"]["my-net_2"].partition(":")
    monkeypatch.syspath_prepend("my-net_2/src")
    family = getattr(__import__(module, fromlist=[name]), name)()
    assert family.configure({}, {"vocab_size": 9}, None)["model_type"] == "my-net_2"
    written = {path.name for path in Path("my-net_2").iterdir()}
    assert written == {"README.md", "pyproject.toml", "src", "tests"}


@pytest.mark.parametrize(
    "name",
    ["", "Net", "2net", "a b", "../up", "net_", "a__b", "né", "a\n", "x" * 49, "null", "llama"],
)
def test_a_bad_name_writes_nothing(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    status, out, err = support.command(capsys, "plugins", "new", name)
    assert (status, out, err.count("\n"), list(tmp_path.iterdir())) == (2, "", 1, [])


@pytest.mark.parametrize("target", [".", "mine.txt", "mine.txt/below", "nul\0"])
def test_what_exists_is_left_alone(tmp_path, target):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(api.UserError, match="--dir"):
        new_plugin("net", tmp_path / target)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("mine.txt", "mine")]


def test_a_failed_write_leaves_a_folder_that_can_be_used_again(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", full)
        with pytest.raises(api.UserError, match="No space left"):
            new_plugin("net", tmp_path)
    assert (new_plugin("net", tmp_path) / "pyproject.toml").is_file()
