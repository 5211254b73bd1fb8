"""`model.new_tokens`, judged by what transformers loads from the export."""

import json

import pytest
import tokenizers
import torch
import transformers

import oracles
import support
from meshloom.conformance.runs import write_rows
from meshloom.core import api

_NEW = "model.new_tokens=['<call>', '<done>', '<call>', '<|endoftext|>']"


@pytest.fixture
def source(tmp_path):
    """A model with exactly its tokenizer's 257 rows, and files as transformers 4 left them."""
    folder = tmp_path / "source"
    oracles.save_tiny(folder, vocab_size=257, tie_word_embeddings=False)
    api.load_tokenizer(api.DataContext("bytes")).save(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {"256": {"content": "<|endoftext|>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "added_tokens.json").write_text('{"<|endoftext|>": 256}')
    write_rows(tmp_path / "train.jsonl", [{"prompt": "Hi", "response": "<call>a<done>"}] * 4)
    return folder


def _train(folder, source, *keys):
    model = json.dumps({"source": str(source)})
    return support.train(support.tiny_recipe(folder, f"model={model}", *keys))


def test_the_export_has_the_tokens_and_keeps_the_old_rows(tmp_path, source):
    keys = _NEW, "optimizer={type: sgd, lr: 0.1}", "train.steps=1"
    _train(tmp_path, source, *keys)
    run = _train(tmp_path, source, *keys, "train.steps=2")
    text, export = "<call>a<done>", run / "export"
    ids = transformers.AutoTokenizer.from_pretrained(export).encode(text)
    assert ids == [257, ord("a"), 258]
    assert tokenizers.Tokenizer.from_file(str(export / "tokenizer.json")).encode(text).ids == ids
    before, after = (oracles.load(at).get_input_embeddings().weight for at in (source, export))
    assert len(after) == 259
    assert torch.equal(after[200], before[200])  # no row has this byte
    with pytest.raises(api.UserError, match=r"model\.new_tokens"):
        _train(tmp_path, source, *keys, "model.new_tokens=['<done>', '<call>']", "train.steps=3")


def test_lora_trains_the_new_rows(tmp_path, source):
    run = _train(tmp_path, source, _NEW, "lora={rank: 2}", "train.steps=1")
    (adapter,) = (run / "export").rglob("adapter_config.json")
    trained = json.loads(adapter.read_text())["trainable_token_indices"]
    assert {257, 258} <= set(trained["lm_head"])


def test_other_weights_must_still_fit(tmp_path, source):
    with pytest.raises(api.UserError, match="do not fit the model"):
        _train(tmp_path, source, _NEW, "model.config.intermediate_size=512")
