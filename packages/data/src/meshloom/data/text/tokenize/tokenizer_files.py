"""The files of a tokenizer and its processor, which an export holds as its source had them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

STATE = "tokenizer.json"
CONFIG = "tokenizer_config.json"
ANY_CLASS = "PreTrainedTokenizerFast"
"""The class that reads tokenizer.json as it is. transformers 4 and 5 both know this name."""

_PROCESSOR_TEMPLATE = "chat_template.json"
_TOKENIZER_FILES = (
    *(STATE, CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "tekken.json"),
)
_PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    _PROCESSOR_TEMPLATE,
)
_PROBES = ("In 2023, 1,234.5 of\n\n1. it's  two\tWords", " cafe\u0301 \ufb01 日本語 😀\r\n  x", "")
_PROBED_TOKENS = 2000


def read_files(name: str, folder: Path | None, loaded: Any) -> dict[str, bytes]:
    """Read the files of transformers' tokenizer `loaded`, from `folder` or the Hub's `name`."""
    names = {*_TOKENIZER_FILES, *_PROCESSOR_FILES, *loaded.vocab_files_names.values()}
    folder = folder or _snapshot(name, sorted(names))
    paths = [folder / file for file in sorted(names)] if folder else []
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def _snapshot(name: str, files: list[str]) -> Path | None:
    """Return the Hub cache's folder from which the tokenizer came, with its other files."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    cached = (try_to_load_from_cache(name, file) for file in (CONFIG, *files))
    if not (found := next((path for path in cached if isinstance(path, str)), None)):
        return None
    folder = Path(found).parent
    with suppress(OSError):  # Offline, the cache has all that there is.
        for file in files:
            if try_to_load_from_cache(name, file, revision=folder.name) is None:
                with suppress(RemoteEntryNotFoundError):
                    hf_hub_download(name, file, revision=folder.name)
    return folder


def with_tokens_of(backend: tokenizers.Tokenizer, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return a source's `files` with the added tokens of `backend` wherever they are listed."""
    state = backend.to_str()
    added = json.loads(state)["added_tokens"]
    changed: dict[str, Any] = {}
    if "added_tokens.json" in files:
        changed["added_tokens.json"] = {token["content"]: token["id"] for token in added}
    if "added_tokens_decoder" in (config := json.loads(files.get(CONFIG, b"{}"))):
        by_id = {str(one["id"]): {k: v for k, v in one.items() if k != "id"} for one in added}
        changed[CONFIG] = config | {"added_tokens_decoder": by_id}
    texts = {name: json.dumps(one, indent=2, ensure_ascii=False) for name, one in changed.items()}
    return {**files, STATE: state.encode(), **{name: text.encode() for name, text in texts.items()}}


def write_files(files: Mapping[str, bytes], templates: Mapping[str, str], folder: Path) -> None:
    """Write `files`, and `templates` as the Jinja files that outrank any template in them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        # A processor would prefer this file to the template in use.
        if name != _PROCESSOR_TEMPLATE or _template_in(content) == templates["default"]:
            (folder / name).write_bytes(content)
    listed = _template_in(files.get(CONFIG, b"{}"))
    if isinstance(listed, list) and {t["name"]: t["template"] for t in listed} == templates:
        return
    for name, text in templates.items():
        path = folder / "additional_chat_templates" / f"{Path(name).name}.jinja"
        path = folder / "chat_template.jinja" if name == "default" else path
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())


def _template_in(content: bytes) -> Any:
    with suppress(ValueError, AttributeError):
        return json.loads(content).get("chat_template")
    return None


def set_in_config(folder: Path, **values: str) -> None:
    """Change keys of the folder's tokenizer_config.json."""
    path = folder / CONFIG
    config = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(config | values, indent=2, ensure_ascii=False), "utf-8")


def disagreement(files: Mapping[str, bytes], used: tokenizers.Tokenizer) -> str | None:
    """Return a text to which the source's tokenizer.json gives other ids than `used` does."""
    try:
        written = tokenizers.Tokenizer.from_buffer(files[STATE])
    except Exception:  # The library raises nothing narrower, and the file may be absent.
        return None
    written.no_truncation()
    written.no_padding()
    size = written.get_vocab_size()
    pieces = written.decode_batch([[n] for n in range(0, size, size // _PROBED_TOKENS + 1)])
    texts = [*_PROBES, *pieces]
    ours, theirs = (t.encode_batch_fast(texts, add_special_tokens=False) for t in (used, written))
    return next(
        (text for text, a, b in zip(texts, ours, theirs, strict=True) if a.ids != b.ids), None
    )
