"""Every causal type of transformers, shrunk, does rightly what the manual's table says."""

import functools
import itertools
import re
from pathlib import Path

import architectures
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy, logsigmoid

import oracles
import support
from meshloom.conformance.runs import assert_same_gradients
from meshloom.core import export, summary
from meshloom.core.batching.packing import documents_of
from meshloom.core.setup import inference
from support import LORA, SGD

STILL = (*SGD, "optimizer.lr=0", "train.steps=1", "train.batch_size=3")
STILL += ("train.micro_batch_tokens=200",)
ROWS = support.token_rows(23)[:3]
PAIRS = [
    {"prompt": "the tide is", "chosen": "high", "rejected": "not there"},
    {"prompt": "sun", "chosen": "and moon", "rejected": "ash"},
    {"prompt": "the tide is out", "chosen": "yes", "rejected": "no"},
]
LAYOUTS = ("dp_shard", "tp", "pp", "cp", "ep")


def cases(kinds, in_the_gate):
    """Each of `kinds`, which may be tuples of arguments, with the mark of its suite."""
    return [
        pytest.param(
            *(kind if isinstance(kind, tuple) else [kind]),
            marks=() if kind in in_the_gate else pytest.mark.exhaustive,
        )
        for kind in kinds
    ]


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    @functools.cache
    def saved(kind):
        folder = tmp_path_factory.mktemp("source")
        return folder if architectures.save(kind, folder) else None

    return lambda kind: saved(kind) or pytest.skip("transformers cannot run it shrunk")


def assert_gradients(run, model, kind):
    """A weight that the loss does not reach has no gradient, or one of zeros."""
    found = support.first_gradients(run)
    theirs = oracles.gradients(model)
    if not found.keys() <= theirs.keys():  # we build the language model without its wrapper
        theirs = {name.replace("language_model.", ""): one for name, one in theirs.items()}
    expected = {
        name: torch.zeros_like(found[name]) if gradient is None else torch.atleast_1d(gradient)
        for name, gradient in theirs.items()
        if gradient is not None or name in found
    }
    assert_same_gradients(found, expected, 1e-5 if kind in architectures.FIRST_CLASS else 1e-4)


def assert_first_step(run, model, kind):
    """Some classes shift the labels wrongly or not at all, so the loss comes from the logits."""
    total, count = 0.0, sum(label != -100 for row in ROWS for label in row["labels"][1:])
    for row in ROWS:
        logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0]
        loss = cross_entropy(logits[:-1], torch.tensor(row["labels"][1:]), reduction="sum") / count
        loss.backward()
        total += loss.item()
    assert support.values_of(run) == [pytest.approx(total, rel=1e-5)]
    assert_gradients(run, model, kind)


def assert_first_step_of_dpo(folder, source, kind, *keys, nproc=1):
    pairs = support.write_rows(folder / "pairs.jsonl", PAIRS)
    keys = "objective.type=dpo", f"data.train={pairs}", *STILL, *keys
    recipe, model = oracles.from_source(folder / "dpo", source, *keys), architectures.load(source)
    for pair in recipe.data.build(recipe.data_context()).train.read(0, 0, len(PAIRS)):
        rewards = []
        for document in documents_of([pair]):
            ids, labels = (torch.tensor(v).long() for v in (document.input_ids, document.labels))
            logits = model(input_ids=ids[None], use_cache=False).logits[0]
            score = -cross_entropy(logits[:-1], labels[1:], reduction="sum")
            rewards.append(0.1 * (score - score.detach()))
        (-logsigmoid(rewards[0] - rewards[1]) / len(PAIRS)).backward()
    assert_gradients(support.train(recipe, nproc), model, kind)


def assert_cached_logits(source):
    ids, model = torch.arange(5, 25)[None], inference.load_source(str(source), exact=True)
    found = model.decoded_logits(ids[0], ids.shape[1] - 3)
    with torch.no_grad():
        expected = architectures.load(source)(input_ids=ids, use_cache=False).logits[0, -4:]
    assert support.relative_error(found, expected) < 1e-4


def row_in_the_manual(kind):
    page = (Path(__file__).parents[1] / "docs" / "architectures.md").read_text()
    return re.search(rf"^\| `{re.escape(kind)}` .*", page, re.MULTILINE)[0]


@pytest.mark.parametrize(
    "kind", cases(architectures.TYPES, {"gpt_oss", "olmo_hybrid", "apertus", "bloom"})
)
def test_in_one_process(tmp_path, source_of, kind):
    source = source_of(kind)
    found = architectures.capabilities(source)
    if not isinstance(found, str):
        run = support.train(oracles.from_source(tmp_path, source, *STILL))
        assert_first_step(run, architectures.load(source), kind)
        exported = architectures.load(run / "export")
        support.assert_identical(exported.state_dict(), architectures.load(source).state_dict())
        keys = [load_file(one / "model.safetensors").keys() for one in (run / "export", source)]
        ties = exported.all_tied_weights_keys  # either name may be the stored one
        is_wrapper = hasattr(exported.config, "text_config")  # its keys have several spellings
        assert is_wrapper or keys[0] ^ keys[1] <= {*ties, *ties.values()}
        assert_first_step_of_dpo(tmp_path, source, kind)
        if found["cache"] is True:
            assert_cached_logits(source)
    assert row_in_the_manual(kind) == architectures.row(kind, found)


@pytest.mark.parametrize(
    ("kind", "layout"),
    cases(
        [
            (kind, layout)
            for kind in architectures.TYPES
            for layout in (LAYOUTS if kind in architectures.FIRST_CLASS else ("tp", "pp"))
        ],
        {("qwen3_5_moe_text", "tp")},
    ),
)
@pytest.mark.distributed
def test_on_two_ranks(tmp_path, source_of, kind, layout):
    source = source_of(kind)
    found = architectures.capabilities(source)
    if reason := found if isinstance(found, str) else found.get(layout, True) is not True:
        pytest.skip(f"it lacks this layout: {reason}")
    run = support.train(oracles.from_source(tmp_path, source, *STILL, f"parallel.{layout}=2"), 2)
    assert_first_step(run, architectures.load(source), kind)


@pytest.mark.parametrize(
    ("kind", "layout"),
    cases(
        [(kind, layout) for kind in architectures.FIRST_CLASS for layout in (None, *LAYOUTS)],
        {("lfm2", None)},
    ),
)
@pytest.mark.distributed
def test_lora_with_recomputed_blocks(tmp_path, source_of, kind, layout):
    source = source_of(kind)
    # The B of a shared expert's gate has only `rank` numbers. If all of them nearly cancel, as
    # three may, PEFT's own rounding is 1e-5 of their gradient.
    keys = (*LORA, "lora.rank=8", "train.recompute=full")
    keys += (f"parallel.{layout}=2",) if layout else ()
    if architectures.capabilities(source).get(layout, True) is not True:
        pytest.skip("it lacks this layout")
    run = support.train(oracles.from_source(tmp_path, source, *STILL, *keys), 2 if layout else 1)
    base = architectures.load(source)
    adapted = peft.PeftModel.from_pretrained(base, run / "export", is_trainable=True).eval()
    assert_first_step(run, adapted, kind)


WITH_EXPERTS = ("qwen3_5_moe_text", "qwen4_moe_text", "qwen3_next", "glm4_moe", "gpt_oss")
WITH_EXPERTS += ("granitemoehybrid", "qwen2_moe", "olmoe", "phimoe", "deepseek_v2")
ON_EXPERTS = {
    "all": ["lora.target_parameters=[gate_up_proj, down_proj]"],
    "by_name": ["lora.target_modules=[o_proj, gate_proj, up_proj, down_proj]"],
}


@pytest.mark.parametrize(
    ("kind", "targets"),
    cases(itertools.product(WITH_EXPERTS, ON_EXPERTS), [("qwen3_5_moe_text", "by_name")]),
)
def test_peft_applies_an_adapter_on_the_experts(tmp_path, source_of, kind, targets):
    source = source_of(kind)
    run = support.train(oracles.from_source(tmp_path, source, *STILL, *LORA, *ON_EXPERTS[targets]))
    assert any(".experts." in key for key in load_file(run / "export/adapter_model.safetensors"))
    adapted = peft.PeftModel.from_pretrained(architectures.load(source), run / "export").eval()
    merged = architectures.load(export(run, tmp_path / "merged", merge=True))
    found, expected = (
        model(input_ids=torch.arange(5, 25)[None]).logits for model in (adapted, merged)
    )
    assert support.relative_error(found.detach(), expected.detach()) < 1e-4


@pytest.mark.distributed
def test_pairs_that_do_not_pack_on_ranks_with_unequal_numbers_of_them(tmp_path, source_of):
    source = source_of("bloom")
    assert summary(oracles.from_source(tmp_path, source)).capabilities["packing"] is not True
    assert_first_step_of_dpo(tmp_path, source, "bloom", nproc=2)


@pytest.mark.exhaustive
@pytest.mark.distributed
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2", "gemma4_text"])
def test_sinks_caps_and_windows_in_a_ring(tmp_path, source_of, kind):
    ring = "parallel={cp: 3, cp_method: ring}"
    run = support.train(oracles.from_source(tmp_path, source_of(kind), *STILL, ring), 3)
    assert_first_step(run, architectures.load(source_of(kind)), kind)
