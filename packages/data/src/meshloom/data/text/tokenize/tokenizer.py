"""Loads a tokenizer as transformers does, with the chat template that is in use."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any, cast

import tokenizers
import xxhash

from meshloom.data.errors import DataError
from meshloom.data.storage.paths import expand_user, path_kind
from meshloom.data.text.limits import MAX_TEMPLATE_BYTES
from meshloom.data.text.rows import quote
from meshloom.data.text.schema.images import ImageTokenFormat
from meshloom.data.text.schema.values import check_unicode
from meshloom.data.text.tokenize import tokenizer_files

BYTES = "bytes"
_BYTES_END = "<|endoftext|>"
_VOCABULARY_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")


@dataclass(frozen=True)
class TokenizerSource:
    """The files that a tokenizer was loaded from, and what transformers made of them."""

    files: Mapping[str, bytes]
    class_name: str
    has_end_token: bool


@dataclass(frozen=True)
class TextTokenizer:
    """A tokenizer with its chat templates, as plain data, so that workers need no transformers."""

    name: str
    state: str
    """The tokenizer's `tokenizer.json`."""
    special_tokens: Mapping[str, str]
    """Such as `eos_token`, as a chat template sees them."""
    templates: Mapping[str, str]
    """By name. `tool_use`, if there is one, is for rows with tools, and `default` for the rest."""
    has_own_template: bool
    source: TokenizerSource | None = field(default=None, compare=False, repr=False)
    """Kept for saving: the folder may be gone by then. None for a tokenizer without files."""
    images: ImageTokenFormat | None = None
    """None for a model that takes no images."""
    new_tokens: Sequence[str] = field(default=(), compare=False)
    """The special tokens that the user has asked for."""

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """The encoder. Its offsets are exact, and it adds, pads and cuts nothing."""
        backend = _parse(self.state)
        backend.post_processor = tokenizers.processors.Sequence([])
        return backend

    @cached_property
    def framing(self) -> tokenizers.Tokenizer:
        """The encoder that adds the tokenizer's own special tokens around a text or a pair."""
        return _parse(self.state)

    @property
    def pad_token(self) -> str:
        """The token that pads a batch: the end token, unless the tokenizer has another."""
        own = self.special_tokens.get("pad_token")
        is_known = own and self.backend.token_to_id(own) is not None
        return own if own and is_known else self.special_tokens["eos_token"]

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a text: nothing, or its start token."""
        return _start_ids(_parse(self.state))

    @cached_property
    def end_id(self) -> int:
        """The token that ends a document."""
        return cast(int, self.backend.token_to_id(self.special_tokens["eos_token"]))

    @cached_property
    def vocab_size(self) -> int:
        """One more than the largest id."""
        return max(self._vocabulary.values()) + 1

    @cached_property
    def is_bytes(self) -> bool:
        """Whether this is the `bytes` tokenizer, or an export of it."""
        return self.vocab_size == 257 and self._vocabulary == _bytes_backend().get_vocab()

    @cached_property
    def vocabulary_digest(self) -> str:
        """Changes when an id means another token."""
        return _digest(sorted(self._vocabulary.items()))

    @property
    def template_digest(self) -> str:
        """Changes with the chat templates."""
        return _digest(sorted((name, text.strip()) for name, text in self.templates.items()))

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    @cached_property
    def digest(self) -> str:
        """Changes when the ids of any text can."""
        return _digest([self.state, sorted(self.special_tokens.items())])

    @cached_property
    def notes(self) -> list[str]:
        """What the user must know about it."""
        if not self.source or self.source.class_name == tokenizer_files.ANY_CLASS:
            return []
        if (text := tokenizer_files.disagreement(self.source.files, self.backend)) is None:
            return []
        return [
            f"The tokenizer.json of {self.name} and its class {self.source.class_name} give other "
            f"ids for {quote(text)}. The run follows the class, as AutoTokenizer of transformers 5 "
            "does. To follow tokenizer.json, set model.tokenizer to a copy of the tokenizer's "
            f'files with "tokenizer_class": "{tokenizer_files.ANY_CLASS}" in tokenizer_config.json.'
        ]

    def started(self, ids: list[int]) -> list[int]:
        """Return `ids` with exactly one start token, if the tokenizer has one."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def to_continue(self, text: str) -> list[int]:
        """Return the ids of text that a model is to continue."""
        ids = self.backend.encode(check_unicode(text), add_special_tokens=False).ids
        # A model needs a token to start from, and after an end token a document begins.
        return self.started(ids) or [self.end_id]

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {**state, "source": None}


def load_tokenizer(
    name: str, chat_template: str | Path | None = None, new_tokens: Sequence[str] = ()
) -> TextTokenizer:
    """Load `name`: a Hub id, a folder or "bytes". `chat_template` is a Jinja file.

    `new_tokens` become special tokens, with the next ids if the vocabulary lacks them.
    """
    given = None if chat_template is None else _read_template(expand_user(chat_template))
    loaded = None if name == BYTES else _auto_tokenizer(name)
    if loaded is None:
        backend, special, own = _bytes_backend(), {"eos_token": _BYTES_END}, None
    else:
        backend, own = loaded.backend_tokenizer, loaded.chat_template
        special = {key: str(token) for key, token in loaded.special_tokens_map.items()}
    source = None if loaded is None else _source(name, loaded)
    end = special.get("eos_token") or special.get("sep_token")
    if end is None or backend.token_to_id(end) is None:
        raise DataError(
            f"The tokenizer of {name!r} has no end token. Set eos_token in its "
            "tokenizer_config.json, or set model.tokenizer."
        )
    special["eos_token"] = end
    backend.no_truncation()
    backend.no_padding()
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    if new := [text for text in dict.fromkeys(new_tokens) if text not in known]:
        backend.add_special_tokens([tokenizers.AddedToken(text, normalized=False) for text in new])
        if source:
            source = replace(source, files=tokenizer_files.with_tokens_of(backend, source.files))
    chosen = given or own or _default_template(backend)
    templates = dict(chosen) if isinstance(chosen, dict) else {"default": chosen}
    if "default" not in templates:
        raise DataError(
            f"{name!r} has the chat templates {sorted(templates)} and no default. "
            "Save one as a file and set data.chat_template."
        )
    return TextTokenizer(name, backend.to_str(), special, templates, bool(given or own), source)


def save_tokenizer(tokenizer: TextTokenizer, folder: Path) -> None:
    """Write the source's files unchanged, and the chat template in use.

    tokenizer_config.json changes only if `AutoTokenizer` would otherwise load another tokenizer
    from them: the folder may have no config.json to name the class.
    """
    source = tokenizer.source
    files = {tokenizer_files.STATE: tokenizer.state.encode(), **(source.files if source else {})}
    tokenizer_files.write_files(files, tokenizer.templates, folder)
    if source is None:
        settings = {"tokenizer_class": tokenizer_files.ANY_CLASS, **tokenizer.special_tokens}
        tokenizer_files.set_in_config(folder, **settings)
        return
    if not source.has_end_token:
        tokenizer_files.set_in_config(folder, eos_token=tokenizer.special_tokens["eos_token"])
    named = json.loads(files.get(tokenizer_files.CONFIG, "{}")).get("tokenizer_class") or ""
    is_named = _class_name(named) == source.class_name
    if not is_named and not (named and _loads_as(folder, tokenizer)):
        tokenizer_files.set_in_config(folder, tokenizer_class=source.class_name)


def _source(name: str, loaded: Any) -> TokenizerSource:
    folder = expand_user(name) if path_kind(name) == "folder" else None
    try:
        files = tokenizer_files.read_files(name, folder, loaded)
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
        ) from None
    return TokenizerSource(files, _class_name(type(loaded).__name__), bool(loaded.eos_token))


def _class_name(name: str) -> str:
    """Return a tokenizer class's name in the form that transformers 4 and 5 both know."""
    if name in ("TokenizersBackend", tokenizer_files.ANY_CLASS):
        return tokenizer_files.ANY_CLASS
    return name.removesuffix("Fast")


def _loads_as(folder: Path, tokenizer: TextTokenizer) -> bool:
    try:
        return load_tokenizer(str(folder)).digest == tokenizer.digest
    except DataError:
        return False


def _auto_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    remedy = "Check model.source, or set model.tokenizer to a Hub id, a folder or `bytes`."
    folder, is_folder = expand_user(name), path_kind(name) == "folder"
    # Given only a config.json, transformers makes up a tokenizer with an empty vocabulary.
    if is_folder and not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        raise DataError(f"The folder {name!r} has no tokenizer files. {remedy}")
    try:
        source = str(folder) if is_folder else name
        loaded: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # The Hub client and the parsers raise a dozen kinds.
        cause = " ".join(str(error).split())[:240]
        if isinstance(error, OSError) and not is_folder:
            cause = "it is not a folder, and the Hub has no such model or cannot be reached"
        raise DataError(f"Cannot load the tokenizer of {name!r}: {cause}. {remedy}") from None
    if not isinstance(getattr(loaded, "backend_tokenizer", None), tokenizers.Tokenizer):
        raise DataError(
            f"The tokenizer of {name!r} is not one of the `tokenizers` library, whose offsets "
            "place the labels. Set model.tokenizer to a copy that has a tokenizer.json."
        )
    return loaded


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def _parse(state: str) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(state)


def _start_ids(backend: tokenizers.Tokenizer) -> list[int]:
    encoding = backend.encode("a")
    return list(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])


def _default_template(backend: tokenizers.Tokenizer) -> str:
    body = resources.files("meshloom.data.text.chat").joinpath("default.jinja").read_text("utf-8")
    start = "".join(backend.id_to_token(number) or "" for number in _start_ids(backend))
    return f"{{{{- {json.dumps(start, ensure_ascii=False)} }}}}\n{body}" if start else body


def _read_template(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEMPLATE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(
            f"Cannot read data.chat_template {str(path)[:200]!r}: {cause}. "
            "Give the path of a Jinja file."
        ) from None
    if not content.strip() or len(content) > MAX_TEMPLATE_BYTES:
        raise DataError(f"The chat template {path} is empty or past the limit of 1 MiB. Mend it.")
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise DataError(f"The chat template {path} is not UTF-8. Save it as UTF-8.") from None


def _bytes_backend() -> tokenizers.Tokenizer:
    # The byte-level pre-tokenizer shows a printable byte as itself and the others from U+0100 on.
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = iter(range(0x100, 0x200))
    vocab = {chr(byte if byte in printable else next(others)): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([_BYTES_END])
    return backend
