"""The generator against transformers' `generate`, and `meshloom generate` on files."""

import collections
import functools
import json
import os
import random

import architectures
import numpy as np
import pytest
import rl
import scipy.stats
import torch
import transformers

import oracles
import support
from meshloom.core import api, generate, generate_file
from meshloom.core.generation import cache, decoders
from meshloom.core.generation.choosing import choose
from meshloom.core.generation.generator import Generator, Limits, Request
from meshloom.core.setup import inference
from meshloom.core.utils.files import replacing
from meshloom.data.text import load_tokenizer
from meshloom.data.text.tokenize.tokenizer import save_tokenizer

exhaustive = pytest.mark.exhaustive
GREEDY, HOT = api.Sampling(), api.Sampling(temperature=1.0)


class Words:
    """A tokenizer that ends a reply at one token in twenty."""

    vocab_size, stop_ids = support.VOCABULARY, range(0, support.VOCABULARY, 20)


def _prompts(count=7):
    rng, start = random.Random(0), list(range(30, 42))
    ids = [
        start[: 12 * (n % 2)] + rng.choices(range(3, 250), k=rng.randint(1, 14))
        for n in range(count)
    ]
    return [
        api.Example(np.array(own), np.full(len(own), api.IGNORE)) for own in [*ids, ids[1], start]
    ]


def _replies(model, sampling, limits, prompts, seeds=(0,), most=12):
    generator = Generator(model.model, Words, limits)
    found = generator([Request(prompt, seeds, most) for prompt in prompts], sampling)
    return [[one.ids for one in own] for own in found]


def _transformers_greedy(model, prompt):
    ids = torch.tensor(prompt.input_ids)[None]
    settings = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": list(Words.stop_ids)}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings)
    return output[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("kind", "decoder"),
    [
        ("llama", decoders.Batched),
        ("mistral", decoders.Batched),
        ("qwen3_moe", decoders.Batched),
        ("qwen3_5_text", decoders.Batched),
        *(
            pytest.param(kind, decoders.Batched, marks=exhaustive)
            for kind in (
                "gpt2",
                "gpt_oss",
                "gemma4_text",
                "nemotron_h",
                "lfm2",
                "granitemoehybrid",
                "deepseek_v3",
                "gemma2",
            )
        ),
        pytest.param("bloom", decoders.OneByOne, marks=exhaustive),
    ],
)
def test_greedy_replies_are_those_of_transformers(tmp_path, kind, decoder, monkeypatch):
    if kind in ("llama", "mistral", "qwen3_moe", "gpt2"):
        wide = {"head_dim": 32} if kind != "gpt2" else {}  # for the kernel in C
        oracles.save_tiny(
            tmp_path, kind, **wide, **{"sliding_window": 5} if kind == "mistral" else {}
        )
    else:
        assert architectures.save(kind, tmp_path)
    model, theirs = inference.load_source(str(tmp_path), exact=True), architectures.load(tmp_path)
    prompts, passes, advance = _prompts(), [], decoder.advance
    monkeypatch.setattr(
        decoder, "advance", lambda *given: passes.append(len(given[1])) or advance(*given)
    )
    expected = [[_transformers_greedy(theirs, prompt)] * 2 for prompt in prompts]
    # Few rows and slots, so that sequences start while others run, in what those have left.
    assert _replies(model, GREEDY, Limits(6, 130, 40), prompts, seeds=(0, 1)) == expected
    assert max(passes) > 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return inference.load_source(
        str(oracles.save_tiny(tmp_path_factory.mktemp("model"))), exact=True
    )


def test_samples_do_not_depend_on_the_batch_or_on_the_decoder(model, monkeypatch):
    prompts, seeds = _prompts(4), (5, 6, 7)
    together = _replies(model, HOT, Limits(), prompts, seeds)
    assert len({tuple(ids) for own in together for ids in own}) > 10
    assert _replies(model, HOT, Limits(2, 1, 1), prompts[::-1], seeds) == together[::-1]
    for other in (decoders.OneByOne, functools.partial(decoders.Uncached, pass_tokens=64)):
        monkeypatch.setattr(decoders, "Batched", lambda forward, cache, other=other: other(forward))
        assert _replies(model, HOT, Limits(), prompts[:2], seeds) == together[:2]


def test_a_prompt_is_computed_and_stored_once(model, monkeypatch):
    written, store = collections.Counter(), cache.Cache.store

    def counting(self, layer, slots, *states):
        written[layer] += len(slots)
        return store(self, layer, slots, *states)

    monkeypatch.setattr(cache.Cache, "store", counting)
    prompt = _prompts()[1]
    (replies,) = _replies(model, HOT, Limits(), [prompt], range(8))
    assert set(written.values()) == {len(prompt.input_ids) + sum(len(ids) - 1 for ids in replies)}


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 30}, {"top_p": 0.97}, {"top_k": 99, "top_p": 0.6}], ids=str
)
def test_tokens_are_drawn_from_transformers_distribution(settings):
    logits, draws = torch.randn(1, 900, generator=torch.Generator().manual_seed(0)), 6000
    filters = [
        transformers.TopKLogitsWarper(settings.get("top_k", 900)),
        transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
    ]
    wanted = transformers.LogitsProcessorList(filters)(None, logits / 0.8)[0].double().softmax(0)
    streams = [np.random.default_rng(0)] * draws
    tokens = choose(logits.repeat(draws, 1), api.Sampling(temperature=0.8, **settings), streams)
    counts, order = tokens.bincount(minlength=900), wanted.argsort()[int((wanted == 0).sum()) :]
    assert counts[order].sum() == draws
    found, expected = (
        [float(x[own].sum()) for own in order.chunk(15)] for x in (counts, wanted * draws)
    )
    assert scipy.stats.chisquare(found, expected).pvalue > 1e-3


def test_logits_that_are_not_finite_stop_the_generator(tmp_path):
    broken = inference.load_source(str(oracles.save_tiny(tmp_path)), exact=True)
    broken.model.params[-1].parameter.data[7] = torch.nan
    for sampling in (GREEDY, HOT):
        with pytest.raises(api.RunError, match="logits are not finite"):
            _replies(broken, sampling, Limits(), _prompts(2))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return rl.save_source(tmp_path_factory.mktemp("source"))


def _turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def test_a_file_is_answered_in_order_with_its_last_answers_held_back(tmp_path, source, capsys):
    rows = [
        {"id": 1, "question": "Sun?", "answer": "Hot"},
        {"messages": _turns("Moon?", "Cold", "And \x1b[2J tide?", "Wet")},
        {"prompt": "Ash?", "completion": "Grey", "system": "Be brief."},
    ]
    chats = [
        _turns("Sun?"),
        rows[1]["messages"][:3],
        [{"role": "system", "content": "Be brief."}, *_turns("Ash?")],
    ]
    file = support.write_rows(tmp_path / "rows.jsonl", rows)
    status, out, _ = support.command(
        capsys, "generate", source, "--prompts", file, "--max-new-tokens=6"
    )
    assert (status, "\x1b" in out) == (0, False)
    model, tokenizer = oracles.load(source), transformers.AutoTokenizer.from_pretrained(source)
    rows[2]["original_completion"] = rows[2].pop("completion")
    for row, chat, line in zip(rows, chats, map(json.loads, out.splitlines()), strict=True):
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=6, pad_token_id=0)[
            0, inputs["input_ids"].shape[1] :
        ].tolist()
        reason = "stop" if ids[-1] == rl.END else "length"
        text = tokenizer.decode(ids, skip_special_tokens=True)
        assert line == row | {"completion": text, "completion_ids": ids, "finish_reason": reason}


def test_a_list_a_file_and_any_order_give_the_same_samples(tmp_path, source):
    texts, options = (
        ["sun", "moon", "sun", "tide"],
        {"temperature": 1.5, "max_new_tokens": 9, "seed": 3, "system": "Be brief."},
    )
    replies = generate(source, texts, **options)
    assert replies[0] != replies[2]
    assert generate(source, "tide", **options) == replies[3]
    (tmp_path / "prompts.txt").write_text("\r\n".join(texts) + "\r\n\r\n")
    lines = rl.lines(generate_file(source, tmp_path / "prompts.txt", tmp_path / "out", **options))
    assert [(line["prompt"], line["completion"]) for line in lines] == list(
        zip(texts, replies, strict=True)
    )
    assert generate(source, texts, **options | {"system": None}) != replies


def test_a_stop_text_ends_a_reply(tmp_path, source):
    file = support.write_rows(tmp_path / "rows.jsonl", rl.prompt_rows(3))
    run = functools.partial(
        generate_file, source, file, tmp_path / "out", samples=4, temperature=2.0, max_new_tokens=20
    )
    whole = max(rl.lines(run()), key=lambda line: len(line["completion_ids"]))["completion_ids"]
    end = next(n for n in range(2, len(whole) - 1) if max(whole[n - 2 : n]) < 128)
    cut = rl.lines(run(stop=bytes(whole[end - 2 : end]).decode()))
    assert len(cut) == 12
    assert (whole[:end], "stop") in [
        (line["completion_ids"], line["finish_reason"]) for line in cut
    ]


@exhaustive
@pytest.mark.distributed
def test_ranks_give_the_file_of_one_process(tmp_path, source):
    file = support.write_rows(tmp_path / "rows.jsonl", rl.prompt_rows(7))
    options = {"samples": 3, "temperature": 1.0, "max_new_tokens": 9}
    alone, spread = (
        generate_file(source, file, tmp_path / f"out-{n}", nproc=n, **options) for n in (1, 3)
    )
    assert spread.read_bytes() == alone.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompts=rows.jsonl", "--samples=2"], "at a temperature above 0"),
        (["--prompts=rows.jsonl", "--output=rows.jsonl"], "has the prompts"),
        (["--prompts=*.jsonl", "--output=rows.jsonl"], "has the prompts"),
        (["--prompts=.", "--output=new.jsonl"], "is in their folder"),
        (
            ["--prompts=rows.jsonl", "--top-p=2"],
            "top_p is 2.0, and should be less than or equal to 1",
        ),
        (["--prompts=rows.jsonl", "--output=old"], "'data.columns={prompt: words}' to answer"),
        (["--prompts=rows.jsonl", "--prompt=Hi"], "takes none of"),
        (["--prompts=rows.jsonl", "train.steps=3"], "Only keys of data"),
        (["Hello"], "is given as --prompt TEXT"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, source, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    support.write_rows(tmp_path / "rows.jsonl", [{"words": "Hi"}])
    (tmp_path / "old").write_text("kept")
    status, out, err = support.command(capsys, "generate", source, *arguments)
    assert (status, out, message in err) == (2, "", True), err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old", "rows.jsonl"]
    assert (tmp_path / "old").read_text() == "kept"


def test_an_output_keeps_its_link_and_its_mode_and_is_one_jobs_whole(tmp_path):
    (target := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    with replacing(link) as first, replacing(link) as second:
        first.write(b"1")
        second.write(b"22")
    assert (link.is_symlink(), target.read_text()) == (True, "1")
    assert target.stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(api.UserError, match="a pipe"):
        generate_file("unread", "rows.jsonl", tmp_path / "pipe")


def test_a_prompt_that_is_too_long_is_refused_before_any_is_answered(tmp_path, monkeypatch):
    source, positions = tmp_path / "source", 32
    oracles.save_tiny(source, "gpt2", vocab_size=rl.END + 1, n_positions=positions)
    save_tokenizer(load_tokenizer("bytes"), source)
    rows = [{"prompt": "Hi"}] * 3 + [{"prompt": "a " * positions}]
    file = support.write_rows(tmp_path / "rows.jsonl", rows)
    monkeypatch.setattr("meshloom.core.workflows.generate_file._REPLIES_AT_ONCE", 1)
    monkeypatch.setattr(Generator, "__call__", lambda *args, **kwargs: pytest.fail("It answered."))
    with pytest.raises(api.UserError, match=rf"rows.jsonl:4 has \d+ tokens.* only {positions} "):
        generate_file(source, file, tmp_path / "out.jsonl")
