"""What is saved of a tokenizer: its source's files, and the chat template in use."""

import json
import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from meshloom.data.text import load_tokenizer
from meshloom.data.text.tokenize.tokenizer import save_tokenizer

OWN, GIVEN = (word + "{% for m in messages %}{{ m.content }}</s>{% endfor %}" for word in "OG")
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def source(tmp_path):
    """A folder whose tokenizer.json splits digits, which the class GPT2Tokenizer does not."""

    def make(**config):
        splits = tokenizers.pre_tokenizers
        pieces = [*sorted(splits.ByteLevel.alphabet()), "12"]
        model = tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, [("1", "2")])
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = splits.Sequence([splits.Digits(True), splits.ByteLevel(False)])
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["</s>"])
        (folder := tmp_path / "source").mkdir(exist_ok=True)
        backend.save(str(folder / "tokenizer.json"), pretty=False)
        files = {
            "tokenizer_config.json": {"eos_token": "</s>", "chat_template": OWN, **config},
            "special_tokens_map.json": {},
            "config.json": {"model_type": "gpt2"},
            "video_preprocessor_config.json": {"fps": 2},
            "chat_template.json": {"chat_template": OWN},
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=3))
        return folder

    return make


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "GPT2TokenizerFast", "PreTrainedTokenizerFast"])
def test_the_files_are_unchanged_even_once_the_source_is_gone(name, source, tmp_path):
    folder = source(tokenizer_class=name)
    (folder / "config.json").unlink()
    tokenizer, before = load_tokenizer(str(folder)), contents(folder)
    shutil.rmtree(folder)
    save_tokenizer(tokenizer, tmp_path / "saved")
    assert contents(tmp_path / "saved") == before | {"chat_template.jinja": OWN.encode()}


def test_the_template_in_use_outranks_the_sources(source, write, tmp_path):
    folder, saved = source(tokenizer_class="GPT2Tokenizer"), tmp_path / "saved"
    save_tokenizer(load_tokenizer(str(folder), write("t.jinja", GIVEN)), saved)
    assert (
        AutoTokenizer.from_pretrained(saved).apply_chat_template(CHAT, tokenize=False) == "GHi</s>"
    )
    assert contents(saved)["tokenizer_config.json"] == contents(folder)["tokenizer_config.json"]
    assert not (saved / "chat_template.json").exists()


def test_named_templates_are_all_kept(source, tmp_path):
    named = [{"name": "default", "template": OWN}, {"name": "tool_use", "template": GIVEN}]
    save_tokenizer(load_tokenizer(str(source(chat_template=named))), tmp_path / "saved")
    found = AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template
    assert found == {"default": OWN, "tool_use": GIVEN}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"tokenizer_class": "LlamaTokenizerFast"},
        {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": None, "sep_token": "</s>"},
    ],
)
def test_the_saved_folder_alone_gives_the_same_tokenizer(config, source, tmp_path):
    tokenizer = load_tokenizer(str(source(**config)))
    save_tokenizer(tokenizer, tmp_path / "saved")
    again = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert again.encode("a 12", add_special_tokens=False) == tokenizer.backend.encode("a 12").ids
    assert again.eos_token == "</s>"
    assert b"TokenizersBackend" not in contents(tmp_path / "saved")["tokenizer_config.json"]


def test_the_run_says_whether_it_follows_the_class_and_the_advice_works(source, write, load):
    path = write("t.jsonl", [{"text": "12"}])
    data = load(path, load_tokenizer(str(source(tokenizer_class="GPT2Tokenizer"))))
    assert "The run follows the class" in data.notes[0]
    assert len(next(iter(data.train)).input_ids) == 2
    folder = source(tokenizer_class="PreTrainedTokenizerFast")
    (folder / "config.json").unlink()
    data = load(path, load_tokenizer(str(folder)))
    assert (data.notes, len(next(iter(data.train)).input_ids)) == ([], 3)


@pytest.mark.hub
def test_a_tokenizer_from_the_hub_is_saved_unchanged(tmp_path):
    from huggingface_hub import hf_hub_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    save_tokenizer(load_tokenizer(name), tmp_path)
    for file in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        with open(hf_hub_download(name, file), "rb") as original:  # noqa: PTH123
            assert (tmp_path / file).read_bytes() == original.read()
