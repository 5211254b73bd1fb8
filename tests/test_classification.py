"""Classifiers against transformers and PEFT: loss, gradients, metrics, export and bad labels."""

import functools
import json
import shutil
from pathlib import Path

import architectures
import datasets
import peft
import pytest
import scored_rows
import torch
import transformers
import yaml
from scored_rows import ADAPTER, CLASSES, rows

import support
from meshloom.core import api, check, evaluate, export, generate, generate_file
from meshloom.core.builtin.objectives import labels
from meshloom.core.workflows.dry_run import dry_run

CLASSIFY = "objective.type=classification"
Classifier = transformers.AutoModelForSequenceClassification
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda *keys: scored_rows.base(tmp_path_factory.mktemp("base"), *keys))


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, source):
    def make(data, *keys, family="llama"):
        folder = tmp_path_factory.mktemp("run")
        return scored_rows.recipe(folder, source(family), data, CLASSIFY, *keys)

    return make


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return functools.cache(lambda kind: support.write_rows(folder / f"{kind}.jsonl", rows(kind)))


@pytest.fixture(scope="module")
def run(recipe, file):
    @functools.cache
    def train(kind, *keys, family="llama", nproc=1):
        return support.train(
            recipe(file(kind), f"data.eval={file(kind)}", *keys, family=family), nproc
        )

    return train


def _load(folder):
    if (folder / "adapter_config.json").exists():
        return peft.AutoPeftModelForSequenceClassification.from_pretrained(
            folder, is_trainable=True
        )
    return Classifier.from_pretrained(folder, dtype=torch.float32)


def _batch(folder, some, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    texts = [
        [row[key] for row in some] for key in ("text", "premise", "hypothesis") if key in some[0]
    ]
    return tokenizer(*texts, padding=True, return_tensors="pt", return_token_type_ids=False)


def _wanted(kind, row):
    if kind == "multi":
        return [float(name in row["labels"]) for name in CLASSES]
    return CLASSES.index(row["label"]) if kind == "single" else row.get("label", row.get("score"))


def _cases():
    yield from [("single", (), "llama"), ("single", ADAPTER, "llama")]
    yield from ((kind, (), "llama") for kind in ("pair", "multi", "number"))
    for family in ("gpt2", "qwen3", "gemma3_text", "phi3", "transformers"):
        yield from (exhaustive("single", keys, family) for keys in ((), ADAPTER))


@pytest.mark.parametrize(("kind", "keys", "family"), list(_cases()))
def test_loss_and_gradients_are_those_of_transformers(tmp_path, run, kind, keys, family):
    trained, some = run(kind, *keys, family=family), rows(kind)[3:6]
    folder = export(next((trained / "checkpoints").glob("step-*1")), tmp_path / "first")
    model = _load(folder).eval()
    model.get_input_embeddings().padding_idx = None  # the export's config has the padding token
    # A row at a time: in a batch, Phi-3's rotary frequencies follow the longest row.
    each = (
        model(**_batch(folder, [r]), labels=torch.tensor([_wanted(kind, r)])).loss for r in some
    )
    (loss := sum(each) / 3).backward()
    assert support.values_of(trained)[1] == pytest.approx(loss.item(), rel=1e-5)
    found = scored_rows.gradient_of_step_2(trained)
    support.assert_close(found, scored_rows.gradients(model), 1e-5)


def _answers(tmp_path, source, data):
    return list(map(json.loads, generate_file(source, data, tmp_path / "out.jsonl").open()))


@pytest.mark.parametrize("keys", [(), ADAPTER])
def test_the_export_has_the_names_and_the_probabilities(tmp_path, run, keys):
    # The end token is also the padding token.
    some = [*rows("single"), {"text": "tide<|endoftext|>", "label": "sea"}]
    trained = run("single", *keys)
    lines = _answers(tmp_path, trained, support.write_rows(tmp_path / "rows.jsonl", some))
    found = torch.tensor([[line["probabilities"][name] for name in CLASSES] for line in lines])
    assert [line["prediction"] for line in lines] == [CLASSES[at] for at in found.argmax(1)]
    assert [line["label"] for line in lines] == [row["label"] for row in some]
    folder = trained / "export"
    for model, side in ((_load(folder), "right"), (Classifier.from_pretrained(folder), "left")):
        assert model.config.id2label == dict(enumerate(CLASSES))
        expected = model.eval()(**_batch(folder, some, side)).logits.softmax(1)
        assert support.relative_error(found, expected.detach()) < 1e-5
    alone = json.loads(generate(folder, some[0]["text"]))
    assert alone["probabilities"] == pytest.approx(lines[0]["probabilities"], rel=1e-5)
    merged = export(trained, tmp_path / "merged", merge=True, verify=True)
    assert json.loads((merged / "config.json").read_text())["architectures"] == [
        "LlamaForSequenceClassification"
    ]


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_the_metrics_are_of_the_predictions(tmp_path, run, file, kind):
    trained = run(kind)
    lines, result = _answers(tmp_path, trained, file(kind)), evaluate(trained)
    pairs = [(one.get("label", one.get("labels")), one["prediction"]) for one in lines]
    sets = [[{own} if isinstance(own, str) else set(own) for own in pair] for pair in pairs]
    assert result["accuracy"] == pytest.approx(sum(a == b for a, b in sets) / 9)
    for name, own in result["classes"].items():
        hits, true = sum(name in a & b for a, b in sets), sum(name in a for a, _ in sets)
        chosen = sum(name in b for _, b in sets)
        expected = hits / (chosen or 1), hits / true, 2 * hits / (chosen + true), true
        assert own == pytest.approx(dict(zip(own, expected, strict=True)))
    assert result["macro_f1"] == pytest.approx(sum(c["f1"] for c in result["classes"].values()) / 3)
    last = json.loads((trained / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["accuracy"], last["classes"]) == (result["accuracy"], result["classes"])

    details = json.loads((trained / "classification.json").read_text())
    counts = [[pairs.count((a, b)) for b in CLASSES] for a in CLASSES]
    assert (details["step"], details["labels"]) == (3, list(CLASSES))
    assert details["confusion"] == (counts if kind == "single" else None)
    sureness = [one["probability"] for one in details["mistakes"]]
    assert sureness == sorted(sureness, reverse=True)
    assert len(sureness) == sum(a != b for a, b in sets) > 0
    worst = details["mistakes"][0]
    line = lines[int(worst["origin"].rpartition(":")[2]) - 1]
    assert worst["text"] == line["text"]
    chances = [*line["probabilities"].values(), *(1 - p for p in line["probabilities"].values())]
    assert min(abs(chance - worst["probability"]) for chance in chances) < 1e-5


def test_a_regression_predicts_numbers(tmp_path, run, file):
    lines, result = _answers(tmp_path, run("number"), file("number")), evaluate(run("number"))
    both = torch.tensor([[line[key] for line in lines] for key in ("prediction", "score")])
    assert result["mae"] == pytest.approx((both[0] - both[1]).abs().mean().item(), rel=1e-5)
    assert result["pearson"] == pytest.approx(both.corrcoef()[0, 1].item(), abs=1e-4)


def _layouts():
    for family, keys in (("qwen3_moe", ()), ("llama", ADAPTER)):
        for names in ("dp_shard", "tp", "pp", "cp", "tp-cp", "dp_shard-pp"):
            yield exhaustive(family, keys, names.split("-"), id=f"{family}-{names}")


@pytest.mark.distributed
@pytest.mark.parametrize(("family", "keys", "names"), list(_layouts()))
def test_layout(run, family, keys, names):
    sizes = (f"parallel.{name}=2" for name in names)
    found = run("single", *keys, *sizes, family=family, nproc=2 ** len(names))
    alone = run("single", *keys, family=family)
    support.assert_same_run(found, alone)
    own, expected = (json.loads((r / "classification.json").read_text()) for r in (found, alone))
    assert own["confusion"] == expected["confusion"]


@pytest.mark.exhaustive
@pytest.mark.distributed
def test_in_a_ring(run):
    found = run("single", "parallel={cp: 3, cp_method: ring}", nproc=3)
    support.assert_same_run(found, run("single"))


@pytest.mark.exhaustive
@pytest.mark.distributed
@pytest.mark.parametrize("count", [1, 9])
def test_ranks_share_a_file_of_texts(tmp_path, run, count):
    data = support.write_rows(
        tmp_path / "a.jsonl", [{"text": r["text"]} for r in rows("single", count)]
    )
    shared = generate_file(run("single"), data, tmp_path / "shared.jsonl", nproc=2).read_text()
    for line, alone in zip(
        shared.splitlines(), _answers(tmp_path, run("single"), data), strict=True
    ):
        assert json.loads(line)["probabilities"] == pytest.approx(alone["probabilities"], rel=1e-5)


def test_a_run_resumes_and_its_export_trains_on(recipe, run, file):
    plan, whole = recipe(file("single")), run("single")
    support.train(plan.with_values({"train.steps": 1}))
    folder = support.train(plan)
    assert support.values_of(folder) == support.values_of(whole)
    stored = yaml.safe_load((folder / "recipe.yaml").read_text())["objective"]
    assert (stored["task"], stored["labels"]) == ("single_label", list(CLASSES))
    again = f"model.source={whole / 'export'}", "train.steps=1"
    same = support.train(recipe(file("single"), *again, f"data.eval={file('single')}"))
    first, last = support.values_of(same, "eval_loss")[0], support.values_of(whole, "eval_loss")[-1]
    assert first == pytest.approx(last, rel=1e-6)
    other = support.train(recipe(file("number"), *again))
    assert support.stored(other, 1)["score.weight"].shape[0] == 1


def _settled(recipe, data, *keys):
    """The objective's task, its labels and the rows' targets."""
    plan = recipe([], *keys)
    plan = plan.with_values(
        {"data": type(plan.data)(train=data, shuffle=False, eval=plan.data.eval)}
    )
    data = plan.data.build(plan.data_context(show_progress=False))
    own = plan.objective.settled(data, None)
    table = labels.LabelSet(own.task, own.head.labels).table(data.train.read(0, 0, 9))
    return own.task, own.labels, table.tolist()


def _labelled(*values):
    return [{"text": f"row {at}", "label": value} for at, value in enumerate(values)]


@pytest.mark.parametrize(
    ("values", "keys", "expected"),
    [
        ((10, "2", 2.0), (), ("single_label", ["2", "10"], [[0, 1], [1, 0], [1, 0]])),
        ((True, "FALSE"), (), ("single_label", ["false", "true"], [[0, 1], [1, 0]])),
        (
            (1, 0),
            ("objective.labels=[bad, good]",),
            ("single_label", ["bad", "good"], [[0, 1], [1, 0]]),
        ),
        (("['a', 'b']", [], ["b"]), (), ("multi_label", ["a", "b"], [[1, 1], [0, 0], [0, 1]])),
        (
            ("a; b", "b"),
            ("objective.task=multi_label",),
            ("multi_label", ["a", "b"], [[1, 1], [0, 1]]),
        ),
        (
            ("[a, b]", "[b]"),
            ("objective.task=multi_label",),
            ("multi_label", ["a", "b"], [[1, 1], [0, 1]]),
        ),
        (([1, 0], [0.0, 1.0]), (), ("multi_hot", ["0", "1"], [[1, 0], [0, 1]])),
        (("0.5", 2), (), ("regression", None, [[0.5], [2]])),
        (("1,5", 3), ("objective.task=regression",), ("regression", None, [[1.5], [3]])),
    ],
)
def test_labels_as_users_write_them(recipe, values, keys, expected):
    assert _settled(recipe, _labelled(*values), *keys) == expected


@pytest.mark.parametrize("form", ["memory", "parquet", "disk"])
def test_class_labels_keep_their_names_and_ids(tmp_path, recipe, form):
    names = ["zebra", "unused", "ant"]
    table = datasets.Dataset.from_list(_labelled(2, 0))
    table = table.cast_column("label", datasets.ClassLabel(names=names))
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "disk")
    data = {"memory": table, "parquet": tmp_path / "rows.parquet", "disk": tmp_path / "disk"}[form]
    assert _settled(recipe, data) == ("single_label", names, [[0, 0, 1], [1, 0, 0]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (_labelled("a", None, "b"), r":2: the label is missing from the column 'label'"),
        ([*_labelled("a", "b"), {"text": "c"}], ":3: the row has no label"),
        (_labelled("a", "a"), "Every row of data.train has the label 'a'"),
        (_labelled("a", 1), "mixed types: .*:2 has a number, '1', and .*:1 has a name, 'a'"),
        (_labelled(True, "maybe"), "mixed types: .* has a boolean"),
        (_labelled("a", ["a", "b"]), "mixed types: .* has a list"),
        (_labelled("a", "b", "a|b"), ":3: the label 'a.b' could be one or several"),
        (_labelled("[c]", "[a, b]"), ":2: the label '.a, b.' could be one or several"),
        (_labelled(*range(0, 900, 30)), "could be amounts or classes"),
        ([{"text": "a", "class": "b", "topic": "c"}], "could be any of 'class', 'topic'"),
        ([{"text": "a", "x": "b", "y": "c"}], "has no label.*label: COLUMN"),
        ([{"label": "a"}], "a label and no text"),
        (rows("pairs"), "set objective.type=reward"),
    ],
)
def test_bad_labels(recipe, data, message):
    with pytest.raises(api.UserError, match=message):
        _settled(recipe, data)


def test_labels_that_differ_in_case_are_pointed_out(recipe, caplog):
    assert _settled(recipe, _labelled("Sea", "sea"))[1] == ["Sea", "sea"]
    assert "differ only in case" in caplog.text


def test_an_id_in_the_evaluation_needs_a_given_order(tmp_path, recipe):
    held = f"data.eval={support.write_rows(tmp_path / 'held.jsonl', _labelled(1))}"
    with pytest.raises(api.UserError, match=":1: the label '1' is not one of"):
        _settled(recipe, _labelled("b", "a"), held)
    assert _settled(recipe, _labelled("b", "a"), held, "objective.labels=[b, a]")[1] == ["b", "a"]
    with pytest.raises(api.UserError, match="YAML takes such a word for a boolean"):
        _settled(recipe, _labelled("no", "yes"), "objective.labels=[no, yes]")


def test_an_evaluation_label_that_training_never_saw(tmp_path, recipe, run):
    held = support.write_rows(tmp_path / "held.jsonl", _labelled("sea", "nihgt"))
    plan, message = recipe(rows("single"), f"data.eval={held}"), ":2: the label 'nihgt'.*'night'"
    with pytest.raises(api.UserError, match=message):
        support.train(plan)
    assert not Path(plan.output, "metrics.jsonl").exists()
    with pytest.raises(api.UserError, match=message):
        evaluate(run("single"), [f"data.eval={held}"])


def test_columns_are_detected_or_named_and_long_texts_are_cut(tmp_path, recipe):
    (tmp_path / "a.csv").write_text('review,stars,mood\n"a, b",1,glad\n' + "c" * 30 + ",2,sad\n")
    for keys, wanted in {
        (): ["1", "2"],
        ("data.columns={text: review, label: mood}",): ["glad", "sad"],
    }.items():
        plan = recipe(
            tmp_path / "a.csv", "data.max_length=9", *keys or ["data.columns.text=review"]
        )
        data = plan.data.build(plan.data_context(show_progress=False))
        assert plan.objective.settled(data, None).labels == wanted
        assert (data.longest, data.report["truncated"]) == (9, 1)


def test_what_needs_a_language_model_refuses_a_classifier(tmp_path, recipe, run, file):
    trained, samples = run("single"), "callbacks.samples.prompts=[hi]"
    plain = scored_rows.recipe(tmp_path, trained / "export", rows("pairs"))
    for message, work in {
        "is a classifier, and --format gguf": lambda: export(trained, format="gguf"),
        "asks the model for text": lambda: support.train(recipe(file("single"), samples)),
        "predicts no tokens": lambda: support.train(plain),
        "only scores": lambda: generate_file(
            trained, file("single"), tmp_path / "a", temperature=1
        ),
        "not like those": lambda: generate_file(trained, file("pairs"), tmp_path / "b"),
    }.items():
        with pytest.raises(api.UserError, match=message):
            work()


@pytest.mark.parametrize("keys", [(), ADAPTER])
def test_the_model_cards_snippet_runs(tmp_path, run, keys, monkeypatch, capsys):
    trained = run("single", *keys)
    folder = export(trained, tmp_path / "first").rename(tmp_path / "moved")
    out = scored_rows.run_snippet(folder, monkeypatch, capsys)
    assert out == json.loads(generate(trained, "Hello!"))["prediction"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("keys", [(), ADAPTER])
def test_the_snippet_runs_where_transformers_cannot_score(
    tmp_path, source, file, keys, monkeypatch, capsys
):
    base, words = tmp_path / "base", f"model.tokenizer={source('llama')}"
    assert architectures.save("gemma4_text", base)
    trained = support.train(
        scored_rows.recipe(tmp_path, base, file("single"), CLASSIFY, words, *keys)
    )
    out = scored_rows.run_snippet(trained / "export", monkeypatch, capsys)
    assert json.loads(out) == json.loads(generate(trained, "Hello!"))


def test_a_damaged_config_is_named(tmp_path, run):
    shutil.copytree(run("single") / "export", folder := tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"id2label": {"1": "a"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(api.UserError, match="id2label"):
        generate(folder, "sun")


@pytest.mark.parametrize("keys", [ADAPTER, exhaustive(("train.precision=bf16-mixed",))])
def test_check_and_dry_run(recipe, file, keys):
    plan = recipe(file("single"), "data.max_length=40", *keys)
    report = check(plan)
    assert report.passed, report
    assert {"loss", "gradients", "packing", "export"} <= {one.name for one in report.checks}
    assert dry_run(plan).peak_memory_mb > 0
