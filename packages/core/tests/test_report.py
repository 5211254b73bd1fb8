"""`meshloom report`, on run folders that the tests write."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import yaml

from meshloom.core import api, cli, report

HOSTILE = "</td></style><script>alert(1)</script><img src='http://x/y'>\"&amp;"
PLAN = {"step_time_s": 0.25, "peak_memory_mb": 1024, "devices": 2, "summary": "dp_shard=2"}


class Page(HTMLParser):
    """The tags and attributes, the table rows, and each chart's paths and labels."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.rows, self.charts, self.text = set(), set(), [], {}, ""
        self._in_cell, self._last, self._chart = False, None, None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= dict(attrs).keys()
        self._last = tag, dict(attrs)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True
        elif tag == "path":
            numbers = [int(n) for n in re.findall(r"\d+", dict(attrs)["d"])]
            self._chart.setdefault(dict(attrs)["class"], []).append(numbers)

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data
        elif self._last and self._last[0] == "figcaption":
            self._chart = self.charts[data] = {}
        elif self._last and self._last[1].get("class") == "y":
            self._chart.setdefault("ticks", []).append(data)

    def __getitem__(self, name):
        return next(row[1:] for row in self.rows if row[0] == name)


def step(n, **values):
    usual = {"loss": 4 - n, "lr": 1e-4, "tokens": 100, "step_time_s": 0.5, "peak_memory_mb": 1536}
    return {"step": n, **usual, **values}


def write_run(folder, lines, recipe=None, **facts):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": "meshloom-run", "version": 1, **facts}))
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe or {"model": {"source": "m"}}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def test_a_run_has_its_figures_curves_samples_and_plan(tmp_path):
    def evaluation(n, loss, reply):
        samples = [{"prompt": f"Hi {other}", "reply": reply} for other in range(9)]
        return {"step": n, "eval_loss": loss, "samples": samples}

    lines = [evaluation(0, 3, ""), step(1), step(2), evaluation(2, 1.5, "x" * 5000), step(3)]
    places = {"too_long": [{"file": "a.csv", "line": 7}]}
    data = {"rows": 12000, "dropped": {"too_long": 1}, "places": places, "columns": ["text: t"]}
    lines.append(evaluation(3, 2, "Hello") | {"exact_match": 0.25})
    run = write_run(tmp_path / "run", lines, predicted=PLAN, data=data, exported_step=3)
    (run / "spikes.jsonl").write_text('{"step": 2, "loss": 9, "usual": 2, "rows": ["a.csv:4"]}\n')
    assert report(run) == run / "report.html"
    page = Page(run / "report.html")
    for row in (
        ["Progress", "Ended at step 3"],
        ["Best evaluation loss", "1.5 at step 2"],
        ["Exact match", "0.25"],
        ["Tokens per second", "200"],
        ["Step time, measured", "0.5 s (2 times the plan)"],
        ["Peak memory, measured", "1.5 GiB (1.5 times the plan)"],
        ["Rows", "12,000"],
        ["Dropped: too long", "1"],
        ["Too long: first rows", "a.csv:7"],
        ["Step 0", "(empty)"],
        ["Step 3", "Hello"],
        ["Step 2", "9, against a recent 2\na.csv:4"],
    ):
        assert row in page.rows
    assert "only in metrics.jsonl: 1." in page.text
    assert "[3,800 more characters]" in page["Step 2"][0]
    assert page.charts["Loss"]["ticks"] == ["1", "1.5", "2", "2.5", "3"]
    assert page.charts["Loss"]["line"] == [[333, 0, 667, 500, 1000, 1000]]
    assert {"Learning rate", "Step time (s)", "Peak memory (MiB)"} <= page.charts.keys()


def test_runs_stand_side_by_side(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, lr in (("a", 1), ("b", 2)):
        recipe = {"optimizer": {"lr": lr}, "train": {"seed": 0}}
        samples = {"step": 0, "samples": [{"prompt": "Who?", "reply": name}]}
        lines = [samples, *map(step, range(1, lr + 1))]
        write_run(tmp_path / name / "run", lines, recipe, last_step=9)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["report", "a/run", "b/run", "b/../a/run"])
    assert capsys.readouterr().out == "report.html\n"
    page = Page(tmp_path / "report.html")
    assert (page[""], page["Last loss"]) == (["a/run", "b/run"], ["3", "2"])
    assert (page["Prompt"], page["Step 0"]) == (["Who?"], ["a", "b"])
    assert page["Progress"][1].startswith("At step 2 of 9")
    assert len(page.charts["Loss"]["line"]) == 2
    names = [row[0] for row in page.rows]
    assert (names.count("optimizer.lr"), names.count("train.seed")) == (2, 1)


def test_text_stays_text_and_nothing_is_fetched(tmp_path):
    sample = dict.fromkeys(("row", "prompt", "expected"), HOSTILE) | {"reply": "\x1b\ud800\u202e"}
    lines = [step(1, **{HOSTILE: 1}), {"step": 1, "samples": [sample]}]
    recipe = {HOSTILE: HOSTILE, "data": {"train": "https://me:secret@host/a.csv?token=secret"}}
    facts = {"data": {HOSTILE: HOSTILE}, "predicted": {"summary": HOSTILE}}
    page = Page(report(write_run(tmp_path / '<b>"x', lines, recipe, **facts)))
    assert page["Prompt"] == page[HOSTILE] == page["Layout"] == [HOSTILE]
    assert page["Step 1"] == [r"\x1b\ud800\u202e"]
    assert page["Training data"] == ["https://host/a.csv"]
    assert not page.tags & {"script", "img", "b", "link", "a"}
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"secret|url\(|@import", page.text)


def test_a_long_run_stays_small_and_keeps_its_spike(tmp_path):
    lines = ({"step": n, "loss": 2 + (n == 54321) - n / 1e5} for n in range(1, 100_001))
    path = report(write_run(tmp_path / "run", lines))
    chart = Page(path).charts["Loss"]
    assert path.stat().st_size < 20_000
    (outline,) = chart["range"]
    top, x = min(zip(outline[1::2], outline[::2], strict=True))
    assert abs(x - 543) <= 4
    assert top < min(chart["line"][0][1::2]) - 200


def test_a_killed_run_with_nulls_and_damage_is_shown_as_far_as_it_goes(tmp_path, caplog):
    lines = [step(1), step(2, loss=None, skipped="overflow"), step(3, loss=float("nan"), lr="x")]
    run = write_run(tmp_path / "run", lines, predicted=[1], data={"places": {"x": 1}})
    with (run / "metrics.jsonl").open("a") as file:
        file.write('[]\n\n{"step": 4, "lo')
    (run / "recipe.yaml").unlink()
    page = Page(report(run))
    assert (page["Last loss"], page["Skipped steps"]) == (["3"], ["2"])
    assert "were left out: 4." in page.text
    assert "were left out: 4." in caplog.text
    assert "Cannot read the recipe" in page.text
    (run / "metrics.jsonl").unlink()
    assert "No step has been recorded yet" in Page(report(run)).text


def test_mistakes_lose_nothing(tmp_path):
    run = write_run(tmp_path / "run", [step(1)])
    before = (run / "metrics.jsonl").read_text()
    for runs, output, message in (
        ([], None, "at least one"),
        ([tmp_path], None, "not a run folder"),
        ([run], run / "metrics.jsonl", "is not a report"),
        ([run], run, "is not a report"),
        ([run], run / "run.json/x.html", "Cannot write"),
    ):
        with pytest.raises(api.UserError, match=message):
            report(*runs, output=output)
    assert (run / "metrics.jsonl").read_text() == before
    (run / "spikes.jsonl").mkdir()
    with pytest.raises(api.UserError, match="Cannot read"):
        report(run)


def test_it_needs_no_torch(tmp_path):
    run = write_run(tmp_path / "run", [step(1)])
    code = "import sys, meshloom.core as m; m.report(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, run], check=True)


def test_rows_are_named_without_the_secrets_of_their_url(tmp_path):
    row = "https://me:secret@host/a.csv?token=secret:12"
    run = write_run(tmp_path / "run", [step(1), {"step": 1, "samples": [{"row": row}]}])
    (run / "spikes.jsonl").write_text(json.dumps({"step": 1, "loss": 3, "rows": [row]}))
    text = Page(report(run)).text
    assert (text.count("https://host/a.csv:12"), "secret" in text) == (2, False)
