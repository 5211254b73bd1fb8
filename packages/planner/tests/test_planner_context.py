"""How the planner prices the methods of context parallelism, and chooses between them."""

from dataclasses import replace

import pytest

from meshloom.planner import Job, Layout, Plan, capacity, estimate, read_cluster, read_model, search

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
H100 = read_cluster("h100:64")


def one_document(tokens, **config):
    return Job(read_model(LLAMA_8B | config), tokens, 1)


def test_a_context_needs_more_ranks_than_there_are_heads():
    best = search(one_document(1 << 20), H100, {"pp": 1, "tp": 1}, top=1).best[0]
    assert (best.layout.cp, Plan.of(best).parallel.cp_method) == (64, "hybrid")
    assert "cp_method=hybrid" in str(best.layout)


@pytest.mark.parametrize(
    ("tokens", "changes", "pinned", "method"),
    [
        (1 << 18, {}, {}, "hybrid"),
        (1 << 18, {"devices": 3}, {"cp": 3}, "ring"),
        (1 << 14, {}, {}, "ulysses"),
        (1 << 18, {"ring_kernels": False}, {}, "ulysses"),
        (1 << 18, {}, {"cp_method": "ulysses"}, "ulysses"),
    ],
)
def test_a_ring_is_chosen_where_ulysses_fails_or_repeats_keys(tokens, changes, pinned, method):
    cluster = read_cluster({"preset": "h100", "devices": 32, **changes})
    job = one_document(tokens, num_hidden_layers=4)
    assert search(job, cluster, {"cp": 32, **pinned}, top=1).best[0].layout.cp_method == method


def test_a_ring_without_kernels_loses_to_data_parallelism():
    job = replace(one_document(1 << 14, num_hidden_layers=2, vocab_size=999), batch_size=2)
    job = replace(job, precision="16-mixed")
    for has_kernels, cp in ((True, 3), (False, 1)):
        cluster = read_cluster({"preset": "t4", "devices": 3, "ring_kernels": has_kernels})
        assert search(job, cluster, {"pp": 1}, top=1).best[0].layout.cp == cp


def test_long_documents_hide_a_rings_traffic_and_short_ones_do_not():
    def share_of_traffic(job):
        layout = Layout(1 << 20, cp=64, cp_method="ring", recompute="full")
        result = estimate(job, layout, H100)
        return result.time_by_cause["context-parallel traffic"] / result.step_time

    long = one_document(1 << 20)
    assert share_of_traffic(long) < 0.25
    assert share_of_traffic(replace(long, seq_len=1 << 12, batch_size=1 << 8)) > 0.6


def test_the_longest_context_counts_on_a_ring_that_a_short_job_would_not_use():
    pins = {"pp": 1, "tp": 1, "zero_stage": 3}
    longest = capacity(one_document(2048), H100, pins).longest_context
    assert longest > 1.5 * capacity(one_document(2048), H100, pins | {"cp": 32}).longest_context
    assert search(one_document(longest), H100, pins, top=1).best[0].layout.cp == 64
