"""A run whose hosts share only its `checkpoint.url`."""

import shutil

import pytest

import support
from meshloom.core import api
from meshloom.core.checkpoint import lease
from meshloom.core.checkpoint.run_folder import RunFolder
from support import SGD

QUIET = "callbacks.progress.enable=false"
WEIGHTS = "export/model.safetensors"


def _on_host(tmp_path, host, *keys):
    """Train on a machine that sees only its own disk and the url. The disk is then put away."""
    disk, away = tmp_path / "disks" / host, tmp_path / host
    disk.parent.mkdir(exist_ok=True)
    away.rename(disk) if away.exists() else disk.mkdir()
    keys = *SGD, QUIET, f"checkpoint.url={tmp_path / 'url'}", *keys
    try:
        support.train(support.tiny_recipe(disk, "lr_schedule.decay_steps=9", *keys))
    finally:
        disk.rename(away)
    return away / "run"


def test_a_run_moves_between_machines_by_its_url_alone(tmp_path):
    first = _on_host(tmp_path, "a", "train.steps=2")
    (first / "export/mine.txt").write_text("private")
    with pytest.raises(api.UserError, match=r"Choose another output and checkpoint\.url"):
        _on_host(tmp_path, "b", "optimizer.lr=0.5")
    assert not RunFolder(tmp_path / "b/run").exists()
    second = _on_host(tmp_path, "b", "train.steps=4")
    assert RunFolder(second).facts()["id"] == RunFolder(first).facts()["id"]
    _on_host(tmp_path, "a", "train.steps=4")  # with metrics and an export that are out of date
    unbroken = support.train(support.tiny_recipe(tmp_path / "unbroken", *SGD, "train.steps=4"))
    for run in (first, second, tmp_path / "url/run-folder"):
        assert support.metrics(run) == support.metrics(unbroken)
        assert (run / WEIGHTS).read_bytes() == (unbroken / WEIGHTS).read_bytes()
    assert not (tmp_path / "url/run-folder/export/mine.txt").exists()
    assert RunFolder(first).facts()["restarts"] == []


def test_a_url_has_one_writer_on_any_number_of_disks(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.0)

    def job(name):
        (tmp_path / name).mkdir()
        return lease.Lease(RunFolder(tmp_path / name), str(tmp_path / "url"))

    holder, late, heir = job("holder"), job("late"), job("heir")
    late.wait_until_free(is_elastic=False)
    holder.take(by_force=False)
    for step in (late.check_still_free, lambda: late.take(by_force=False)):
        with pytest.raises(api.UserError, match=r"Another job is writing.*holder"):
            step()
    with pytest.raises(api.UserError, match=r"Another job is writing.*holder"):
        _on_host(tmp_path, "other")
    holder._ended.set()  # as if it were frozen
    holder._renewing.join()
    heir.wait_until_free(is_elastic=True)
    heir.take(by_force=False)
    with pytest.raises(api.RunError, match="has taken over"):
        holder.check()
    holder.close()
    heir.check()
    heir.close()
    monkeypatch.setattr(lease.time, "sleep", None)
    late.wait_until_free(is_elastic=False)


def _contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def _steps(run):
    return [step for step, _ in support.metrics(run)]


def test_a_stale_disk_takes_the_metrics_from_a_url_that_has_moved(tmp_path):
    _on_host(tmp_path, "a", "train.steps=1")
    _on_host(tmp_path, "b", "train.steps=2")
    moved = (tmp_path / "url").rename(tmp_path / "moved")
    run = _on_host(tmp_path, "a", "train.steps=3", f"checkpoint.url={moved}")
    assert _steps(run) == _steps(moved / "run-folder") == [1, 2, 3]

    # The other way round: the checkpoints come back to a url whose copy is the stale one.
    shutil.copytree(moved, tmp_path / "url")
    _on_host(tmp_path, "a", "train.steps=4", f"checkpoint.url={moved}")
    _on_host(tmp_path, "a", "train.steps=4", f"checkpoint.url={moved}")
    shutil.copytree(moved / "step-4", tmp_path / "url/step-4")
    _on_host(tmp_path, "a", "train.steps=5")
    assert _steps(run) == _steps(tmp_path / "url/run-folder") == [1, 2, 3, 4, 5]


def test_another_run_in_the_output_is_not_mixed_with_the_urls(tmp_path):
    other = _on_host(tmp_path, "a", "train.steps=1", "optimizer.lr=0.5", "checkpoint.url=null")
    _on_host(tmp_path, "b", "train.steps=2")
    before = _contents(other) | _contents(tmp_path / "url")
    with pytest.raises(api.UserError, match="holds another run than the one at"):
        _on_host(tmp_path, "a", "train.steps=3")
    assert _contents(other) | _contents(tmp_path / "url") == before


def test_an_export_at_the_url_outlives_its_checkpoints(tmp_path):
    url = tmp_path / "url"
    last = (_on_host(tmp_path, "a", "train.steps=2") / WEIGHTS).read_bytes()
    shutil.rmtree(url / "step-2")
    earlier = _on_host(tmp_path, "b", "train.steps=1")
    assert (url / "run-folder/export-of-step-2/model.safetensors").read_bytes() == last
    assert (url / "run-folder" / WEIGHTS).read_bytes() == (earlier / WEIGHTS).read_bytes() != last

    shutil.rmtree(url / "step-1")
    before = _contents(url)
    for keys in ([], ["optimizer.lr=0.5"]):
        with pytest.raises(api.UserError, match="had reached step 1, and its checkpoints are gone"):
            _on_host(tmp_path, "c", *keys)
    assert _contents(url) == before

    shutil.rmtree(url / "run-folder")
    _on_host(
        tmp_path, "c", "train.steps=1", "optimizer.lr=0.5", "checkpoint.allow_changes=[output]"
    )
    stale = _on_host(tmp_path, "b", "train.steps=1", "optimizer.lr=0.5")
    assert (stale / "export.kept-1/model.safetensors").read_bytes() == before[
        url / "run-folder" / WEIGHTS
    ]


def test_a_holder_that_was_only_slow_keeps_its_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.0)
    (tmp_path / "other").mkdir()
    slow, eager = (
        lease.Lease(RunFolder(p), str(tmp_path / "url")) for p in (tmp_path, tmp_path / "other")
    )
    slow._write()
    eager.wait_until_free(is_elastic=False)
    eager.check_still_free()
    slow._write()
    with pytest.raises(api.UserError, match="Another job is writing"):
        eager.check_still_free()
