"""Training goes on past a lost rank or host, and stops at a fault that would repeat."""

import dataclasses
import datetime
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import loopback_torchrun
import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, load_file

import on_ranks
import support
from meshloom.core import api, report
from meshloom.core.checkpoint import run_folder
from meshloom.core.checkpoint.run_folder import RunFolder
from meshloom.core.checkpoint.storage import open_storage
from meshloom.core.distributed import launcher, rendezvous, store, torchrun
from meshloom.core.distributed.faults import RankLostError, is_transient
from meshloom.core.distributed.rank_info import RankInfo
from meshloom.core.distributed.watchdog import Watchdog
from meshloom.core.setup import planning
from meshloom.core.setup.run_setup import set_up_run
from meshloom.core.workflows import launch
from meshloom.data.storage import client
from support import SGD

TESTS = Path(__file__).parent
QUIET = "callbacks.progress.enable=false"
# Line 15 of the data is in step 3.
IN_STEP_3 = "objective={type: sabotaged, lines: [15]}"


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])


@pytest.fixture
def soak(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    launcher.preload(support.PRELOAD)
    return __import__("soak")


def _restarts(run):
    return RunFolder(run).facts()["restarts"]


@pytest.mark.distributed
@pytest.mark.parametrize(
    "action",
    ["SIGKILL", *(pytest.param(a, marks=pytest.mark.exhaustive) for a in ("hang", "SIGSTOP"))],
)
def test_nproc_restarts_a_lost_rank_and_the_report_says_so(tmp_path, action):
    fault = IN_STEP_3, f"objective.action={action}", f"objective.once={tmp_path / 'struck'}"
    timeout = f"parallel.timeout={500 if action == 'SIGKILL' else 10}"
    began = time.time()
    run = support.train(support.tiny_recipe(tmp_path, *SGD, *fault, timeout), nproc=2)
    (restart,) = _restarts(run)
    assert (action != "SIGKILL") * 10 < restart["lost_s"] < time.time() - began
    assert ("was killed by SIGKILL" if action == "SIGKILL" else "no progress") in restart["cause"]
    page = report(run).read_text()
    assert "<h2>Restarts</h2>" in page
    assert f"1, which cost {restart['lost_s']:.3g} s" in page
    support.assert_same_run(run, support.train(support.tiny_recipe(tmp_path / "b", *SGD)))


@pytest.mark.parametrize(("moves", "starts"), [(False, 3), (True, 10)])
def test_nproc_gives_up_on_losses_that_recur(tmp_path, monkeypatch, moves, starts):
    (run := tmp_path / "run").mkdir()
    calls = []

    def lose_a_rank(*arguments, **keywords):
        calls.append(None)
        (run / "metrics.jsonl").write_text(json.dumps({"step": len(calls) * moves}))
        raise RankLostError("Rank 1 is gone.")

    monkeypatch.setattr(launch, "on_ranks", lose_a_rank)
    with pytest.raises(
        api.RunError, match=f"gone. A rank was lost {starts} times .* not restarted"
    ):
        support.train(support.tiny_recipe(tmp_path), nproc=2)
    assert len(calls) == starts


def _caused(error, cause):
    error.__cause__ = cause
    return error


def test_only_lost_ranks_devices_and_connections_are_worth_a_restart():
    closed = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
    transient = closed, dist.DistBackendError("NCCL"), torch.AcceleratorError("ECC error")
    transient += _caused(api.RunError(), ConnectionError()), _caused(RuntimeError(), closed)
    repeating = ZeroDivisionError(), RuntimeError("shapes"), _caused(api.UserError(), closed)
    repeating += torch.AcceleratorError("out of memory"), _caused(api.RunError(), OSError(28, ""))
    assert all(map(is_transient, transient))
    assert not any(map(is_transient, repeating))


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("frozen", "is_elastic"),
    [(1, True), *(pytest.param(0, x, marks=pytest.mark.exhaustive) for x in (True, False))],
)
def test_a_host_that_falls_silent_is_lost(frozen, is_elastic):
    """Rank 0 has the store. An elastic job does not wait for the timeout."""
    launcher.preload(support.PRELOAD)
    who = "rank 1" if frozen else "first host"
    with pytest.raises(
        RankLostError, match=f"{who} has not answered for {2 if is_elastic else 8} s"
    ):
        launcher.run_ranks(2, on_ranks.freeze_a_host, _free_port(), frozen, is_elastic)


def test_an_elastic_job_waits_for_the_lock_of_its_lost_host(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_KILLED_JOB_SECONDS", 0)
    (lost := filelock.FileLock(tmp_path / ".lock", thread_local=False)).acquire()
    with pytest.raises(api.UserError, match="Another job"), RunFolder(tmp_path).claimed():
        pass
    threading.Timer(0.3, lost.release).start()
    with RunFolder(tmp_path).claimed(is_elastic=True):
        assert not lost.is_locked


def test_an_outage_of_the_datas_server_is_transient_and_a_missing_file_is_not(
    tmp_path, monkeypatch
):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(503 if "busy" in self.path else 404)

        do_GET = do_HEAD

    monkeypatch.setitem(client.RETRIES, "retry_timeout", datetime.timedelta(seconds=0.3))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, kind in (("busy", api.RunError), ("absent", api.UserError)):
            key = f"data.train=http://127.0.0.1:{server.server_port}/{name}.jsonl"
            with pytest.raises(kind, match=f"{name}.jsonl") as failure:
                support.train(support.tiny_recipe(tmp_path, key))
            assert is_transient(failure.value) == (name == "busy")
        server.shutdown()


def test_the_first_failure_counts_even_after_its_store_is_gone():
    server = loopback_torchrun.store("127.0.0.1", 0, is_master=True)
    heard = []
    line = dist.TCPStore("127.0.0.1", server.port)
    first, other = (Watchdog(s, RankInfo(report=heard.append), 100) for s in (server, line))
    assert first.claim_failure("rank 0 has a bug", is_transient=False)
    other._note_failure()
    del first, server
    assert not other.claim_failure("the connection was closed")
    other.relay_failure()
    assert [(type(e), str(e)) for e in heard] == [
        (api.RunError, "Stopped, because rank 0 has a bug")
    ]


def test_a_rank_of_a_large_job_polls_rarely_and_finds_a_silent_host_as_soon(monkeypatch):
    def until_the_next_host_is_lost(world_size):
        waits, seat = [], RankInfo(world_size=world_size, world_sizes=(1, world_size))
        dog = Watchdog(shared := dist.HashStore(), seat, 1000)
        monkeypatch.setattr(dog._finished, "wait", lambda s: waits.append(s) or bool(dog._failure))
        dog.run()
        assert b"rank 1 has not answered" in shared.get("failure")
        return waits[:-2]  # without the grace, and the wait that ended the loop

    few, many = until_the_next_host_is_lost(2), until_the_next_host_is_lost(4096)
    assert (len(few), sum(few)) == (81, 20.25)
    assert (len(many), sum(many)) == (11, 22)


def test_ranks_do_not_meet_under_an_earlier_starts_name():
    shared, patience = dist.HashStore(), datetime.timedelta(seconds=60)
    names = set()
    with ThreadPoolExecutor(2) as threads:
        for size in (2, 3, 2):
            joining = [
                threads.submit(store._join_start, shared, r, size, patience) for r in range(1, size)
            ]
            time.sleep(0.15)  # they find the last start's keys
            names.add(name := store._open_start(shared, size))
            assert [one.result() for one in joining] == [name] * (size - 1)
    assert len(names) == 3
    with pytest.raises(TimeoutError):
        store._join_start(shared, 1, 2, datetime.timedelta(0))


def _layout(folder, ranks, *keys):
    recipe = support.tiny_recipe(folder, *keys)
    setup = set_up_run(recipe, ranks, world_sizes=(2, 3, 4))
    assert setup.layout.world_size == ranks
    assert setup.recipe.train.batch_size == recipe.train.batch_size
    return setup.layout.describe()


def test_a_layout_is_refitted_only_if_it_is_meant_for_another_size(tmp_path, monkeypatch):
    assert _layout(tmp_path, 4, "parallel.tp=2") == "dp_shard=2 tp=2"
    assert _layout(tmp_path, 2, "parallel.tp=2") == "tp=2"
    planned = set_up_run(support.tiny_recipe(tmp_path, "parallel=auto"), 3).layout.describe()
    assert _layout(tmp_path, 3, "parallel.tp=2") == planned
    with pytest.raises(api.UserError, match="The nearest layout"):
        _layout(tmp_path, 3, "parallel.tp=5")
    with pytest.raises(api.UserError, match="takes 2 ranks, and this job has 3"):
        set_up_run(support.tiny_recipe(tmp_path, "parallel.tp=2"), 3)
    monkeypatch.setattr(planning, "is_installed", lambda: False)
    assert _layout(tmp_path, 3, "parallel.tp=2") == "dp_shard=3"
    staged = "parallel={pp: 4, stages: [1, 1, 1, 1]}"
    assert _layout(tmp_path, 3, staged) == "pp=3 schedule=1f1b"


def test_a_layout_that_no_longer_fits_in_memory_is_planned_again(tmp_path, monkeypatch):
    """Two whole copies of this model and its optimizer's state do not fit, and two halves do."""
    keys = "parallel.zero_stage=0", "model.config.intermediate_size=65536"
    recipe = support.tiny_recipe(tmp_path, *keys, "model.config.num_hidden_layers=8")
    weights = sum(p.numel() for p in set_up_run(recipe, 1).spec.module.parameters())
    machine = planning._machine

    def with_memory(copies):
        gib = copies * weights * 16 / 2**30
        monkeypatch.setattr(
            planning,
            "_machine",
            lambda *given: dataclasses.replace(machine(*given), memory_gib=gib),
        )
        layout = set_up_run(recipe, 2, world_sizes=(2, 4)).layout
        return layout.shards * layout.tp * layout.pp

    assert (with_memory(100), with_memory(2.5)) == (1, 2)


@pytest.mark.parametrize(
    ("words", "is_ours"),
    [
        ("--nnodes 2:3 -m meshloom train", True),
        ("--nnodes=2:3 --rdzv-backend=meshloom mine.py", True),
        ("--nnodes=2:3 other.py", False),
        ("--nnodes=3 -m meshloom train", False),
    ],
)
def test_torchrun_gets_other_defaults_only_for_our_elastic_jobs(monkeypatch, words, is_ours):
    monkeypatch.setattr(os, "environ", {"PET_MAX_RESTARTS": "7"})
    monkeypatch.setattr(sys, "argv", ["torchrun", *words.split()])
    rendezvous.register()
    assert (rendezvous.STORE_FOR_EACH_ROUND in os.environ) == is_ours
    assert os.environ["PET_MAX_RESTARTS"] == "7"


def test_torchrun_finds_our_rendezvous(tmp_path, monkeypatch):
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    monkeypatch.setattr(os, "environ", dict(os.environ))
    where = str(tmp_path / "store")
    given = RendezvousParameters("meshloom", where, "job", 1, 2, store_type="file")
    assert not registry.get_rendezvous_handler(given).use_agent_store


def test_a_rank_reads_its_agents_sizes_and_ends_it_after_bad_input(tmp_path, monkeypatch, capsys):
    words = "-c", "import time; print(); time.sleep(60)", "torchrun", "--nnodes", "2:3"
    with subprocess.Popen([sys.executable, "-u", *words], stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        monkeypatch.setattr(torchrun, "_PARENT", agent.pid)
        monkeypatch.setattr(torchrun, "_SECONDS_TO_BE_HEARD", 0)
        monkeypatch.setattr(os, "getppid", lambda: agent.pid)
        given = {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
        for name, value in (given | {"TORCHELASTIC_RUN_ID": "job"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
        assert RankInfo.from_environment().world_sizes == (8, 12)
        assert support.command(capsys, "train", "no.such.key=1")[0] == 2
        assert agent.wait(30) == -signal.SIGTERM


@pytest.mark.distributed
def test_a_few_kills_of_the_soak_benchmark(tmp_path, soak):
    fell = soak.Soak(tmp_path, ranks=(1, 2)).run("gate", "s3", ["save", "step", "export"])
    assert len(fell) >= 2


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class _Cluster:
    """torchrun agents that are told only `--nnodes 2:3` and where to meet. Each has a disk."""

    def __init__(self, folder, *keys):
        self.folder, self.keys, self.agents = folder, keys, []
        self.meeting = loopback_torchrun.store("127.0.0.1", 0, is_master=True)

    def start(self, host):
        disk = self.folder / host
        recipe = support.tiny_recipe_file(disk, QUIET, *self.keys)
        options = "--nnodes=2:3", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"
        options += (f"--rdzv-endpoint=127.0.0.1:{self.meeting.port}",)
        words = (
            sys.executable,
            "-m",
            "loopback_torchrun",
            *options,
            "-m",
            "meshloom",
            "train",
            recipe,
        )
        own = {"MESHLOOM_CACHE": str(disk / "cache"), "HF_HOME": str(disk / "hf")}
        with (self.folder / f"{host}.log").open("a") as log:
            agent = subprocess.Popen(words, cwd=disk, env=os.environ | own, stdout=log, stderr=log)
        self.agents.append(agent)
        return agent

    def logs(self):
        return [path.read_text() for path in sorted(self.folder.glob("*.log"))]

    def leader(self, ranks, after=0):
        """Wait for the first step of a start on so many ranks. Return its main run folder."""
        deadline = time.monotonic() + 300
        while True:
            for folder in map(RunFolder, self.folder.glob("*/run")):
                start = folder.facts().get("start", {})
                if start.get("ranks") == ranks and start["time"] > after:
                    lines = folder.read_metrics()
                    if lines and lines[-1]["step"] == start["step"] + 1:
                        return folder.path
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.05)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for agent in self.agents:
            if agent.poll() is None:
                for process in (*psutil.Process(agent.pid).children(), agent):
                    process.kill()
                agent.wait()


@pytest.mark.distributed
@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_three_agents_train_on_when_one_is_killed_and_grow_when_it_returns(tmp_path, soak):
    """The agent of the main rank is killed, and comes back with an empty disk."""
    same = *SGD, "train.steps=40", "data.shuffle=true", "optimizer.lr=0.01"
    own = "parallel.dp_shard=3", "checkpoint.every=2", "checkpoint.keep=2"
    own += (f"callbacks.scripted.slow_until={tmp_path / 'grown'}",)
    with (
        soak.s3_server() as bucket,
        _Cluster(tmp_path, *same, *own, f"checkpoint.url={bucket}/run") as cluster,
    ):
        storage = open_storage(f"{bucket}/run")
        agents = {host: cluster.start(host) for host in "abc"}
        lost = cluster.leader(3).parent
        while len(storage.committed()) < 2:
            time.sleep(0.1)
        (rank,) = psutil.Process(agents[lost.name].pid).children()
        agents[lost.name].kill()
        killed = time.time()
        cluster.leader(2, killed)
        print(f"A step is made {time.time() - killed:.0f} s after the kill.")
        assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE

        shutil.rmtree(lost)
        agents[lost.name], returned = cluster.start(lost.name), time.time()
        run = cluster.leader(3, returned)
        print(f"A step is made {time.time() - returned:.0f} s after the host's return.")
        (tmp_path / "grown").touch()
        assert [agent.wait(300) for agent in agents.values()] == [0, 0, 0], cluster.logs()
        assert storage.get("run-folder/metrics.jsonl") == (run / "metrics.jsonl").read_bytes()
        weights = load(storage.get("run-folder/export/model.safetensors"))

    unbroken = support.train(support.tiny_recipe(tmp_path / "unbroken", QUIET, *same))
    assert [step for step, _ in support.metrics(run)] == list(range(1, 41))
    for key in ("loss", "grad_norm"):
        expected = support.values_of(unbroken, key)
        assert support.values_of(run, key) == pytest.approx(expected, rel=1e-5)
    support.assert_close(weights, load_file(unbroken / "export/model.safetensors"), 1e-5)
    assert [restart["ranks"] for restart in _restarts(run)][-2:] == [[3, 2], [2, 3]]
    print(_restarts(run))


@pytest.mark.distributed
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.train=absent.jsonl"], "absent.jsonl"),
        ([IN_STEP_3, "objective.action=raise"], "ZeroDivisionError: sabotage"),
    ],
    ids=["input", "bug"],
)
def test_no_agent_retries_a_fault_that_would_repeat(tmp_path, keys, message):
    with _Cluster(tmp_path, f"checkpoint.url={tmp_path / 'url'}", *keys) as cluster:
        agents = [cluster.start(host) for host in "ab"]
        assert [agent.wait(200) for agent in agents] == [1, 1]
    assert [log.count(message) for log in cluster.logs()] == [1, 1], cluster.logs()
