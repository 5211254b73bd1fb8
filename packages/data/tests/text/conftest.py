"""Helpers for the tests of the text readers."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import tokenizers

from meshloom.data.text import TextOptions, TextSource, load_data, load_tokenizer
from meshloom.data.text.tokenize.tokenizer import TextTokenizer

_CORPUS = [
    "The quick brown fox jumps over the lazy dog.\n\nWhere is the café? It is there, at 12.",
    "user assistant system tool model first second answer question reply think",
    "".join(map(chr, range(32, 127))) + "\t\n",
]


@pytest.fixture(scope="session")
def byte_tokenizer():
    return load_tokenizer("bytes")


@pytest.fixture
def write(tmp_path):
    """Save text, bytes or rows as a file, and return its path."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture
def load(byte_tokenizer):
    """Load one source in file order."""

    def run(path, tokenizer=byte_tokenizer, **options):
        source = TextSource(str(path), TextOptions(**options))
        return load_data([source], tokenizer, shuffle=False)

    return run


@pytest.fixture
def texts(load, byte_tokenizer):
    """Return a source's examples as text, with the trained parts in ⟦ and ⟧, and § for the end."""

    def run(path, tokenizer=byte_tokenizer, **options):
        data = path if hasattr(path, "train") else load(path, tokenizer, **options)
        return [_marked(example, tokenizer).replace("<|endoftext|>", "§") for example in data.train]

    return run


def _marked(example, tokenizer):
    runs = []
    for token, label in zip(example.input_ids.tolist(), example.labels.tolist(), strict=True):
        assert label in (token, -100)
        if not runs or runs[-1][0] != (label == token):
            runs.append((label == token, []))
        runs[-1][1].append(token)
    pieces = [(on, tokenizer.backend.decode(ids, skip_special_tokens=False)) for on, ids in runs]
    return "".join(f"⟦{piece}⟧" if on else piece for on, piece in pieces)


@pytest.fixture(scope="session")
def trl_templates():
    """The folder of real chat templates that TRL ships, found without importing it."""
    return Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


@pytest.fixture(scope="session")
def make_tokenizer():
    """Train a small tokenizer of a common kind, with a template's delimiters as its tokens."""

    def make(template="", kind="byte-level", start=False, delimiters=True):
        backend = _trained(kind)
        found = re.findall(r"<[|｜][^<>\s'\"]+[|｜]>|<\w+_of_turn>", template)  # noqa: RUF001
        backend.add_special_tokens(["<s>", "</s>", *(sorted(set(found)) if delimiters else [])])
        backend.add_tokens([tag for tag in ("<think>", "</think>") if tag in template])
        if start:
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single="<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
            )
        special = {"bos_token": "<s>", "eos_token": "</s>"}
        return TextTokenizer(kind, backend.to_str(), special, {"default": template}, True)

    return make


def _trained(kind):
    splits, trainers = tokenizers.pre_tokenizers, tokenizers.trainers
    if kind == "byte-level":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.pre_tokenizer = splits.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = splits.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    else:
        unigram = kind == "unigram"
        backend = tokenizers.Tokenizer(
            tokenizers.models.Unigram() if unigram else tokenizers.models.BPE()
        )
        backend.pre_tokenizer = splits.Metaspace(prepend_scheme="first")
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
        make = trainers.UnigramTrainer if unigram else trainers.BpeTrainer
        trainer = make(special_tokens=["<s>", "</s>"], show_progress=False)
    # As in real SentencePiece vocabularies, no piece joins a line break to a word.
    backend.train_from_iterator(
        [part for text in _CORPUS for part in re.split("(\n)", text)], trainer
    )
    return backend


@pytest.fixture(scope="session")
def as_transformers():
    """Return transformers' own tokenizer for one of ours."""

    def convert(tokenizer):
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.state),
            chat_template=tokenizer.templates["default"],
            **tokenizer.special_tokens,
        )

    return convert
