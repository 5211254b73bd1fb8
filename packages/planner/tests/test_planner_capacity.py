"""The plain answers hold: the search agrees with each of them."""

import json
import math
from dataclasses import replace

import pytest

from meshloom.planner import Job, LoraSpec, PlanError, capacity, read_cluster, read_model, search
from meshloom.planner.cost.job import Rollouts, with_rollouts
from meshloom.planner.figures import figure
from meshloom.planner.searching.capacity import at_context, context_of

JOBS = {
    "plain": lambda job: job,
    "uneven": lambda job: replace(job, seq_len=700, longest=3000, lora=LoraSpec()),
    "pairs": lambda job: replace(job, pairs=True, reference=True, lora=LoraSpec()),
    "sampled": lambda job: with_rollouts(replace(job, reference=True), Rollouts(2048, 500, 4)),
}


def cluster(devices, size):
    return read_cluster({"preset": "a100", "memory_gib": size / 2**30, "reserved_gib": 0}, devices)


@pytest.mark.parametrize(
    ("kind", "devices", "pins"),
    [
        *((kind, 1, {}) for kind in JOBS),
        ("plain", 1, {"recompute": "none"}),
        ("plain", 2, {"micro_batch_tokens": 8192}),
        *(
            pytest.param(kind, devices, pins, marks=pytest.mark.exhaustive)
            for kind in JOBS
            for devices, pins in [(4, {}), (6, {}), (8, {"pp": 4})]
        ),
    ],
)
def test_the_least_memory_and_the_longest_context_are_just_enough(llama, kind, devices, pins):
    job, hardware = JOBS[kind](Job(read_model(llama), 2048, 8)), cluster(devices, 16 << 30)
    found = capacity(job, hardware, pins)
    assert found.fits
    assert search(job, cluster(devices, found.least_memory + 1), pins, top=1).best
    longest = at_context(job, found.longest_context)
    assert context_of(longest) == found.longest_context
    assert search(longest, hardware, pins, top=1).best
    # Balancing by memory can fit a little more into a pipeline.
    margin = 1.02 if devices == 1 else 1.25
    with pytest.raises(PlanError, match="Nothing fits"):
        search(job, cluster(devices, found.least_memory / margin), pins, top=1)
    with pytest.raises(PlanError, match=f"context that fits is {found.longest_context:,} tokens"):
        search(at_context(job, int(1.1 * margin * found.longest_context)), hardware, pins, top=1)


def test_under_a_pinned_micro_batch_every_shorter_context_fits(llama):
    job, pins = Job(read_model(llama), 2048, 8, lora=LoraSpec()), {"micro_batch_tokens": 16384}
    hardware = cluster(1, capacity(at_context(job, 1500), cluster(1, 1 << 36), pins).least_memory)
    assert capacity(at_context(job, 9000), hardware, pins).fits  # alone in its micro-batch
    found = capacity(job, hardware, pins)
    assert (found.fits, found.longest_context) == (False, 1500)


def test_bf16_has_the_rate_of_fp32_on_a_card_that_emulates_it(llama):
    job = Job(read_model(llama), 2048, 8, lora=LoraSpec())
    fp16, bf16 = (
        search(replace(job, precision=name), read_cluster("t4"), top=1).best[0].step_time
        for name in ("16-mixed", "bf16-mixed")
    )
    assert bf16 > 3 * fp16


def test_capacity_refuses_a_layout_that_cannot_run(llama):
    with pytest.raises(PlanError, match="No layout can run on 2 devices"):
        capacity(Job(read_model(llama), 2048, 8), cluster(2, 1 << 34), {"tp": 3})


def test_the_command_answers_first_and_says_where_its_figures_come_from(command, stored, llama):
    config = llama | {"max_position_embeddings": 4096, "num_hidden_layers": 10}
    words = [stored("config.json", config), "--cluster", "t4"]
    answer, lines = json.loads(command(*words, "--json")[1]), command(*words)[1].splitlines()
    assert (answer["fits"], lines[2]) == (True, "It fits on 1 x t4.")
    assert "16-mixed" in lines[0].split(", ")[2].split(";")
    assert f" {math.ceil(answer['least_memory_mb'] / 1024)} GiB per device" in lines[3]
    assert f"max_length={answer['longest_context']}); the model was made for 4,096" in lines[4]
    assert any("65 TFLOP/s and 320 GB/s" in line for line in lines)


def test_a_job_that_does_not_fit_still_gets_its_answers_as_json(command, stored, llama):
    words = [stored("config.json", llama), "--cluster", "8gb,50tflops", "--json"]
    code, output, errors = command(*words)
    answer = json.loads(output)
    assert (code, answer["fits"], answer["longest_context"], answer["plans"]) == (
        2,
        False,
        None,
        [],
    )
    assert answer["least_memory_mb"] > 16 * read_model(llama).parameters / 2**20
    assert "No shorter context fits" in errors


def test_the_help_shows_the_options_of_the_search_and_the_other_commands(command):
    output = command("--help")[1]
    assert all(word in output for word in ("--cluster <", "--top", "24gb,165tflops", "balance"))


@pytest.mark.parametrize("name", ["RTX 5090", "rtx5090", "5090", "rtx_5090"])
def test_a_preset_is_found_as_people_spell_it(name):
    assert read_cluster(name).name == "rtx-5090"


def test_a_preset_may_be_named_with_its_memory_and_with_no_other():
    names = "A100 80GB", "a100-40gb", "h100-80gb", "T4 16 GB", "RTX 4090 24G", "h200-141gb"
    found = [read_cluster(name).name for name in names]
    assert found == ["a100", "a100-40gb", "h100", "t4", "rtx-4090", "h200"]
    with pytest.raises(PlanError, match=r"h100 has .* GiB, and not 94"):
        read_cluster("h100-94gb")


def test_any_card_is_given_by_its_memory_and_rate():
    card = read_cluster("48 GB, 91.5 TFLOPS, 960 GB/s:2")
    assert (card.devices, card.memory_gib, card.memory_gb_per_s) == (2, 48, 960)
    assert (card.tflops["bf16"], card.usual_precision) == (91.5, "bf16-mixed")
    assert "bandwidth" not in card.sources[1]
    assert "bandwidth" in read_cluster("24gib,165tflops").sources[1]


@pytest.mark.parametrize(
    "text",
    [
        "24gb",
        "165tflops",
        "24gb,fast",
        "24gb,16gb,9tflops",
        "v100",
        pytest.param("x" * 300, id="long"),
    ],
)
def test_half_a_card_is_refused_with_an_example(text):
    with pytest.raises(PlanError, match="as in 24gb,165tflops"):
        read_cluster(text)


def test_a_figure_has_two_digits():
    values = 0, 0.012345, 2.96, 9.97, 17.48, 127.9, 123456
    assert list(map(figure, values)) == ["0", "0.012", "3.0", "10", "17", "130", "120,000"]
    assert [figure(x, math.ceil) for x in (0.07, 20.01, 99.1)] == ["0.070", "21", "100"]
