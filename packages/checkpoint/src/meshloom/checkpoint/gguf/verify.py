"""`--verify`: run an export in llama.cpp, and compare it with the trained model."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshloom.checkpoint.gguf import llama_cpp
from meshloom.checkpoint.gguf.export import GgufExport
from meshloom.checkpoint.gguf.file_types import FILE_TYPES
from meshloom.checkpoint.gguf.llama_cpp import Server
from meshloom.core import api

_TEXTS = (
    "The harbour opens at 6:45, and it's 12,345.67 km away.\n\nWe'll  sail\tthen, WON'T we?",
    "def mean(xs):\n    return sum(xs) / len(xs)  # camelCase_2048\r\nok",
    "Größe, café, naïve: привет, 你好世界, こんにちは 🙂",
)
_TOKENS, _POSITIONS, _CANDIDATES = 96, 8, 64
_FLOOR = -80.0

_log = logging.getLogger("meshloom")


def verify(export: GgufExport, path: Path, kind: str, logits: Callable[[Tensor], Tensor]) -> None:
    """Raise `RunError` unless llama.cpp runs the file `path` as the trained model.

    Rounding would hide a small mistake, so any other type than F32 is also compared in F32.
    """
    model, exact_limit = export.model, export.architecture.tolerance
    prompt = model.tokenizer.encode_prompt(" ".join(_TEXTS), chat=model.chat)
    ids = prompt[: max(min(_TOKENS, export.architecture.context - 2), 1)]
    expected = logits(torch.tensor([ids]))[0].log_softmax(-1)
    errors = {}
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        base, adapter = Path(scratch, "model.gguf"), Path(scratch, "adapter.gguf")
        if model.adapter or kind != "f32":
            export.write_model(base, "f32")
        if model.adapter:
            export.write_adapter(adapter, "f32")
        files = {"f32": (base, adapter if model.adapter else None)}
        files[kind] = (base, path) if model.adapter else (path, None)
        for name, (whole, lora) in files.items():
            with llama_cpp.serving(whole, lora) as server:
                if name == kind:
                    _check_prompts(server, export)
                    _check_stops(server, export, ids[:1])
                plain = export.tokenizer.encode("a", add_special_tokens=False)[-1]
                errors[name] = _error(server, ids, expected, plain)
            if not errors[name] <= (limit := exact_limit + FILE_TYPES[name]):
                raise _failure(
                    f"its log-probabilities in {name} differ from the checkpoint's by "
                    f"{errors[name]:.1e} of their spread, which is above {limit:.2g}"
                )
    _log.info(
        "Verified in llama.cpp: the same token ids%s and stop tokens. The log-probabilities differ "
        "by %s of their spread.",
        ", rendered chats" if model.chat else "",
        " and ".join(f"{error:.1e} ({name})" for name, error in errors.items()),
    )


def _failure(cause: str) -> api.RunError:
    return api.RunError(f"In llama.cpp, {cause}. The export was not published.")


def _check_prompts(server: Server, export: GgufExport) -> None:
    tokenizer = export.model.tokenizer
    if not (export.model.chat and isinstance(tokenizer, api.ChatTokenizer)):
        for text in _TEXTS:
            _same_ids(export, _tokenized(server, text), tokenizer.encode_prompt(text, chat=False))
        return
    turns = list(zip(("user", "assistant", "user"), _TEXTS, strict=True))
    variables: dict[str, bool] = {}
    for chat in (turns[:1], turns, [("system", "Answer in few words."), *turns]):
        try:
            expected = tokenizer.encode_chat(chat).input_ids.tolist()
        except api.UserError:
            if len(chat) == 1:
                raise
            continue  # the template takes no such conversation
        if (found := _prompted(server, chat, variables)) != expected and not variables:
            variables = {"enable_thinking": False}
            if (plain := _prompted(server, chat, variables)) == expected:
                found = plain
                _log.warning(
                    "llama.cpp turns this template's thinking on, and training left it off. Start "
                    "llama.cpp with --reasoning off."
                )
        _same_ids(export, found, expected)


def _prompted(
    server: Server, chat: Sequence[tuple[str, str]], variables: dict[str, bool]
) -> list[int]:
    messages = [{"role": role, "content": text} for role, text in chat]
    answer = server.ask("/apply-template", messages=messages, chat_template_kwargs=variables)
    return _tokenized(server, answer["prompt"])


def _tokenized(server: Server, text: str) -> list[int]:
    return list(server.ask("/tokenize", content=text, add_special=True)["tokens"])


def _same_ids(export: GgufExport, found: list[int], expected: list[int]) -> None:
    if found != expected:
        at = next(i for i in range(len(found) + 1) if found[i : i + 1] != expected[i : i + 1])
        theirs, ours = (
            export.tokenizer.convert_ids_to_tokens(ids[max(at - 2, 0) : at + 4])
            for ids in (found, expected)
        )
        raise _failure(f"a prompt has the tokens {theirs} where training had {ours}")


def _check_stops(server: Server, export: GgufExport, prompt: list[int]) -> None:
    for stop in export.model.stop_ids:
        if _next_token(server, prompt, stop, n_predict=2)["stop_type"] != "eos":
            name = export.tokenizer.convert_ids_to_tokens(stop)
            raise _failure(f"a reply goes on after the stop token {name!r}")


def _next_token(server: Server, prompt: list[int], forced: int, **options: int) -> Any:
    settings = {"temperature": 0, "cache_prompt": False, "logit_bias": [[forced, 1e9]]}
    return server.ask("/completion", prompt=prompt, **settings, **options)


def _error(server: Server, ids: list[int], expected: Tensor, plain: int) -> float:
    """The RMS error of llama.cpp's likeliest tokens, over the spread of all log-probabilities.

    The reply is forced to be the token `plain`: llama.cpp holds back a part of a character.
    """
    differences = []
    for length in sorted({-(-len(ids) * (i + 1) // _POSITIONS) for i in range(_POSITIONS)}):
        answer = _next_token(server, ids[:length], plain, n_predict=1, n_probs=_CANDIDATES)
        for entry in answer["completion_probabilities"][0]["top_logprobs"]:
            found = float("nan") if entry["logprob"] is None else entry["logprob"]
            # llama.cpp reports the logarithm of a probability in fp32, which may have become 0.
            differences.append(max(found, _FLOOR) - expected[length - 1, entry["id"]].clamp(_FLOOR))
    return float(torch.stack(differences).square().mean().sqrt() / expected.std(-1).mean())
