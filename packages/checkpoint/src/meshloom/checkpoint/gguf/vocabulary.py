"""A tokenizer as GGUF's keys.

llama.cpp has its rules for splitting text built in, and a file only names one. The rule is found
here from the tokenizer's own definition, so added tokens or a new vocabulary do not hide it.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from gguf import Keys, TokenType

from meshloom.checkpoint.gguf.tensors import Metadata
from meshloom.core import api

_KEYS = Keys.Tokenizer
_SPACE = "▁"

_SUFFIX, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}", marks: str = "") -> str:
    return rf"{_SUFFIX}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_RULES = {
    (_GPT2,): "gpt-2",
    (r"\p{N}", _GPT2): "smollm",
    (_words(r"\p{N}{1,3}"),): "llama-bpe",
    (_words(r"\p{N}"),): "qwen2",
    (_words(r"\p{N}", r"[\p{L}\p{M}]", r"\p{M}"),): "qwen35",
    (_cased_words(r"\p{N}{1,3}", f"{_SUFFIX}?"),): "gpt-4o",
    (_cased_words(r"\p{N}", ""),): "tekken",
}
"""llama.cpp's name for each sequence of regular expressions that split a text."""

# llama.cpp's parsers of Gemma 4's replies must see these, and it hides control tokens.
_SHOWN = re.compile(
    r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>'
)


def vocabulary(model: api.ServedModel, tokenizer: Any, size: int, arch: str) -> Metadata:
    """Return the keys for transformers' `tokenizer`, with its tokens cut or padded to `size`."""
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    bpe = state["model"]
    if bpe["type"] != "BPE" or bpe["continuing_subword_prefix"] or bpe["end_of_word_suffix"]:
        raise _unknown("model", bpe["type"])
    tokens, types = _tokens(state, size)
    start = _start_id(model, tokenizer)
    metadata = (
        _pieces(state, tokens, model, arch) if bpe["byte_fallback"] else _bytes(state, tokens)
    )
    # llama.cpp strips the blanks after special tokens only for a model of this name.
    strips = any(token["rstrip"] for token in state["added_tokens"] if token["special"])
    is_phi3 = strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(tokens)
    eos = tokenizer.eos_token_id
    others = [stop for stop in reversed(model.stop_ids) if stop != eos]
    return metadata | {
        Keys.General.NAME: "phi3" if is_phi3 else None,
        _KEYS.LIST: tokens,
        _KEYS.TOKEN_TYPE: list(map(int, types)),
        _KEYS.ADD_BOS: start is not None,
        _KEYS.ADD_EOS: False,
        _KEYS.BOS_ID: next(n for n in (start, tokenizer.bos_token_id, eos) if n is not None),
        _KEYS.EOS_ID: eos,
        **dict(zip((_KEYS.EOT_ID, _KEYS.EOM_ID), others, strict=False)),
        "tokenizer.ggml.eos_token_ids": [eos, *others],  # for Ollama's own engine
        _KEYS.UNK_ID: tokenizer.unk_token_id,
        _KEYS.PAD_ID: tokenizer.pad_token_id,
    }


def _start_id(model: api.ServedModel, tokenizer: Any) -> int | None:
    """The token that the tokenizer puts before a text, if the trained prompts began with it."""
    encoding = tokenizer.backend_tokenizer.encode("a")
    first = model.tokenizer.encode_prompt("a", chat=model.chat)[0]
    return first if encoding.special_tokens_mask[0] and encoding.ids[0] == first else None


def _tokens(state: Any, size: int) -> tuple[list[str], list[TokenType]]:
    bpe = state["model"]
    found = {number: (text, TokenType.NORMAL) for text, number in bpe["vocab"].items()}
    for text in (f"<0x{byte:02X}>" for byte in range(256) if bpe["byte_fallback"]):
        if text in bpe["vocab"]:
            found[bpe["vocab"][text]] = text, TokenType.BYTE
    for added in state["added_tokens"]:
        text = added["content"]
        if text == bpe["unk_token"] and bpe["byte_fallback"]:
            found[added["id"]] = text, TokenType.UNKNOWN
        elif added["special"] and not _SHOWN.fullmatch(text):
            found[added["id"]] = text, TokenType.CONTROL
        elif not (_SPACE in text and text in bpe["vocab"]):  # a run of spaces is merged as usual
            found[added["id"]] = text, TokenType.USER_DEFINED
    entries = [found.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    return [text for text, _ in entries], [kind for _, kind in entries]


def _steps(part: Any, key: str) -> list[Any]:
    """The steps of a normalizer or a pre-tokenizer, without the sequences around them."""
    if part and part["type"] == "Sequence":
        return [step for child in part[key] for step in _steps(child, key)]
    return [part] if part else []


def _bytes(state: Any, tokens: Sequence[str]) -> Metadata:
    """Byte-level BPE, as in GPT-2."""
    for step in _steps(state["normalizer"], "normalizers"):
        if step["type"] != "NFC":
            raise _unknown("normalizer", step)
    steps, patterns = _steps(state["pre_tokenizer"], "pretokenizers"), []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2] if step["use_regex"] else []
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {"type": "Split", "pattern": {"Regex": pattern}} if (
                step["behavior"],
                step["invert"],
            ) in (("Isolated", False), ("Removed", True)):
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case _:
                raise _unknown("pre-tokenizer", step)
    merges = [" ".join(pair) for pair in state["model"]["merges"]]
    rule = _RULES.get(tuple(patterns)) if merges else "gpt-2"  # single bytes need no splitting
    if not rule or "ByteLevel" not in (step["type"] for step in steps):
        raise _unknown("pre-tokenizer", steps)
    if rule == "llama-bpe" and not state["model"]["ignore_merges"]:
        rule = "dbrx"  # the same, without looking whole words up first
    # llama.cpp wants at least one merge. That of the last token with itself yields no token.
    merges = merges or [f"{tokens[-1]} {tokens[-1]}"]
    return {_KEYS.MODEL: "gpt2", _KEYS.PRE: rule, _KEYS.MERGES: merges}


def _pieces(state: Any, tokens: Sequence[str], model: api.ServedModel, arch: str) -> Metadata:
    """SentencePiece's BPE, which falls back to bytes and writes a space as a character."""
    steps = _steps(state["normalizer"], "normalizers")
    prefix = False
    for step in [*steps, *_steps(state["pre_tokenizer"], "pretokenizers")]:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = True
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                # llama.cpp prefixes every stretch of text or none. A chat begins with a token.
                scheme = step["prepend_scheme"]
                prefix |= scheme == "always" or (scheme == "first" and not model.chat)
            case {"type": "Replace" | "Split", "pattern": {"String": " "}}:
                pass
            case _:
                raise _unknown("pre-tokenizer", step)
    merges = state["model"]["merges"]
    if arch == "gemma4" and merges and not prefix:
        spelled = [" ".join(pair) for pair in merges]
        return {_KEYS.MODEL: "gemma4", _KEYS.MERGES: spelled, _KEYS.ADD_PREFIX: False}
    # llama.cpp joins first the pair whose result has the highest score.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(text, len(merges))) for text in tokens]
    rules = {_KEYS.MODEL: "llama", _KEYS.PRE: "default", _KEYS.ADD_PREFIX: prefix}
    return rules | {_KEYS.SCORES: scores}


def _unknown(part: str, definition: Any) -> api.UserError:
    return api.UserError(
        f"The tokenizer's {part} {json.dumps(definition)[:400]} is none that meshloom can name to "
        "llama.cpp, which would give other token ids. Export with --merge, and try llama.cpp's "
        "convert_hf_to_gguf.py on that folder."
    )
