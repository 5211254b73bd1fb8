"""Object stores and web servers, all on loopback, and the download cache."""

import contextlib
import datetime
import itertools
import multiprocessing
import os
import shutil
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from meshloom.data import (
    Cache,
    DataError,
    ShardReader,
    ShardWriter,
    StreamingDataLoader,
    StreamingDataset,
    clear_cache,
    fetch_file,
    optimize,
    verify,
)
from meshloom.data.storage import files, holds
from meshloom.data.storage.files import list_files


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.*"))


def test_s3_write_append_overwrite_and_read(s3, tmp_path, flat):
    url, options = "s3://bucket/written", {"storage_options": s3.options}
    optimize(abs, range(30), url, num_workers=2, chunk_size=10, verbose=False, **options)
    with pytest.raises(DataError, match="already holds"):
        ShardWriter(url, **options)
    cache = Cache(url, mode="append", compression="zstd", **options)
    cache[0] = 30
    cache.merge()
    dataset = StreamingDataset(Path(url), tmp_path, shuffle=True, **options)
    assert sorted(flat(StreamingDataLoader(dataset, 4, num_workers=2))) == list(range(31))
    assert verify(url, s3.options).ok
    with ShardWriter(url, mode="overwrite", **options) as writer:
        writer.write("new")
    assert list(ShardReader(url, tmp_path, **options)) == ["new"]
    assert len(list_files(url, s3.options)) == 2


@pytest.mark.parametrize("mode", [None, "append"])
def test_s3_refuses_the_later_of_two_writers(mode, s3, write, tmp_path):
    url, options = f"s3://bucket/race-{mode}", {"storage_options": s3.options}
    if mode:
        write([], folder=url, **options)
    late = ShardWriter(url, mode=mode, **options)
    late.write(2)
    write([1], folder=url, mode=mode, **options)
    with pytest.raises(DataError, match="Another job published"):
        late.close()
    assert list(ShardReader(url, tmp_path, **options)) == [1]


def test_s3_restarts_in_the_middle_of_an_epoch(s3, write, tmp_path, flat):
    def make(location, **options):
        dataset = StreamingDataset(location, tmp_path, shuffle=True, shuffle_window=2, **options)
        dataset._reader.rows_per_read = 10
        return StreamingDataLoader(dataset, batch_size=5)

    local = write(range(200), folder=s3.folder / "restart")
    (s3.folder / "tables").mkdir()
    pq.write_table(pa.table({"a": range(9)}), s3.folder / "tables/a.parquet", row_group_size=4)
    write(range(200), folder="s3://bucket/restart", storage_options=s3.options)
    batches = iter(make("s3://bucket/restart", storage_options=s3.options))
    head = flat(itertools.islice(batches, 3))
    s3.kill()
    assert len(list(tmp_path.glob("*.shard"))) < 10
    restart = threading.Thread(target=s3.start)
    restart.start()
    try:
        assert head + flat(batches) == flat(make(local))
    finally:
        restart.join()
    tables = StreamingDataset("s3://bucket/tables", tmp_path, storage_options=s3.options)
    assert [sample["a"] for sample in tables] == list(range(9))


def test_s3_credentials_from_the_environment_a_profile_or_none(s3, write, tmp_path, monkeypatch):
    import botocore.config

    from meshloom.data.storage.client import connect

    url = write([1], folder="s3://bucket/keys", storage_options=s3.options)
    endpoint = {"endpoint_url": s3.options["endpoint_url"]}
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED, region_name="eu-west-1")
    config = connect(url, {**endpoint, "config": unsigned}).config
    assert (config["skip_signature"], config["region"]) == ("true", "eu-west-1")
    keys = tmp_path / "credentials"
    keys.write_text("[work]\naws_access_key_id = test\naws_secret_access_key = test\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    profile = {"profile_name": "work"}
    assert StreamingDataset(url, storage_options=endpoint, session_options=profile)[0] == 1
    with pytest.raises(DataError, match="Cannot load AWS credentials"):
        StreamingDataset(url, storage_options={**endpoint, "profile_name": "absent"})
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    assert StreamingDataset(url)[0] == 1
    with pytest.raises(DataError, match="storage_options"):
        StreamingDataset(url, storage_options={**endpoint, "colour": "red"})
    with pytest.raises(DataError, match="Found no data set"):
        StreamingDataset("s3://bucket/absent")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_gcs_and_azure_downloads(scheme, web, write, tmp_path):
    """Both services serve an object at ENDPOINT/BUCKET/KEY, which is all that reading needs."""
    write(range(25), folder=tmp_path / "bucket" / "data")
    web.etags = True
    options = {"gs": {"base_url": web.url}, "az": {"endpoint": web.url, "account_name": "test"}}
    storage = {**options[scheme], "skip_signature": True}
    dataset = StreamingDataset(f"{scheme}://bucket/data", tmp_path / "c", storage_options=storage)
    assert list(dataset) == list(range(25))


@pytest.mark.parametrize("fault", ["flip", "short", "hang up", "busy"])
@pytest.mark.parametrize("max_cache_size", [None, 1])
def test_a_bad_download_is_repeated(fault, max_cache_size, web, write, tmp_path):
    folder = write(range(10))
    (shard,) = folder.glob("shard-*")
    web.faults[shard.name] = [fault, fault]
    reader = ShardReader(f"{web.url}/{folder.name}", tmp_path / "cache", max_cache_size)
    assert list(reader) == list(range(10))
    assert web.gets[shard.name] == 3


def test_damage_in_the_cache_is_mended_and_at_the_source_is_named(web, write, flip, tmp_path):
    folder, cache = write(range(10)), tmp_path / "cache"
    url, (shard,) = f"{web.url}/{folder.name}", folder.glob("shard-*")
    list(ShardReader(url, cache))
    flip(next(cache.glob("*.shard")), 0)
    assert list(ShardReader(url, cache)) == list(range(10))
    flip(shard, 0)
    assert not verify(url).ok
    with pytest.raises(DataError, match=f"{url}/{shard.name} is damaged"):
        list(ShardReader(url, cache / "other"))
    shard.unlink()
    with pytest.raises(DataError, match=f"{shard.name} is missing"):
        list(ShardReader(url, cache / "other"))


def test_a_server_that_stays_down_gives_one_clear_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        options = {"retry_config": {"retry_timeout": datetime.timedelta(seconds=0.2)}}
        with pytest.raises(DataError, match=r"Cannot access http://127.*/index\.json") as caught:
            ShardReader(f"http://127.0.0.1:{unused.getsockname()[1]}/a", storage_options=options)
    assert "Debug" not in str(caught.value)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("shards_that_fit", [0.5, 3, 15])
def test_a_shuffle_does_not_thrash_a_bounded_cache(shards_that_fit, window, web, write, tmp_path):
    folder, cache = write((np.full(500, i) for i in range(300)), 10), tmp_path / "cache"
    limit = int(shards_that_fit * next(folder.glob("shard-*")).stat().st_size)
    options = {"shuffle": True, "shuffle_window": window, "max_cache_size": limit}
    dataset = StreamingDataset(f"{web.url}/{folder.name}", cache, **options)
    dataset._reader.rows_per_read = 10
    (cache / "mine.txt").touch()
    seen = []
    for batch in StreamingDataLoader(dataset, batch_size=5):
        seen += batch[:, 0].tolist()
        with dataset._reader.pool._cache._lock("folder"):
            assert sum(s.st_size for _, s in dataset._reader.pool._cache._files()) <= limit
    assert cached_bytes(cache) <= limit
    assert seen == [sample[0] for sample in StreamingDataset(folder, **options)]
    assert web.gets.total() - web.gets["index.json"] == 30
    assert (cache / "mine.txt").exists()


def test_shards_are_prefetched_and_kept_for_later_jobs(web, write, tmp_path):
    folder, cache = write(range(100)), tmp_path / "cache"
    samples = iter(StreamingDataset(f"{web.url}/{folder.name}", cache, max_pre_download=3))
    next(samples)
    deadline = time.monotonic() + 30
    while len(list(cache.glob("*.shard"))) < 4:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    list(samples)
    assert list(StreamingDataset(f"{web.url}/{folder.name}", cache)) == list(range(100))
    assert {count for name, count in web.gets.items() if name != "index.json"} == {1}


def test_a_small_split_downloads_few_shards(web, write, tmp_path):
    dataset = StreamingDataset(f"{web.url}/{write(range(400)).name}", tmp_path, shuffle_window=4)
    assert len(list(dataset.train_test_split([0.9, 0.05])[1])) == 20
    assert len(web.gets) == 1 + 4


def read_all(url, cache, seed):
    dataset = StreamingDataset(url, cache, shuffle=True, seed=seed, max_cache_size=400)
    assert sorted(dataset) == list(range(40))


def test_two_jobs_share_a_cache_that_a_killed_one_left(web, write, tmp_path):
    url, cache = f"{web.url}/{write(range(40)).name}", tmp_path / "cache"
    cache.mkdir()
    (cache / f"{'0' * 32}.partial").write_bytes(bytes(400))
    # Forked after this process has used obstore, which by itself would hang in the child.
    ShardReader(url, cache)
    context = multiprocessing.get_context("fork")
    jobs = [context.Process(target=read_all, args=(url, cache, seed)) for seed in range(2)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0, 0]
    assert 0 < cached_bytes(cache) <= 400
    assert not list(cache.glob("*.partial"))


def test_errors_reach_a_forked_worker_of_torchs_loader(web, write, tmp_path):
    folder = write(range(5))
    dataset = StreamingDataset(f"{web.url}/{folder.name}", tmp_path / "cache")
    shutil.rmtree(folder)
    with pytest.raises(DataError, match="is missing"):
        list(torch.utils.data.DataLoader(dataset, num_workers=1))


def _fetch_and_wait(url, line):
    line.send(fetch_file(url))
    line.recv()


@contextlib.contextmanager
def a_job_that_fetched(url):
    """Yield the copy's path, and then kill the job."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (job := context.Process(target=_fetch_and_wait, args=(url, theirs))).start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        job.kill()
        job.join()


def test_downloads_make_room_but_not_with_those_in_use(web, tmp_path, monkeypatch):
    def fetched_earlier(name, days):
        path = fetch_file(f"{web.url}/{name}")
        os.utime(path.parent, (then := time.time() - days * 24 * 3600, then))
        holds.release(path.parents[1])
        files._prune_once.cache_clear()
        return path

    monkeypatch.setenv("MESHLOOM_CACHE", str(tmp_path / "cache"))
    for name in "abcdef":
        (tmp_path / name).write_text(name * 1000)
    with a_job_that_fetched(f"{web.url}/a"):
        a, b, c = fetched_earlier("a", 40), fetched_earlier("b", 40), fetched_earlier("c", 3)
        assert (a.exists(), b.exists()) == (True, False)
        d = fetched_earlier("d", 2)
        assert (fetched_earlier("c", 1), web.gets["c"]) == (c, 1)
        monkeypatch.setenv("MESHLOOM_CACHE_SIZE", "2500")
        e = fetch_file(f"{web.url}/e")
        assert [path.exists() for path in (a, c, d, e)] == [True, True, False, True]
        assert clear_cache() >= 2000
        assert [path.exists() for path in (a, c, e)] == [True, False, False]
    assert clear_cache() >= 1000
    assert not [path for path in a.parents[1].rglob("*") if path.is_file() and path.stat().st_size]


def test_the_files_of_a_data_set_do_not_evict_each_other(web, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CACHE_SIZE", "1")
    urls, cache = [f"{web.url}/{name}" for name in "ab"], tmp_path / "cache"
    for name in "ab":
        (tmp_path / name).write_text(name * 10)
    fetch_file(urls[1], cache)
    holds.release(cache / "files")
    files._prune_once.cache_clear()
    assert [path.read_text()[0] for path in files.fetch_files(urls, cache)] == ["a", "b"]
    assert web.gets["b"] == 1
    with pytest.raises(DataError, match="Cannot keep downloads in"):
        fetch_file(urls[0], tmp_path / "a" / "cache")


def test_fetch_file_downloads_only_what_changed(web, tmp_path):
    source, url, cache = tmp_path / "my data.csv", f"{web.url}/my%20data.csv", tmp_path / "cache"
    source.write_text("a")
    assert fetch_file(url, cache) == fetch_file(url, cache)
    assert (fetch_file(url, cache).name, web.gets[source.name]) == (source.name, 1)
    source.write_text("b")
    os.utime(source, (1e9, 1e9))
    assert fetch_file(url, cache).read_text() == "b"
    assert fetch_file(source) == source
    for bad, message in [(f"{url}x", "not exist"), (web.url, "no file"), (f"{url}?a=1", "query")]:
        with pytest.raises(DataError, match=message):
            fetch_file(bad, cache)
    with pytest.raises(DataError, match="another cache_dir"):
        ShardReader(f"{web.url}/{write_one(tmp_path)}", source)


def write_one(root):
    with ShardWriter(root / "one") as writer:
        writer.write(1)
    return "one"
