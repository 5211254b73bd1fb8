"""LitData's data sets and Parquet files, read in place and converted."""

import collections
import contextlib
import datetime
import fractions
import json
import pickle

import litdata
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from litdata.streaming import Cache as TheirCache
from PIL import Image

from meshloom.data import (
    DataError,
    ShardReader,
    ShardWriter,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
    convert,
    verify,
)
from meshloom.data.reading.detect import is_dataset

SAMPLES = {
    "int": lambda i: i,
    "scalars": lambda i: (i, i / 3, i % 2 == 0, "é" * i, bytes([i]) * i),
    "arrays": lambda i: {
        "flat": np.arange(i + 2, dtype=np.uint16),
        "grid": np.full((2, i + 1), i / 3),
        "tensor": torch.arange(i + 2),
        "matrix": torch.full((2, 3), i / 3),
    },
    "arrow": lambda i: {"id": i, "text": "x" * i, "tags": ["a"] * (i + 1), "raw": b"\0"},
    "json leaves": lambda i: {
        "array": np.ones(2),
        "numbers": list(range(i + 1)),
        "words": ["a", "é"],
        "floats": [0.5] * (i + 1),
        "rows": [{"a": i, "b": "x", "c": None, "d": 0.5, "e": True}] * 2,
        "deep": [{"k": i, "r": {"s": "x", "f": 1.5, "t": True, "n": None}, "l": [True, False]}],
        "mixed": [i, "a"],
    },
    "image": lambda i: {"image": Image.new("RGB", (2 + i, 3), (i, 2, 3)), "label": i},
    "tree": lambda i: (
        i,
        collections.OrderedDict(a=[np.ones(3), torch.ones(2)]),
        collections.deque([b"a"], 3),
    ),
}
COMPRESSIONS = [None, "chunk", "batch", "sample"]


@pytest.fixture
def theirs(tmp_path):
    def write(samples, level=None, **options):
        if level:
            options |= {"compression": "zstd", "compression_level": level}
        if level == "batch":
            options["compression_batch_size"] = 3
        cache = TheirCache(str(tmp_path / "theirs"), **{"chunk_size": 7, **options})
        for index, sample in enumerate(samples):
            cache[index] = sample
        cache.done()
        cache.merge()
        return tmp_path / "theirs"

    return write


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("level", COMPRESSIONS)
@pytest.mark.parametrize("name", SAMPLES)
def test_what_litdata_wrote_reads_back_equal(name, level, theirs, assert_same):
    samples = list(map(SAMPLES[name], range(17)))
    folder = theirs(samples, level)
    assert is_dataset(folder)
    assert_same(list(StreamingDataset(folder)), samples)
    reader = pickle.loads(pickle.dumps(ShardReader(folder)))
    assert_same(reader.read([16, 0, 8, 1]), [samples[i] for i in (16, 0, 8, 1)])
    assert verify(folder).ok


@pytest.mark.parametrize("level", [None, "chunk"])
@pytest.mark.parametrize("kind", [np, torch])
def test_token_chunks_give_litdatas_blocks(kind, level, theirs, assert_same, tmp_path):
    documents = [kind.arange(100 * i, 100 * i + 5 + i, dtype=kind.int32) for i in range(12)]
    folder = theirs(documents, level, item_loader=litdata.TokensLoader(), chunk_size=40)
    expected = litdata.StreamingDataset(str(folder), item_loader=litdata.TokensLoader(8))
    expected = [kind.asarray(block.tolist(), dtype=kind.int32) for block in expected]
    for loader in (TokensLoader(8), litdata.TokensLoader(block_size=8)):
        assert_same(list(StreamingDataset(folder, item_loader=loader)), expected)
    assert_same(list(StreamingDataset(folder)), documents)
    assert convert(folder, tmp_path / "ours", block_size=8, verbose=False) == len(expected) > 10
    assert_same(list(ShardReader(tmp_path / "ours")), expected)


def test_jpegs_become_tensors(theirs, tmp_path):
    Image.new("RGB", (5, 4), "red").save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        single, several = ShardReader(theirs([(image, litdata.JpegArray([image, image]))]))[0]
        for tensor in (single, *several):
            assert np.array_equal(tensor.permute(1, 2, 0), np.asarray(image))
    assert len(several) == 2


def test_litdatas_pickles_load_only_on_request(theirs):
    folder = theirs([(1, fractions.Fraction(1, 3))])
    with pytest.raises(DataError, match="allow_pickle=True"):
        list(StreamingDataset(folder))
    assert verify(folder).ok
    assert StreamingDataset(folder, allow_pickle=True)[0] == (1, fractions.Fraction(1, 3))


def test_a_defaultdict_imports_nothing(theirs):
    folder = theirs([(1, collections.defaultdict(list, a=np.ones(2)))])
    index = folder / "index.json"
    index.write_text(index.read_text().replace('\\"builtins\\"', '\\"no_such_module\\"'))
    assert "no_such_module" in index.read_text()
    assert ShardReader(folder)[0][1]["a"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index["chunks"][0].update(filename="../x.bin"), "outside the folder"),
        (lambda index: index["chunks"][0].update(chunk_size=-1), "count is not valid"),
        (lambda index: index["chunks"][0].update(chunk_size=2), "3 samples instead of 2"),
        (lambda index: index["config"].update(encryption={"level": "chunk"}), "is encrypted"),
        (lambda index: index["config"].update(item_loader="TemporalArrayLoader"), "not supported"),
        (lambda index: index["config"].update(data_format=["custom"]), "serializer 'custom'"),
        (lambda index: index["config"].update(data_format=["bool"]), "does not match the types"),
    ],
)
def test_an_index_that_cannot_be_followed(change, message, theirs):
    folder = theirs([1, 2, 3])
    edit_index(folder, change)
    with pytest.raises(DataError, match=message):
        list(ShardReader(folder))


@pytest.mark.parametrize("level", COMPRESSIONS)
@pytest.mark.parametrize("name", ["arrow", "json leaves"])
def test_damaged_chunks_never_crash_the_reader(name, level, theirs, flip):
    """Without checksums a changed value may pass, but any failure must be a clear one."""
    folder = theirs(map(SAMPLES[name], range(3)), level)
    (chunk,) = folder.glob("*.bin")
    for offset in range(0, chunk.stat().st_size, 11):
        flip(chunk, offset)
        with contextlib.suppress(DataError):
            assert len(list(ShardReader(folder))) == 3
        flip(chunk, offset)
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(DataError, match=f"{chunk.name} is damaged"):
        list(ShardReader(folder))


def test_litdata_under_workers_and_converted(theirs, tmp_path, assert_same):
    samples = list(map(SAMPLES["arrays"], range(17)))
    folder = theirs(samples)
    loader = StreamingDataLoader(StreamingDataset(folder), 17, num_workers=1, collate_fn=list)
    assert_same(list(loader), [samples])
    with pytest.raises(DataError, match="meshloom data convert"):
        ShardWriter(folder, mode="append")
    with pytest.raises(DataError, match="in place"):
        convert(folder, folder)
    with pytest.raises(DataError, match="token chunks"):
        ShardReader(folder, block_size=4)
    assert convert(folder, tmp_path / "ours", compression="zstd") == 17
    assert_same(list(ShardReader(tmp_path / "ours")), samples)


def row(i):
    return {
        "id": i,
        "text": None if i % 5 == 0 else f"row {i % 3}",
        "ids": list(range(i % 4)),
        "record": None if i % 7 == 3 else {"a": i / 2},
        "when": datetime.datetime(2020, 1, 1, 0, i % 60),
    }


@pytest.fixture
def parquet(tmp_path):
    folder = tmp_path / "parquet"
    (folder / "part").mkdir(parents=True)
    for name, start in [("a.parquet", 0), ("b.parquet", 25), ("part/c.parquet", 50)]:
        table = pa.Table.from_pylist([row(i) for i in range(start, start + 25)])
        pq.write_table(table, folder / name, row_group_size=10, write_page_checksum=True)
    (folder / "_SUCCESS").touch()
    (folder / ".a.parquet").touch()
    return folder


def test_parquet_folders_files_and_globs(parquet, web, tmp_path):
    rows = [row(i) for i in range(75)]
    assert list(StreamingDataset(parquet)) == rows
    assert sorted(StreamingDataset(parquet, shuffle=True), key=lambda r: r["id"]) == rows
    assert list(StreamingDataset(parquet / "*.parquet")) == rows[:50]
    assert list(StreamingDataset(parquet / "**" / "[bc].parquet")) == rows[25:]
    assert list(StreamingDataset(parquet / "b.parquet")) == rows[25:50]
    assert list(StreamingDataset(f"{web.url}/parquet/b.parquet", tmp_path / "c")) == rows[25:50]
    assert convert(parquet, tmp_path / "ours", verbose=False) == 75
    assert list(ShardReader(tmp_path / "ours")) == rows


def test_parquet_with_a_long_footer_and_litdatas_index(tmp_path):
    pq.write_table(pa.table({"a": range(1000)}), tmp_path / "a.parquet", row_group_size=1)
    index = {"config": {"item_loader": "ParquetLoader"}, "chunks": [{"filename": "a.parquet"}]}
    (tmp_path / "index.json").write_text(json.dumps(index))
    assert ShardReader(tmp_path)[999] == {"a": 999}


def test_bad_parquet_files_are_named(parquet, flip):
    with pytest.raises(DataError, match="holds Parquet"):
        ShardReader(parquet, block_size=4)
    flip(parquet / "b.parquet", 40)
    (problem,) = verify(parquet).problems
    assert "b.parquet is damaged: row group 0" in problem
    pq.write_table(pa.Table.from_pylist([{**row(1), "id": "1"}]), parquet / "b.parquet")
    with pytest.raises(DataError, match=r"'id' is int64 in a\.parquet but string in b\.parquet"):
        ShardReader(parquet)
    (parquet / "b.parquet").write_text("version https://git-lfs")
    with pytest.raises(DataError, match=r"b\.parquet is not a whole Parquet file"):
        ShardReader(parquet)


def test_parquet_files_behind_links_are_read_or_missed_aloud(tmp_path):
    for name in ("set", "elsewhere"):
        (tmp_path / name).mkdir()
        pq.write_table(pa.table({"from": [name]}), tmp_path / name / "a.parquet")
    (tmp_path / "set/more").symlink_to(tmp_path / "elsewhere")
    assert [row["from"] for row in ShardReader(tmp_path / "set")] == ["set", "elsewhere"]
    (tmp_path / "set/b.parquet").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match=r"b\.parquet"):
        ShardReader(tmp_path / "set")
