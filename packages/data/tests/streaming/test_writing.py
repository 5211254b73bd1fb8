"""`Cache`, `optimize`, and publishing."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from meshloom.data import (
    Cache,
    DataError,
    ShardReader,
    ShardWriter,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
    optimize,
    verify,
)
from meshloom.data.reading.detect import is_dataset


def run(fn, inputs, folder, **options):
    optimize(fn, inputs, folder, **{"num_workers": 2, "chunk_size": 4, "verbose": False, **options})
    return list(ShardReader(folder))


def leftovers(folder):
    """What the folder holds beyond the index and the shards that it lists."""
    return len(list(folder.iterdir())) - 1 - len(ShardReader(folder).shard_rows)


def test_cache_writes_then_reads(tmp_path):
    cache = Cache(str(tmp_path), chunk_size=4)
    for i in [0, 2, 1, 3, 9, 5, 4]:
        cache[i] = {"i": i}
    with pytest.raises(DataError, match="Index 2"):
        cache[2] = {"i": 2}
    assert len(cache.done()) == 2
    assert not cache.filled
    cache.merge()
    cache.merge()
    assert (cache.filled, len(cache), cache[6]) == (True, 7, {"i": 9})
    assert [sample["i"] for sample in StreamingDataset(tmp_path)] == [0, 1, 2, 3, 4, 5, 9]
    assert leftovers(tmp_path) == 0
    with pytest.raises(DataError, match="done"):
        cache[10] = {"i": 10}
    with pytest.raises(DataError, match="already holds"):
        Cache(tmp_path)[0] = {"i": 0}


def test_cache_cuts_shards_by_bytes(tmp_path):
    cache = Cache(input_dir=tmp_path, chunk_bytes="10KB")
    for i in range(25):
        cache[i] = np.full(1000, i, np.uint8)
    cache.merge()
    assert ShardReader(tmp_path).shard_rows.tolist() == [10, 10, 5]


def test_cache_with_a_writer_on_each_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    caches = [Cache(tmp_path, chunk_size=3) for _ in range(2)]
    for rank, cache in enumerate(caches):
        monkeypatch.setenv("RANK", str(rank))
        for i in range(5 * rank, 5 * rank + 5):
            cache[i] = i
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(DataError, match=r"done\(\) of writer 1"):
        caches[0].merge(timeout=0.05)
    caches[1].done()
    caches[0].merge()
    monkeypatch.setenv("RANK", "1")
    caches[1].merge()
    assert list(ShardReader(tmp_path)) == list(range(10))


class Filling(torch.utils.data.IterableDataset):
    def __init__(self, cache):
        self.cache = cache

    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        self.cache[worker] = worker
        yield self.cache.done()


def test_cache_filled_by_loader_workers(tmp_path):
    cache = Cache(tmp_path)
    list(torch.utils.data.DataLoader(Filling(cache), num_workers=2))
    with pytest.raises(DataError, match=r"merge\(num_workers\)"):
        cache.merge()
    cache.merge(2)
    assert list(ShardReader(tmp_path)) == [0, 1]


@pytest.mark.parametrize("workers", [0, 1, 3, 40])
def test_optimize_keeps_the_order_of_its_inputs(workers, tmp_path):
    found = run(lambda i: (i, i**2), range(13), tmp_path, num_workers=workers, compression="zstd")
    assert found == [(i, i**2) for i in range(13)]
    assert leftovers(tmp_path) == 0


def test_generators_and_filters(tmp_path):
    def repeat(i):
        yield from [i] * i
        yield None

    assert run(repeat, range(6), tmp_path / "a") == [i for i in range(6) for _ in range(i)]
    assert run(lambda i: i if i % 2 else None, iter(range(6)), tmp_path / "b") == [1, 3, 5]
    with pytest.raises(DataError, match="no samples"):
        run(lambda i: None, [1], tmp_path / "c")


def test_spawned_workers(tmp_path):
    assert run(str, range(5), tmp_path / "a", start_method="spawn") == list("01234")
    with pytest.raises(DataError, match="top level"):
        run(lambda i: i, range(5), tmp_path / "b", start_method="spawn")


def test_other_inputs_and_options(tmp_path, write):
    source = StreamingDataset(write(range(7)))
    assert run(abs, source, tmp_path / "a", use_checkpoint=True) == list(range(7))
    loader = StreamingDataLoader(source, batch_size=3)
    assert run(lambda batch: int(batch.sum()), loader, tmp_path / "b") == [3, 12, 6]
    assert run(sum, range(7), tmp_path / "c", batch_size=3, reorder_files=False) == [3, 12, 6]
    assert len(run(abs, range(99), tmp_path / "d", fast_dev_run=True)) == 10
    pids = run(lambda i: os.getpid(), range(5), tmp_path / "e", weights=[4, 1, 1, 1, 1])
    assert pids[0] != pids[1] == pids[4]


def test_append_and_overwrite(tmp_path):
    run(abs, range(5), tmp_path, metadata={"a": 1})
    with pytest.raises(RuntimeError, match="mode='append' or mode='overwrite'"):
        run(abs, range(5), tmp_path)
    assert run(abs, range(5, 8), tmp_path, mode="append", compression="zstd") == list(range(8))
    assert ShardReader(tmp_path).metadata == {"a": 1}
    with pytest.raises(DataError, match="Sample 0: its value is str"):
        run(str, [1], tmp_path, mode="append")
    (tmp_path / "notes.txt").touch()
    assert run(str, range(2), tmp_path, mode="overwrite") == ["0", "1"]
    assert leftovers(tmp_path) == 1


def test_the_progress_bar_goes_to_standard_error(tmp_path, capfd):
    run(abs, range(30), tmp_path, verbose=True)
    out, err = capfd.readouterr()
    assert not out
    assert "30/30" in err


@pytest.mark.parametrize("workers", [1, 3])
def test_aligned_chunks_stay_together_when_shuffled(workers, tmp_path):
    run(abs, range(43), tmp_path, num_workers=workers, align_chunking=True)
    assert ShardReader(tmp_path).shard_rows.tolist() == [4] * 10 + [3]
    loader = StreamingDataLoader(StreamingDataset(tmp_path), batch_size=4, shuffle=True)
    batches = [batch.tolist() for batch in loader]
    assert all(len({i // 4 for i in batch}) == 1 for batch in batches)
    assert sorted(batches) != batches
    assert any(sorted(batch) != batch for batch in batches)


def test_token_blocks(tmp_path):
    def document(i):
        return torch.arange(10 * i, 10 * i + 10, dtype=torch.int32)

    run(document, range(5), tmp_path, num_workers=1, chunk_size=30, item_loader=TokensLoader())
    blocks = StreamingDataset(tmp_path, item_loader=TokensLoader(block_size=8))
    assert [block.tolist() for block in blocks] == [[*range(s, s + 8)] for s in (0, 8, 16, 30, 38)]
    with pytest.raises(DataError, match="1-D"):
        run(abs, [1], tmp_path / "a", item_loader=TokensLoader())


@pytest.mark.parametrize("how", ["exit 0", "kill", "raise"])
def test_a_writer_that_dies_fails_the_job_and_publishes_nothing(how, tmp_path):
    def fn(i):
        if i == 37 and how == "exit 0":
            os._exit(0)
        if i == 37 and how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return 1 / (i - 37)

    message = "Input 37 failed.*\n(.*\n)*ZeroDivisionError" if how == "raise" else "A worker died"
    with pytest.raises(RuntimeError, match=message):
        run(fn, range(60), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("index", [3, 5], ids=["within a worker", "between workers"])
def test_a_change_of_type_names_sample_and_field(index, tmp_path):
    with pytest.raises(DataError, match=f"Sample {index}: field 'x' is str"):
        run(lambda i: {"x": i if i < index else "a"}, range(10), tmp_path)
    assert not is_dataset(tmp_path)


KILLED_JOB = """
import os, sys, time
from meshloom.data import optimize

def fn(i):
    for part in range(3):
        if (i, part) == (5, 2):
            print(os.getpid(), flush=True)
            time.sleep(100)
        yield "first", i, part

optimize(fn, list(range(8)), sys.argv[1], num_workers=1, chunk_size=4, mode="overwrite",
         use_checkpoint=True, verbose=False)
"""


def kill_a_job(folder):
    command = [sys.executable, "-c", KILLED_JOB, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        while sum(p.read_text().count("\n") for p in folder.glob(".writing/*/journal")) < 4:
            time.sleep(0.01)
        job.kill()
        # The worker shares this pipe, so its end shows that the orphan has gone too.
        assert job.stdout.read() == b""


def second(i):
    for part in range(3):
        yield "second", i, part


@pytest.mark.parametrize(
    ("inputs", "use_checkpoint", "kept"), [(8, True, 16), (9, True, 0), (8, False, 0)]
)
def test_killed_while_overwriting_then_restarted(inputs, use_checkpoint, kept, write):
    folder = write(range(30))
    kill_a_job(folder)
    assert list(ShardReader(folder)) == list(range(30))
    options = {"num_workers": 1, "mode": "overwrite", "use_checkpoint": use_checkpoint}
    found = run(second, list(range(inputs)), folder, **options)
    assert found == [("first" if n < kept else "second", *divmod(n, 3)) for n in range(3 * inputs)]
    assert leftovers(folder) == 0


def test_a_restart_redoes_what_was_lost_or_torn(tmp_path):
    with pytest.raises(RuntimeError):
        run(lambda i: 1 / (13 - i) * 0 + i, range(16), tmp_path, num_workers=0, use_checkpoint=True)
    (journal,) = tmp_path.glob(".writing/*/journal")
    third = journal.read_text().splitlines()[2]
    next(p for p in journal.parent.glob("shard-*") if p.name[6:38] in third).write_bytes(b"x")
    found = run(lambda i: -float(i), range(16), tmp_path, num_workers=0, use_checkpoint=True)
    assert found == [*range(8), *range(-8, -16, -1)]


def test_a_kill_at_any_rename_leaves_the_old_data_set(write, monkeypatch):
    folder, rename = write(range(30)), Path.replace
    for survived in range(100):
        renames = iter(range(survived))

        def dying(path, target, renames=renames):
            if next(renames, None) is None:
                raise KeyboardInterrupt
            return rename(path, target)

        monkeypatch.setattr(Path, "replace", dying)
        try:
            write(range(5, 25), folder=folder, mode="overwrite")
            break
        except KeyboardInterrupt:
            assert list(ShardReader(folder)) == list(range(30))
    assert survived == 5
    assert list(ShardReader(folder)) == list(range(5, 25))
    assert leftovers(folder) == 0


def test_of_two_appends_at_once_the_second_is_refused(write):
    folder = write([0])
    first, late = (ShardWriter(folder, mode="append") for _ in range(2))
    first.write(1)
    late.write(2)
    first.close()
    with pytest.raises(DataError, match="Another job published"):
        late.close()
    assert list(ShardReader(folder)) == [0, 1]
    assert verify(folder).ok


def test_an_empty_data_set(write):
    dataset = StreamingDataset(write([]), shuffle=True)
    assert (len(dataset), list(dataset), list(StreamingDataLoader(dataset))) == (0, [], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_bytes": "1MB"}, "not both"),
        ({"chunk_size": 0}, "chunk_size=0"),
        ({"chunk_size": None, "chunk_bytes": "big"}, "not a size"),
        ({"chunk_size": None, "align_chunking": True}, "needs chunk_size"),
        ({"compression": "gzip"}, "Use 'zstd'"),
        ({"mode": "w"}, "mode='w'"),
        ({"num_workers": -1}, "0 or more"),
        ({"weights": [1]}, "1 weights for 2"),
        ({"encryption": "key"}, "'encryption' is not supported"),
        ({"item_loader": object()}, "item_loader"),
        ({"metadata": {"a": {1}}}, "must be JSON"),
        ({"input_dir": "http://127.0.0.1/a"}, "fetch_file"),
        ({"inputs": []}, "empty"),
        ({"inputs": "folder"}, "must be a sequence"),
        ({"inputs": [lambda: 0], "use_checkpoint": True}, "pickled"),
        ({"fn": 3}, "callable"),
        ({"folder": "http://127.0.0.1/a"}, "Cannot write"),
        ({"folder": __file__}, "Cannot write"),
    ],
)
def test_bad_arguments(options, message, tmp_path):
    with pytest.raises(DataError, match=message):
        run(**{"fn": abs, "inputs": [1, 2], "folder": tmp_path, **options})


def test_a_data_frame_is_not_taken_for_its_column_names(tmp_path):
    class Frame(list):
        iloc = columns = None

    with pytest.raises(DataError, match="to_dict"):
        run(str, Frame(["question", "answer"]), tmp_path)
