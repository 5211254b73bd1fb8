import random
import re
from dataclasses import replace

import pytest

from meshloom.planner import (
    Job,
    LoraSpec,
    Plan,
    PlanError,
    estimate,
    read_cluster,
    read_model,
    search,
)
from meshloom.planner.cost.job import RECOMPUTE, why_invalid
from meshloom.planner.searching import space


def cluster(devices, memory, **more):
    sizes = {"memory_gib": memory, "reserved_gib": 0, "devices_per_node": 2}
    return read_cluster({"preset": "a100", **sizes, **more}, devices)


@pytest.fixture
def job(llama):
    return Job(read_model(llama), seq_len=2048, batch_size=16)


@pytest.mark.parametrize("memory", [6, 30])
def test_no_uniform_layout_beats_the_first_pick(job, memory):
    hardware, free = cluster(4, memory, between_nodes={"gb_per_s": 2}), space.Pins()
    results = [
        estimate(job, replace(layout, recompute=kind), hardware)
        for mesh in space.meshes(job, hardware, free)
        for tokens in space.micro_batch_sizes(job, mesh, free)
        for layout in space.schedules(job, replace(mesh, micro_batch_tokens=tokens), free)
        for kind in RECOMPUTE
        if not why_invalid(job, layout)
    ]
    ranking = search(job, hardware, top=2)
    assert ranking.best[0].step_time <= min(x.step_time for x in results if x.fits)
    assert ranking.best[0].step_time <= ranking.best[1].step_time
    assert ranking.losers[0].reason == "slower"


@pytest.mark.parametrize("seed", range(6))
def test_every_ranked_layout_fits_and_keeps_its_pins_and_layers(llama, seed):
    rng = random.Random(seed)
    sparse = {"num_experts": 4, "moe_intermediate_size": 1024, "first_k_dense_replace": 2}
    model = read_model(
        llama | {"num_hidden_layers": rng.randint(7, 13)} | (sparse if seed % 2 else {})
    )
    job = Job(model, rng.choice([700, 4096]), rng.randint(5, 24), longest=rng.choice([None, 5000]))
    pins = [
        {"pp": 2, "schedule": "zbv"},
        {"ep": 2, "pp": 1},
        {"tp": 2, "recompute": "selective", "interleave": 1},
        {"dp_replicate": 2, "micro_batch_tokens": 6000, "schedule": "1f1b"},
        {"pp": 4, "interleave": 2, "schedule": "interleaved"},
        {"dp_shard": 4, "zero_stage": 2},
    ][seed]
    hardware = cluster(4, rng.uniform(9, 12))
    for result in search(job, hardware, pins, top=2).best:
        layout = result.layout
        relevant = {k: v for k, v in pins.items() if layout.pp > 1 or k != "schedule"}
        assert {name: getattr(layout, name) for name in relevant} == relevant
        assert layout.devices == 4
        assert sum(map(len, layout.cells(len(model.layers)))) == len(model.layers)
        assert estimate(job, layout, hardware).peak_memory <= hardware.usable_bytes


def test_only_as_many_layers_are_recomputed_as_memory_demands(job):
    pins = {"micro_batch_tokens": 16384}
    loose = search(job, cluster(1, 80), pins).best[0]
    tight = search(job, cluster(1, 0.85 * loose.peak_memory / 2**30), pins).best[0]
    assert (loose.layout.recompute, loose.layout.stages) == ("none", None)
    assert 0 < tight.layout.stages[0].count("none") < 12


def test_the_stage_with_the_head_gets_fewer_layers(job):
    pins = {"pp": 2, "schedule": "1f1b"}
    best = search(job, cluster(2, 80), pins).best[0]
    even = search(job, cluster(2, 80), pins | {"stages": [["none"] * 6] * 2}).best[0]
    assert len(best.layout.stages[0]) > len(best.layout.stages[1])
    assert best.step_time < 0.95 * even.step_time


def test_the_same_input_gives_the_same_plan(job):
    first, second = (search(job, cluster(4, 7), {"pp": 4}, top=1).best[0] for _ in range(2))
    assert Plan.of(first) == Plan.of(second)


def test_when_nothing_fits_the_shortfall_and_each_remedy_are_true(job):
    pins = {"recompute": "none", "pp": 1}
    job = replace(job, seq_len=8192)
    with pytest.raises(PlanError, match="smallest change that fits: leave recompute") as failure:
        search(job, cluster(1, 18), pins)
    message = str(failure.value)
    needed = float(re.search(r"needs ([\d.]+) GiB", message)[1])
    assert search(job, cluster(1, needed + 0.01), pins).best
    assert search(job, cluster(1, 18), {"pp": 1}).best
    assert search(job, cluster(int(re.search(r"use (\d+) devices", message)[1]), 18), pins).best
    length = int(re.search(r"max_length=(\d+)", message)[1])
    assert search(replace(job, seq_len=length), cluster(1, 18), pins).best
    assert "lora.rank=16" in message
    assert "cpu_offload" in message


def test_a_shortfall_suggests_a_quantised_base(job):
    adapted = replace(job, lora=LoraSpec(), seq_len=128)
    memory = 1.6 * job.model.parameters / 2**30
    with pytest.raises(PlanError, match=r"lora\.quantize=nf4"):
        search(adapted, cluster(1, memory))
    assert search(replace(adapted, lora=LoraSpec(base_bits=4)), cluster(1, memory)).best


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"tp": 3}, "No layout can run on 8 devices with tp=3"),
        ({"tp": 8}, "key-value heads"),
        ({"pp": 8, "schedule": "zbv"}, "do not go with the layers"),
        ({"tensor": 2}, "Unknown layout key"),
        ({"zero_stage": 4}, "zero_stage"),
    ],
)
def test_impossible_pins_are_explained(job, pins, message):
    with pytest.raises(PlanError, match=message):
        search(job, cluster(8, 80), pins)


def test_a_plan_survives_storage_and_a_newer_one_is_refused(job, tmp_path, stored):
    plan = Plan.of(search(job, cluster(2, 8), {"pp": 2, "schedule": "1f1b"}).best[0])
    plan.write(tmp_path / "plans" / "plan.json")
    assert Plan.read(tmp_path / "plans" / "plan.json") == plan
    assert sum(stage.layers for stage in plan.parallel.stages) == 12
    assert plan.devices == 2
    with pytest.raises(PlanError, match="format version 2"):
        Plan.read(stored("newer.json", plan.model_dump() | {"version": 2}))
    with pytest.raises(PlanError, match="is not a plan"):
        Plan.read(stored("other.json", {"version": 1}))
    with pytest.raises(PlanError, match="Cannot write"):
        plan.write(tmp_path)


def test_the_search_heeds_the_teacher(job, llama):
    narrow = read_model(llama | {"num_key_value_heads": 1, "num_hidden_layers": 1})
    best = search(replace(job, teacher=narrow), cluster(2, 80)).best
    assert {(result.layout.tp, result.layout.pp) for result in best} == {(1, 1)}
    with pytest.raises(PlanError, match="Nothing fits"):
        search(replace(job, teacher=read_model(llama | {"hidden_size": 65536})), cluster(1, 24))
    with pytest.raises(PlanError, match="vocabulary has 9 entries"):
        replace(job, teacher=read_model(llama | {"vocab_size": 9}))


def test_the_length_that_would_fit_is_that_of_one_answer(job):
    paired = replace(job, seq_len=1 << 18, pairs=True, lora=LoraSpec())
    with pytest.raises(PlanError, match=r"max_length=\d+") as refused:
        search(paired, cluster(1, 8))
    length = int(re.search(r"max_length=(\d+)", str(refused.value))[1])
    assert search(replace(paired, seq_len=2 * length), cluster(1, 8)).best
