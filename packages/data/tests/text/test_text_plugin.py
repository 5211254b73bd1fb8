"""The recipe's `data` section, the tokenizers and `meshloom data`, as a user meets them."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from meshloom.core import api, cli
from meshloom.data.plugin.errors import as_user_errors
from meshloom.data.plugin.source import FileData
from meshloom.data.text import inspect_data
from meshloom.data.text.dataset.display import show_inspection

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
MODEL = ["model.tokenizer=bytes"]
BYTES = api.DataContext("bytes")
ROWS = [{"question": f"Question {number}?", "answer": "é" * number} for number in range(1, 9)]
CHAT = [{"role": "user", "content": "Question 1?"}, {"role": "assistant", "content": "é"}]


def section(**keys):
    return FileData(type="files", **keys)


@pytest.fixture
def command(capsys):
    def run(*words):
        try:
            cli.main(["data", *map(str, words)])
        except SystemExit as ended:
            return (ended.code, *capsys.readouterr())
        raise AssertionError("The command did not exit.")

    return run


def test_the_section_and_the_command_load_lightly():
    code = (
        "import sys, meshloom.data.plugin.command as c; c.DataCommand().build();"
        "c.FileData(type='files', train='a'); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"torch", "transformers", "pyarrow", "tokenizers", "numpy", "jinja2"}
    assert not heavy & set(loaded.stdout.split())


def test_build_gives_the_trainer_what_it_asks_for(write):
    path = write("a.jsonl", ROWS)
    data = section(train=path, eval=write("b.jsonl", ROWS[:2]), shuffle=False).build(BYTES)
    first, second = data.train.read(0, 0, 2)
    assert isinstance(first, api.Example)
    assert first.labels[first.labels != api.IGNORE].tolist() == [*"é".encode(), 256]
    assert (second.origin, len(data.train), len(data.eval)) == (f"{path}:2", 8, 2)
    assert (data.chat, data.largest_id, data.longest) == (True, 256, len(first.labels) + 14)
    assert json.loads(json.dumps(data.report))["eval"]["rows"] == 2
    assert "default one is used and exported" in data.notes[0]
    assert (
        section(train=path, shuffle=False).build(BYTES).train.fingerprint == data.train.fingerprint
    )
    assert not section(train=write("a.txt", "text")).build(BYTES).chat


def test_each_source_of_a_list_can_have_its_own_columns(write):
    other = {"path": write("b.csv", "x,y\nq,a\n"), "columns": {"question": "x", "completion": "y"}}
    assert len(section(train=[write("a.jsonl", ROWS), other]).build(BYTES).train) == 9


def test_the_section_is_stored_with_absolute_paths(tmp_path, monkeypatch):
    (folder := tmp_path / "w[1]").mkdir()
    monkeypatch.chdir(folder)
    train = [
        {"path": "*.csv", "weight": 1, "weight_from_step": {9: 2}},
        {"path": "s3://b", "weight": 2},
    ]
    stored = section(train=train, eval=Path("e.csv"), template_date="2024-01-02").anchored()
    assert [entry.path for entry in stored.train] == [f"{tmp_path}/w[[]1]/*.csv", "s3://b"]
    assert stored.eval == str(folder / "e.csv")
    assert FileData.model_validate(json.loads(stored.model_dump_json())) == stored
    assert stored.anchored() == stored


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.columns={promt: a}", "Did you mean 'prompt'?"),
        ("data.columns={prompt: a, response: a}", "each column once"),
        ("data.eval=5", "fraction between 0 and 1"),
        ("data.eval=true", "fraction between 0 and 1"),
        ("data.eval=[{path: a, weight: 1}]", "no weights"),
        ("data.train=[]", "should be a path"),
        ("data.train=[{path: a, weight: 1}, b]", "every source or to none"),
        ("data.train=[{path: a, wieght: 1}]", "wieght"),
        ("data.train=[{path: a, weight: -1}]", "weight"),
        ("data.encoding=klingon", "text encoding"),
        ("data.template_options={messages: 1}", "comes from the rows"),
        ("data.chat_template=missing.jinja", "Cannot read data.chat_template"),
        ("data.train=missing.jsonl", "does not exist"),
    ],
)
def test_a_mistake_exits_2_with_one_message(override, message, command, write):
    code, out, err = command("inspect", *MODEL, f"data.train={write('a.jsonl', ROWS)}", override)
    assert (code, out) == (2, "")
    assert message in err


def test_the_tokenizer_is_the_models_unless_it_is_named(command, write, tmp_path):
    train = f"data.train={write('a.jsonl', ROWS)}"
    section(train="unused").tokenizer(BYTES).save(tmp_path / "model")
    code, out, _ = command("inspect", f"model.source={tmp_path / 'model'}", train, "--json")
    assert (code, json.loads(out)["kept"]) == (0, 8)
    assert "model.source" in command("inspect", train)[2]


def test_unusable_template_files(write):
    for content, message in [(b"", "is empty"), (b"\xe9", "not UTF-8")]:
        with pytest.raises(api.UserError, match=message):
            section(train="a", chat_template=write("t.jinja", content)).tokenizer(BYTES)


def test_a_missing_package_names_the_extra():
    with pytest.raises(api.UserError, match=r"meshloom-data\[text\]"), as_user_errors():
        raise ModuleNotFoundError(name="openpyxl")
    with pytest.raises(ModuleNotFoundError), as_user_errors():
        raise ModuleNotFoundError(name="other")


def test_inspect_as_json(command, write):
    rows = [
        *ROWS,
        ROWS[0],
        {"question": "q" * 99, "answer": "a"},
        {"question": "q", "answer": "a" * 99},
    ]
    path = write("a.jsonl", rows)
    held = write(
        "b.jsonl", [ROWS[1], {**ROWS[2], "answer": "x"}, {"question": "new", "answer": "x"}]
    )
    settings = [f"data.train={path}", f"data.eval={held}", "data.max_length=64"]
    code, out, err = command("inspect", *MODEL, *settings, "--show", 2, "--json")
    found = json.loads(out)
    assert (code, found["rows"], found["kept"], found["truncated"]) == (0, 11, 10, 1)
    assert found["dropped"] == {"too_long": 1}
    assert f"{path}:10" in err
    assert [example["origin"] for example in found["examples"]] == [f"{path}:1", f"{path}:2"]
    assert found["examples"][0]["labels"] == [-100] * 30 + [*"é".encode(), 256, -100]
    assert found["duplicates"] == {
        "count": 1,
        "first": [{"origin": f"{path}:9", "same_as": f"{path}:1"}],
    }
    assert found["eval_overlap"] == {"count": 1, "same_prompt": 2, "first": [f"{held}:1"]}
    assert sum(row["count"] for row in found["lengths"]["histogram"]) == 10
    assert (found["lengths"]["min"], found["lengths"]["max"]) == (34, 64)


def test_inspect_prints_the_data_as_text(command, write, load, byte_tokenizer):
    nasty = "[red]x[/red] [/oops] \x1b[2J\x1b]0;title\x07 \x9b \u202e :smile: é"
    rows = [{"prompt": nasty, "chosen": "good", "rejected": "b" * 3100, "\x1b[1m": 1}] * 2
    path = write("\x1b[31m.jsonl", rows)
    settings = [f"data.train={json.dumps(path)}", "data.eval=0.5", "data.max_length=4000"]
    code, out, err = command("inspect", *MODEL, *settings)
    assert code == 0
    assert r"[red]x[/red] [/oops] \x1b[2J\x1b]0;title\x07 \x9b \u202e :smile: é" in out
    assert "\x1b" not in out + err
    assert "[[good<|endoftext|>]]" in out
    assert "113 characters" in out
    assert "1 of them are also trained on" in out
    screen = io.TextIOWrapper(io.BytesIO(), "ascii")
    console = Console(file=screen, force_terminal=True, color_system="standard", no_color=False)
    show_inspection(inspect_data(load(path)), byte_tokenizer, console)
    assert b"\x1b[32mgood<|endoftext|>\x1b[0m" in screen.buffer.getvalue()
    assert b"\x1b[2J" not in screen.buffer.getvalue()


def test_pairs_are_duplicates_only_if_both_answers_are(write, load):
    pairs = [{"prompt": "Q", "chosen": "A", "rejected": answer} for answer in "BCB"]
    assert inspect_data(load(write("pairs.jsonl", pairs)))["duplicates"]["count"] == 1


def test_a_named_tokenizer_does_not_hide_the_model_that_takes_images(command, write, monkeypatch):
    seen = []
    monkeypatch.setattr(api, "data_context", lambda r: seen.append(r.model.source) or BYTES)
    command(
        "inspect", *MODEL, "model.source=a/seeing-model", f"data.train={write('a.jsonl', ROWS)}"
    )
    assert seen == ["a/seeing-model"]


@pytest.mark.parametrize("variable", ["MESHLOOM_CACHE", "XDG_CACHE_HOME", "HOME"])
def test_the_cache_is_shown_where_the_trainer_has_it(variable, command, tmp_path, monkeypatch):
    from meshloom.core.training.tuning import _remembered

    for name in ("MESHLOOM_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    _remembered("a question", [1], lambda: 1)
    (home,) = [folder.parent for folder in tmp_path.rglob("micro-batches")]
    (home / "downloads").mkdir()
    (home / f"downloads/{'a' * 32}.shard").write_bytes(bytes(2000))
    assert f"2.0 kB  {home / 'downloads'}\n" in command("cache")[1]
    assert command("cache", "--clear")[1].startswith("Freed 2.0 kB.")


def test_prepare_verify_and_convert(command, write, tmp_path):
    train, shards = f"data.train={write('a.jsonl', ROWS)}", tmp_path / "shards"
    assert "8 examples" in command("prepare", *MODEL, train)[1]
    assert command("prepare", *MODEL, train, "--output", shards)[1].startswith(f"{shards}: 8 ")
    assert command("prepare", *MODEL, train, f"output={shards}")[0] == 2
    assert command("prepare", *MODEL, train, "-o", shards, "--overwrite")[0] == 0
    assert "--output" in command("prepare", *MODEL, train, "--overwrite")[2]
    assert "several sources" in command("prepare", *MODEL, "data.train=[a, b]", "-o", shards)[2]
    copy = tmp_path / "copy"
    assert command("convert", shards, copy, "--compression", "zstd")[:2] == (
        0,
        f"{copy}: 8 samples\n",
    )
    shown = [
        command("inspect", *MODEL, word, "--json")[1] for word in (train, f"data.train={copy}")
    ]
    assert shown[0] == shown[1]
    assert "8 samples" in command("verify", copy)[1]
    (shard,) = (file for file in copy.glob("[!.]*") if file.name != "index.json")
    shard.write_bytes(shard.read_bytes()[:-1])
    code, out, err = command("verify", copy, "--json")
    assert (code, json.loads(out)["ok"]) == (2, False)
    assert shard.name in err
    assert command("verify", tmp_path / "nothing")[0] == 2


def test_the_byte_tokenizer_is_exported_for_transformers(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = section(train="unused").tokenizer(BYTES)
    text = "".join(map(chr, [*range(0x800), 0xFFFD, 0x1F600]))
    assert tokenizer.encode_prompt(text, chat=False) == list(text.encode())
    assert tokenizer.encode_prompt("", chat=False) == [256]
    assert (tokenizer.vocab_size, tokenizer.stop_ids) == (257, [256])
    assert tokenizer.decode([*text.encode(), 256, 70_000]) == text
    with pytest.raises(api.UserError, match="not valid Unicode"):
        tokenizer.encode_prompt("\udcff", chat=False)
    tokenizer.save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert (len(loaded), loaded.eos_token_id) == (257, 256)
    assert loaded(text)["input_ids"] == list(text.encode())
    served = loaded.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    again = section(train="unused").tokenizer(api.DataContext(str(tmp_path)))
    assert tokenizer.encode_prompt("Question 1?", chat=True) == served
    assert again.encode_prompt("Question 1?", chat=True) == served


@pytest.mark.parametrize(
    "own", [None, {"default": "{{ messages }}", "tool_use": "T{{ messages }}"}]
)
def test_the_template_in_use_is_exported(own, make_tokenizer, as_transformers, write, tmp_path):
    from transformers import AutoTokenizer

    original = as_transformers(make_tokenizer(start=True))
    loop = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    original.chat_template = own and {k: v.replace("{{ messages }}", loop) for k, v in own.items()}
    original.save_pretrained(tmp_path / "model")
    tools = [{"type": "function", "function": {"name": "f"}}]
    path = write("a.jsonl", [{"messages": CHAT}, {"messages": CHAT, "tools": tools}])
    data = section(train=path, shuffle=False).build(api.DataContext(str(tmp_path / "model")))
    data.tokenizer.save(tmp_path / "export")
    exported = AutoTokenizer.from_pretrained(tmp_path / "export")
    for example, given in zip(data.train.read(0, 0, 2), (None, tools), strict=True):
        ids = example.input_ids.tolist()
        assert ids == exported.apply_chat_template(CHAT, given)["input_ids"]
        assert ids.count(exported.bos_token_id) == (own is None)


def test_tokenizers_that_cannot_be_used(make_tokenizer, as_transformers, tmp_path, write):
    def problem(name):
        with pytest.raises(api.UserError) as raised:
            section(train="a").tokenizer(api.DataContext(str(tmp_path / name)))
        return str(raised.value)

    write("bare/config.json", '{"model_type": "llama"}')
    write("broken/tokenizer.json", "{")
    write("slow/tokenizer_config.json", '{"tokenizer_class": "ByT5Tokenizer"}')
    write("code/tokenizer_config.json", '{"auto_map": {"AutoTokenizer": ["own.Own", null]}}')
    write("code/own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    tokenizer = as_transformers(make_tokenizer())
    tokenizer.chat_template = {"a": "x", "b": "y"}
    tokenizer.save_pretrained(tmp_path / "named")
    tokenizer.eos_token = None
    tokenizer.save_pretrained(tmp_path / "endless")
    assert "no tokenizer files" in problem("bare")
    assert "not a folder" in problem("missing")
    assert "Cannot load the tokenizer" in problem("broken")
    assert "has a tokenizer.json" in problem("slow")
    assert "no default" in problem("named")
    assert "no end token" in problem("endless")
    assert "Cannot load the tokenizer" in problem("code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.hub
def test_a_real_chat_model(write):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(SMOL)
    # This vocabulary lacks the byte 0x04, so the tokens' sizes do not add up to the second text's.
    chats = [CHAT, [{"role": "user", "content": "a\x04\x04\x04\x04b"}, CHAT[1]]]
    path = write("a.jsonl", [{"messages": chat} for chat in chats])
    data = section(train=path, shuffle=False).build(api.DataContext(SMOL))
    assert reference.pad_token == reference.eos_token
    for chat, example in zip(chats, data.train.read(0, 0, 2), strict=True):
        assert example.input_ids.tolist() == reference.apply_chat_template(chat)["input_ids"]
        assert reference.decode(example.labels[example.labels >= 0].tolist()) == "é<|im_end|>"


@pytest.mark.hub
def test_a_real_base_model_on_a_file_from_the_hub():
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    data = section(train=f"hf://{GPT2}/merges.txt", shuffle=False).build(api.DataContext(GPT2))
    text = Path(hf_hub_download(GPT2, "merges.txt")).read_text("utf-8")
    ids = [n for example in data.train.read(0, 0, len(data.train)) for n in example.input_ids]
    assert ids == [*AutoTokenizer.from_pretrained(GPT2)(text)["input_ids"], 50256]
