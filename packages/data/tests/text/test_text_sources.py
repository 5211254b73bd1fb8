"""Finding files, the cache, workers, shard folders and the order of examples."""

import dataclasses
import functools
import gc
import http.server
import io
import json
import os
import pickle
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from meshloom.data import ShardReader, ShardWriter, cache_usage, clear_cache
from meshloom.data.errors import DataError
from meshloom.data.storage.cleanup import build_lock, tokenized_folder
from meshloom.data.text import TextOptions, TextSource, load_data, load_tokenizer, prepare
from meshloom.data.text.rows import Row
from meshloom.data.text.tokenize import cache, shards as shard_writing, workers
from meshloom.data.text.tokenize.examples import RowBatch, RowEncoder

OTHER_TEMPLATE = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"


def rows(count, word="a"):
    return [{"question": f"q{number}", "answer": f"{word}{number}"} for number in range(count)]


def origins(examples):
    return [Path(example.origin).name for example in examples]


@pytest.fixture(autouse=True)
def _fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def runs(monkeypatch):
    """A list that grows each time something is tokenized."""
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        return shard_writing.write_examples(*arguments)

    monkeypatch.setattr(cache, "write_examples", counted)
    return calls


def test_globs_and_folders(write, load, tmp_path):
    write("d/b.csv", "question,answer\nq,a\n")
    for name in ("d/a.jsonl", "d/sub/c.jsonl", "d/.hidden.jsonl", "d/notes.pdf", "d[1].jsonl"):
        write(name, rows(1))
    write("d/README.md", "About")
    data = load(tmp_path / "d")
    assert origins(data.train) == ["a.jsonl:1", "b.csv:2", "c.jsonl:1"]
    assert "notes.pdf" in data.notes[0]
    assert origins(load(tmp_path / "d/**/*.jsonl").train) == ["a.jsonl:1", "c.jsonl:1"]
    assert len(load(tmp_path / "d[1].jsonl").train) == 1


def test_a_folder_passes_over_no_data_in_silence(write, load, tmp_path):
    for name in ("d/state.jsonl", "d/license.jsonl", "d/_drafts/a.jsonl", "d/test.jsonl"):
        write(name, rows(1))
    write("d/state.json", "{}")
    with pytest.raises(DataError, match=r"test\.jsonl in .* is named as held-out data"):
        load(tmp_path / "d")
    assert len(load(tmp_path / "d/*.jsonl").train) == 3
    (tmp_path / "d/test.jsonl").rename(tmp_path / "d/more.jsonl")
    data = load(tmp_path / "d")
    assert origins(data.train) == ["license.jsonl:1", "more.jsonl:1", "state.jsonl:1"]
    assert data.notes[0].endswith(": _drafts/a.jsonl.")
    for name in ("t/a.txt", "t/test.txt"):
        write(name, "A document.")
    assert "test.txt in" in load(tmp_path / "t").notes[0]


def test_a_folder_includes_what_it_links_to(write, load, tmp_path):
    for name in ("d/a.jsonl", "elsewhere/b.jsonl"):
        write(name, rows(1))
    (tmp_path / "d/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "d/circle").symlink_to(tmp_path / "d")
    assert origins(load(tmp_path / "d").train) == ["a.jsonl:1", "b.jsonl:1"]
    (tmp_path / "d/c.jsonl").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match=r"Cannot read .*c\.jsonl"):
        load(tmp_path / "d")


def test_a_hidden_link_does_not_hide_the_folder_that_it_points_to(write, load, tmp_path):
    for name in ("d/v1/a.jsonl", "d/v2/b.jsonl"):
        write(name, rows(1))
    (tmp_path / "d/.latest").symlink_to("v2")
    assert len(load(tmp_path / "d").train) == 2


def test_a_folder_with_splits_never_trains_on_its_test_set(write, byte_tokenizer, tmp_path):
    for name in ("train-0.jsonl", "train-1.jsonl", "test.jsonl"):
        write(f"d/{name}", rows(1, name))
    folder = [TextSource(str(tmp_path / "d"))]
    data = load_data(folder, byte_tokenizer, eval=folder, shuffle=False)
    assert origins(data.train) == ["train-0.jsonl:1", "train-1.jsonl:1"]
    assert origins(data.eval) == ["test.jsonl:1"]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("trian.jsonl", "Did you mean 'train.jsonl'"),
        ("nothing/here.csv", "does not exist. Check the path"),
        ("x" * 5000, "does not exist"),
        ("~nobody-here/a.csv", "does not exist"),
        ("*.csv", "matches no file"),
        ("openai/gsm8k", "hf://datasets/openai/gsm8k"),
        ("empty", "has no data files"),
        ("pipe", "a pipe or a device"),
        ("hf://gsm8k", "hf://datasets/OWNER/NAME"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_found(location, message, write, load, tmp_path, monkeypatch):
    write("train.jsonl", rows(1))
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=message):
        load(location)


def test_files_and_shards_behind_urls(write, load, byte_tokenizer, tmp_path):
    path = write("served/rows.jsonl", rows(5))
    prepare(TextSource(path), byte_tokenizer, tmp_path / "served/shards")

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    handler = functools.partial(Quiet, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            for name in ("rows.jsonl", "shards"):
                data = load(f"http://127.0.0.1:{server.server_port}/{name}")
                assert data.train.fingerprint == load(path).train.fingerprint
                assert len(list(data.train)) == 5
        finally:
            server.shutdown()


def test_a_bucket_folder(write, load, tmp_path, monkeypatch):
    from meshloom.data.storage import files

    names = [write(f"bucket/{name}.jsonl", rows(1, name)) for name in ("test", "train")]
    listed = {"s3://b/d": [f"s3://b/d/{Path(name).name}" for name in names], "s3://b/none": []}
    monkeypatch.setattr("meshloom.data.text.dataset.load.is_dataset", lambda url: False)
    # A real client without keys would ask the machine's metadata service for some.
    monkeypatch.setattr("meshloom.data.storage.remote.connect", lambda *_: pytest.fail("connected"))
    monkeypatch.setattr(files, "list_files", listed.get)
    monkeypatch.setattr(
        files, "fetch_files", lambda urls: [tmp_path / "bucket" / Path(u).name for u in urls]
    )
    assert [example.origin for example in load("s3://b/d").train] == ["s3://b/d/train.jsonl:1"]
    with pytest.raises(DataError, match="no files"):
        load("s3://b/none")


def test_data_sets_on_the_hub(write, load, tmp_path, monkeypatch):
    names = ["README.md", "main/test-0.jsonl", "main/train-0.jsonl", "more/train-0.jsonl"]
    for name in names:
        write(f"hub/{name}", rows(1, name))
    asked = []

    def download(repo, name, *, repo_type, revision):
        asked.append((repo, name, repo_type, revision))
        return tmp_path / "hub" / name

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, **options: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    (example,) = load("hf://datasets/o/n@v1/main").train
    assert example.origin == "hf://datasets/o/n@v1/main/train-0.jsonl:1"
    assert asked == [("o/n", "main/train-0.jsonl", "dataset", "v1")]
    assert len(load("hf://datasets/o/n/*/train-*").train) == 2
    for url, message in [("", "several subsets: main, more"), ("/x.csv", "matches no file")]:
        with pytest.raises(DataError, match=message):
            load(f"hf://datasets/o/n{url}")

    def offline(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    with pytest.raises(DataError, match=r"Cannot download .*no network"):
        load("hf://datasets/o/n/main")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: tmp_path / "hub")
    assert len(load("hf://datasets/o/n/main").train) == 1


def test_the_cache_goes_by_content_tokenizer_template_and_options(
    write, load, runs, make_tokenizer
):
    first = load(write("a.jsonl", rows(3)))
    moved = load(write("elsewhere/b.jsonl", rows(3)))
    assert len(runs) == 1
    assert first.train.fingerprint == moved.train.fingerprint
    assert origins(moved.train)[0] == "b.jsonl:1"
    path = write("a.jsonl", rows(3, "b"))
    others = [
        load(path),
        load(path, max_length=23),
        load(path, load_tokenizer("bytes", write("t.jinja", OTHER_TEMPLATE))),
        load(path, make_tokenizer(OTHER_TEMPLATE)),
    ]
    assert len(runs) == 5
    assert len({data.train.fingerprint for data in [first, *others]}) == 5


def test_a_large_file_is_hashed_only_when_it_changes(write, load, monkeypatch):
    hashed, real = [], cache._hash
    monkeypatch.setattr(cache, "_hash", lambda file: hashed.append(file) or real(file))
    monkeypatch.setattr(cache, "REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(cache, "_SETTLE_SECONDS", -1)
    path = write("a.jsonl", rows(3))
    before = [load(path).train.fingerprint for _ in range(2)]
    assert len(hashed) == 1
    assert load(write("a.jsonl", rows(4))).train.fingerprint not in before


def test_a_damaged_or_unusable_cache(write, load, runs, monkeypatch, tmp_path):
    path = write("a.jsonl", rows(3))
    folder = Path(load(path).corpora[0].reader.url)
    (folder / "index.json").write_text("{")
    assert len(list(load(path).train)) == 3
    assert len(runs) == 2
    max(
        folder.glob("*.*"), key=lambda file: file.name != "index.json" and file.stat().st_size
    ).write_bytes(b"x")
    with pytest.raises(DataError, match="only a cache: delete"):
        list(load(path).train)
    monkeypatch.setenv("MESHLOOM_CACHE", path)
    with pytest.raises(DataError, match="Set MESHLOOM_CACHE"):
        load(path)


def test_a_file_that_changes_while_it_is_read(write, load, monkeypatch):
    path = write("a.jsonl", rows(3))

    def meddling(*arguments):
        write("a.jsonl", rows(4))
        shard_writing.write_examples(*arguments)

    monkeypatch.setattr(cache, "write_examples", meddling)
    with pytest.raises(DataError, match="changed while it was read"):
        load(path)
    assert not list(cache.tokenized_folder().rglob("index.json"))


RANK = """
import sys, time
from meshloom.data.text import TextSource, load_data, load_tokenizer
from meshloom.data.text.tokenize import cache

def slowly(*arguments, tokenize=cache.write_examples):
    print("tokenized")
    time.sleep(0.5)
    tokenize(*arguments)

cache.write_examples, tokenizer = slowly, load_tokenizer("bytes")
print("ready", flush=True)
input()
print(load_data([TextSource(sys.argv[1])], tokenizer).train.fingerprint)
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""


def test_of_several_ranks_one_prepares(write):
    command = [sys.executable, "-c", RANK, write("a.jsonl", rows(50))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    ranks = [subprocess.Popen(command, **pipes) for _ in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
    for rank in ranks:
        rank.stdin.write("\n")
    lines = Counter(line for rank in ranks for line in rank.communicate()[0].split())
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert lines.pop("tokenized") == 1
    assert list(lines.values()) == [3]


def test_workers_change_nothing(write, byte_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writing, "BATCH_CHARS", 300)
    content = rows(400)
    content[100], content[390] = {"question": "q", "answer": ""}, {"question": "q"}
    path = write("a.jsonl", content)
    source = TextSource(path, TextOptions(malformed="skip"))
    alone, shared = (prepare(source, byte_tokenizer, tmp_path / str(n), workers=n) for n in (0, 2))
    assert (alone.digest, alone.report) == (shared.digest, shared.report)
    assert origins(alone) == origins(shared)
    with pytest.raises(DataError, match=r"a\.jsonl:391"):
        prepare(TextSource(path), byte_tokenizer, tmp_path / "failed", workers=1)
    assert not (tmp_path / "failed/index.json").exists()


def test_a_worker_that_dies_is_reported(write, byte_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writing, "BATCH_CHARS", 1)
    real = workers._Worker.encode
    monkeypatch.setattr(
        workers._Worker, "encode", lambda self, batch: self.process.kill() or real(self, batch)
    )
    with pytest.raises(DataError, match=r"worker ended with status -9 near .*a\.jsonl:9"):
        prepare(TextSource(write("a.jsonl", rows(20))), byte_tokenizer, tmp_path / "out", workers=1)


def test_a_worker_answers_until_its_pipe_closes(byte_tokenizer):
    batches = [RowBatch(0, "a", [Row(1, text, 1)], "text") for text in ("{", '{"text": "a"}')]
    requests = [(byte_tokenizer, TextOptions()), *batches]
    replies = io.BytesIO()
    workers.serve(io.BytesIO(b"".join(map(pickle.dumps, requests))), replies)
    replies.seek(0)
    assert isinstance(pickle.load(replies), DataError)
    assert pickle.load(replies).report == RowEncoder(*requests[0])(batches[1]).report


def test_a_prepared_folder_trains_like_its_file(
    write, load, byte_tokenizer, make_tokenizer, tmp_path
):
    path, folder = write("a.jsonl", [*rows(5), {"question": "q", "answer": ""}]), tmp_path / "out"
    prepare(TextSource(path), byte_tokenizer, folder, compression="zstd")
    assert load(folder).train.fingerprint == load(path).train.fingerprint
    assert load(folder).summary() == load(path).summary()
    assert "data.train_on cannot change it" in load(folder, train_on="last").notes[-1]
    template = load_tokenizer("bytes", write("t.jinja", OTHER_TEMPLATE))
    for attempt, message in [
        (lambda: load(folder, make_tokenizer()), "another vocabulary"),
        (lambda: load(folder, template), "another chat template"),
        (lambda: load(folder, max_length=8), r"Raise data\.max_length"),
        (lambda: prepare(TextSource(path), byte_tokenizer, folder), "--overwrite"),
        (lambda: prepare(TextSource(str(folder)), byte_tokenizer, tmp_path / "b"), "already"),
    ]:
        with pytest.raises(DataError, match=message):
            attempt()
    with ShardWriter(folder, mode="append") as writer:
        writer.write(ShardReader(folder)[0])
    with pytest.raises(DataError, match="added to after"):
        load(folder)
    with ShardWriter(folder, mode="append") as writer:
        writer.metadata[shard_writing.METADATA_KEY]["version"] += 1
    with pytest.raises(DataError, match="newer meshloom"):
        load(folder)


def shards(folder, samples, **options):
    with ShardWriter(folder, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return folder


def test_shard_folders_of_rows(write, load, texts, tmp_path):
    assert texts(shards(tmp_path / "rows", rows(3))) == texts(write("a.jsonl", rows(3)))
    assert texts(shards(tmp_path / "text", ["ab", "c"]), pack=False) == ["⟦ab§⟧", "⟦c§⟧"]
    ids = [{"input_ids": np.array([97, 98]), "labels": np.array([-100, 98])}]
    assert texts(shards(tmp_path / "ids", ids)) == ["a⟦b⟧"]
    assert texts(shards(tmp_path / "lists", [[97, 98]])) == ["⟦ab⟧"]


def test_token_streams_are_read_in_place(load, texts, runs, tmp_path):
    documents = [np.array([*text.encode(), 256], np.uint16) for text in ("abc", "defghi")]
    folder = shards(tmp_path / "tokens", documents)
    assert texts(folder, max_length=5) == ["⟦abc§⟧d", "⟦efghi⟧"]
    assert texts(folder, max_length=5, attend_across_documents=True)[0] == "⟦abc§d⟧"
    assert not runs
    with pytest.raises(DataError, match=r"Lower data\.max_length"):
        load(folder)
    with pytest.raises(DataError, match=r"Set model\.tokenizer"):
        texts(shards(tmp_path / "other", [np.array([1, 300])]), max_length=2)


def test_each_epoch_is_a_new_permutation_of_the_seed(write, byte_tokenizer):
    sources = [TextSource(write("a.jsonl", rows(30))), TextSource(write("b.jsonl", rows(10, "b")))]
    plain = load_data(sources, byte_tokenizer, shuffle=False).train
    assert origins(plain.read(3, 29, 31)) == ["a.jsonl:30", "b.jsonl:1"]
    for chosen in (sources[:1], sources):
        one, again, other = (load_data(chosen, byte_tokenizer, seed=s).train for s in (1, 1, 2))
        orders = [origins(t.read(epoch, 0, 99)) for t, epoch in [(one, 0), (one, 1), (other, 0)]]
        assert len(set(map(tuple, orders))) == 3
        assert all(sorted(order) == sorted(origins(plain)[: len(one)]) for order in orders)
        assert origins(again.read(1, 7, 19)) == orders[1][7:19]
        assert one.fingerprint == again.fingerprint != other.fingerprint


def test_weights_set_the_shares_and_nothing_repeats_early(write, byte_tokenizer):
    big = TextSource(write("a.jsonl", rows(1000)), weight=1)
    small = TextSource(write("b.jsonl", rows(24, "b")), weight=3)
    train = load_data([big, small], byte_tokenizer).train
    seen = Counter(origins(e for epoch in range(4) for e in train.read(epoch, 0, len(train))))
    assert {n for name, n in seen.items() if name[0] == "b"} == {3 * 1024 // 24}
    assert Counter(n for name, n in seen.items() if name[0] == "a") == {1: 976, 2: 24}


def test_weights_change_at_a_step(write, byte_tokenizer):
    first = TextSource(write("a.jsonl", rows(5)), weight=1, weight_from_step={5: 0})
    second = TextSource(write("b.jsonl", rows(5, "b")), weight=0, weight_from_step={5: 1})
    train = load_data([first, second], byte_tokenizer, batch_size=4).train
    # Steps 1 to 3 are the first epoch, so step 5 starts 4 examples into the second.
    seen = "".join(name[0] for epoch in (0, 1) for name in origins(train.read(epoch, 0, 10)))
    assert seen == "a" * 14 + "b" * 6


def test_a_fraction_is_split_off_reproducibly(write, byte_tokenizer):
    sources = [TextSource(write("a.jsonl", rows(50)))]
    data = load_data(sources, byte_tokenizer, eval=0.2, shuffle=False)
    train, held = ([int(name[8:]) for name in origins(part)] for part in (data.train, data.eval))
    assert (len(held), sorted(train + held), train) == (10, list(range(1, 51)), sorted(train))
    assert held != list(range(held[0], held[0] + 10))
    reseeded = load_data(sources, byte_tokenizer, eval=0.2, seed=5)
    assert origins(reseeded.eval) == origins(data.eval)
    assert sorted(origins(reseeded.train)) == sorted(origins(data.train))
    assert origins(load_data(sources, byte_tokenizer, eval=0.2, split_seed=1).eval) != origins(
        data.eval
    )
    assert len(load_data(sources, byte_tokenizer, eval=1e-9).eval) == 1
    with pytest.raises(DataError, match="one example"):
        load_data([TextSource(write("b.jsonl", rows(1)))], byte_tokenizer, eval=0.5)


def test_many_shards_are_shuffled_in_windows(byte_tokenizer, tmp_path):
    folder = shards(
        tmp_path / "t", [np.array([n % 256, n // 256]) for n in range(600)], chunk_size=2
    )
    data = load_data([TextSource(str(folder), TextOptions(max_length=2))], byte_tokenizer, eval=0.3)
    assert data.train.parts[0].shuffled_as()[1]
    seen = [json.dumps(e.input_ids.tolist()) for part in (data.train, data.eval) for e in part]
    assert len(set(seen)) == len(seen) == 600


def test_white_space_around_a_template_makes_another_entry(write, texts, byte_tokenizer):
    path = write("a.jsonl", rows(1))
    plain, spaced = (
        texts(path, dataclasses.replace(byte_tokenizer, templates={"default": template}))
        for template in (OTHER_TEMPLATE, f"\n{OTHER_TEMPLATE}")
    )
    assert spaced == [f"\n{plain[0]}"]


def test_clearing_spares_what_is_in_use_and_rows_from_memory(write, load, runs, tmp_path):
    others = "rows/rows-1.jsonl", "uploads/a/shard-1.bin", "downloads/files/mine/a.csv"
    kept, key = [write(f"cache/{name}", "x") for name in others], "a" * 32
    gone = [write(f"cache/downloads/{name}", "x") for name in (f"{key}.shard", f"files/{key}/a")]
    used, path = load(write("a.jsonl", rows(3))), write("b.jsonl", rows(4))
    fingerprint = load(path).train.fingerprint
    gc.collect()
    before = sum(cache_usage().values())
    assert 0 < clear_cache() == before - sum(cache_usage().values())
    assert [Path(name).exists() for name in (*kept, *gone)] == [True, True, True, False, False]
    assert len(list(used.train)) == 3
    assert (load(path).train.fingerprint, len(runs)) == (fingerprint, 3)


def test_the_entries_opened_longest_ago_make_room(write, load, runs, monkeypatch):
    def opened(name, days=1):
        load(files[name])
        gc.collect()
        for entry in tokenized_folder().iterdir():
            os.utime(entry, (then := entry.stat().st_mtime - days * 24 * 3600, then))

    files = {name: write(f"{name}.jsonl", [{"text": name * 2000}]) for name in "abcde"}
    used = load(files["a"])
    monkeypatch.setenv("MESHLOOM_CACHE_SIZE", str(int(3.5 * sum(cache_usage().values()))))
    for name in "bcbd":
        opened(name)
    assert (len(runs), len(list(used.train))) == (4, 1)
    for name, made in zip("abdc", (4, 4, 4, 5), strict=True):
        opened(name)
        assert len(runs) == made

    monkeypatch.delenv("MESHLOOM_CACHE_SIZE")
    opened("c", days=30)
    opened("c")
    opened("e")
    assert sum(entry.is_dir() for entry in tokenized_folder().iterdir()) == 3  # a, c and e
    monkeypatch.setenv("MESHLOOM_CACHE_SIZE", "lots")
    with pytest.raises(DataError, match="MESHLOOM_CACHE_SIZE='lots' is not a size"):
        opened("b")


def test_clearing_spares_an_entry_that_is_being_made(write):
    entry = Path(write(f"cache/tokenized/{'a' * 32}/partial", "x")).parent
    with build_lock(entry):
        assert clear_cache() == 0
    assert (clear_cache(), entry.exists()) == (1, False)
