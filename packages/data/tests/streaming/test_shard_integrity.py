"""Damage is noticed and named, and what format 1 stored stays readable."""

import json
import pickle
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from meshloom.data import (
    CombinedStreamingDataset,
    DataError,
    ParallelStreamingDataset,
    ShardReader,
    StreamingDataLoader,
    StreamingDataset,
    verify,
)
from meshloom.data.reading.detect import is_dataset

FORMAT_1 = Path(__file__).with_name("format1")


def format_1_sample(i):
    return {
        "int": i,
        "text": "é" * i,
        "pair": (i / 2, bytes([i])),
        "maybe": None if i % 2 else True,
        "ids": np.arange(i, dtype=np.uint16),
        "grid": torch.full((i % 2 + 1, 2), i, dtype=torch.bfloat16),
        "fixed": np.full(2, i, np.float32),
        "list": [i, {"k": b"v"}],
    }


def test_format_1_still_opens(assert_same):
    """Never rewrite these files. The first two shards are plain and the third is compressed."""
    reader = ShardReader(FORMAT_1)
    assert_same(list(reader), [format_1_sample(i) for i in range(9)])
    assert reader.metadata == {"note": "format 1"}
    assert verify(FORMAT_1).ok


def test_a_state_of_version_1_still_resumes():
    loader = StreamingDataLoader(StreamingDataset(FORMAT_1, shuffle=True), collate_fn=list)
    loader.load_state_dict(json.loads(FORMAT_1.with_name("state1.json").read_text()))
    assert [batch[0]["int"] for batch in loader] == [2, 7, 0, 1, 6, 4]


def test_a_state_of_version_1_over_several_sources_still_resumes():
    most, rest = StreamingDataset(FORMAT_1, shuffle=True).train_test_split([0.6, 0.4])
    mixed = CombinedStreamingDataset([most, rest], weights=[1, 2], iterate_over_all=False)
    loader = StreamingDataLoader(ParallelStreamingDataset([mixed, range(9)]), collate_fn=list)
    loader.load_state_dict(json.loads(FORMAT_1.with_name("state1-mixed.json").read_text()))
    assert [(sample["int"], number) for ((sample, number),) in loader] == [(1, 1), (6, 2)]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_byte_of_a_shard_is_covered(compression, write, flip):
    folder = write([{"a": i, "b": "x" * i} for i in range(4)], compression=compression)
    (shard,) = folder.glob("shard-*")
    for offset in range(shard.stat().st_size):
        flip(shard, offset)
        with pytest.raises(DataError, match=f"{shard.name} is damaged"):
            list(ShardReader(folder))
        flip(shard, offset)


def test_no_flipped_bit_of_the_manifest_goes_unnoticed(write):
    index = write([{"a": 1}]) / "index.json"
    sound = index.read_bytes()
    for offset in range(len(sound)):
        index.write_bytes(sound[:offset] + bytes([sound[offset] ^ 1]) + sound[offset + 1 :])
        with pytest.raises(DataError, match=r"index\.json|shard format"):
            ShardReader(index.parent)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: np.full(3000, i),
        lambda i: bytes([i]) * 24_000,
        lambda i: np.full(100, i),
        lambda i: bytes([i]) * 40_000,
    ],
    ids=["wide", "spans", "narrow", "large cells"],
)
def test_a_damaged_block_of_a_mapped_shard_is_never_served(make, write, flip, assert_same):
    count = 2_400_000 // len(bytes(make(0)))
    folder = write((make(i % 256) for i in range(count)), count)
    (shard,) = folder.glob("shard-*")
    flip(shard, 1_510_000)
    reader = ShardReader(folder)
    assert_same(reader[0], make(0))
    reader.pool.use(0, lambda opened: opened.warm())
    with pytest.raises(DataError, match=shard.name):
        reader[1_510_000 // len(bytes(make(0)))]
    with pytest.raises(DataError, match=shard.name):
        list(StreamingDataLoader(StreamingDataset(folder, shuffle=True), batch_size=2))
    assert not verify(folder).ok


def test_large_shards_stream_whole(write):
    folder = write((np.full(2000, i) for i in range(700)), 70)
    loader = StreamingDataLoader(StreamingDataset(folder, shuffle=True, shuffle_window=2), 4)
    rows = torch.cat(list(loader))
    assert torch.equal(rows[rows[:, 0].argsort()], torch.arange(700)[:, None].expand(-1, 2000))


@pytest.mark.parametrize("workers", [0, 1])
def test_large_cells_among_small_ones(workers, write):
    samples = [
        (i, bytes([i]) * size, [bytes(size)]) for i, size in enumerate([60_000] * 40 + [0] * 9)
    ]
    folder = write(samples, 20)
    assert ShardReader(folder).read(range(39, 0, -1)) == samples[39:0:-1]
    dataset = StreamingDataset(folder, shuffle=True)
    loader = StreamingDataLoader(dataset, 10, num_workers=workers, collate_fn=list)
    assert sorted(sample for batch in loader for sample in batch) == samples
    unread = pickle.loads(pickle.dumps(ShardReader(folder)._read_columns([0])))
    shutil.rmtree(folder)
    with pytest.raises(DataError, match=r"shard-.*cannot be read"):
        unread.samples()


def test_more_maps_than_the_limit_on_open_files(write):
    reader = ShardReader(write((bytes([i]) * 2**20 for i in range(24)), 1))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with Path(__file__).open() as file:
        resource.setrlimit(resource.RLIMIT_NOFILE, (file.fileno() + 12, limits[1]))
    try:
        assert [sample[0] for sample in reader.read(range(24))] == list(range(24))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_short_and_missing_shards_are_named(write):
    folder = write(range(40))
    short, missing, *_ = sorted(folder.glob("shard-*"))
    short.write_bytes(short.read_bytes()[:-1])
    with pytest.raises(DataError, match=f"{short.name} is damaged: it has .* bytes"):
        list(StreamingDataset(folder))
    missing.unlink()
    report = verify(folder, verbose=True)
    assert (report.ok, report.shards, report.rows, len(report.problems)) == (False, 4, 40, 2)
    assert any(f"{missing.name} is missing" in problem for problem in report.problems)


def test_a_newer_format_is_refused(write):
    index = write([1]) / "index.json"
    index.write_text(json.dumps({**json.loads(index.read_text()), "version": 2}))
    with pytest.raises(DataError, match=r"format 2.*Upgrade"):
        ShardReader(index.parent)


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"chunks": 3}', "[" * 100_000])
def test_a_foreign_index_is_refused(content, tmp_path):
    (tmp_path / "index.json").write_text(content)
    assert not is_dataset(tmp_path)
    with pytest.raises(DataError, match=r"index\.json"):
        ShardReader(tmp_path)


def test_a_location_without_data(tmp_path):
    (tmp_path / "file").touch()
    for location in (tmp_path, tmp_path / "absent", tmp_path / "file", tmp_path / "*.parquet"):
        assert not is_dataset(location)
        with pytest.raises(FileNotFoundError, match="Found no data set"):
            StreamingDataset(location)
    with pytest.raises(DataError, match="use a folder"):
        StreamingDataset("ftp://127.0.0.1/data")
    with pytest.raises(DataError, match="Expected a path"):
        StreamingDataset(None)


def test_the_fingerprint_follows_content_not_place(write):
    prints = [ShardReader(write(range(n))).fingerprint for n in (20, 20, 21)]
    assert prints[0] == prints[1] != prints[2]


def test_writing_and_reading_import_no_heavy_library(tmp_path):
    script = f"""
import sys, meshloom.data as data
assert "numpy" not in sys.modules and "Cache" in dir(data) and not hasattr(data, "nothing")
data.optimize(str, range(9), {str(tmp_path)!r}, num_workers=0, verbose=False)
reader = data.ShardReader({str(tmp_path)!r})
assert len(reader.read(range(8, -1, -1))) == 9
assert not {{"torch", "pyarrow", "obstore", "meshloom.core"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
