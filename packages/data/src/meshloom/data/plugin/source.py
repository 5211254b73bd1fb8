"""The recipe's `data` section."""

from __future__ import annotations

import codecs
import dataclasses
import datetime
import glob
import logging
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator

from meshloom.core import api
from meshloom.data.plugin.errors import as_user_errors
from meshloom.data.storage.paths import expand_user, path_kind
from meshloom.data.storage.suffixes import Format, TokenDtype
from meshloom.data.text.options import TextOptions
from meshloom.data.text.schema.columns import COLUMN_NAMES, is_header

if TYPE_CHECKING:
    from meshloom.data.text.dataset.load import TextData, TextSource
    from meshloom.data.text.tokenize.tokenizer import TextTokenizer

_NOT_OPTIONS = {"path", "weight", "weight_from_step"}
_PER_SOURCE = ("sample_rows", "sample_with_replacement")
_OPTIONS = frozenset(field.name for field in dataclasses.fields(TextOptions)) - {
    "pairs",
    "prompts",
    "target",
    "scored",
    *_PER_SOURCE,
}
_EXAMPLES_PER_READ = 512
_LONGEST_PROMPT = 2**20
_PART_ALIASES = {"completion": "response", "answer": "response", "question": "prompt"}


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _columns(value: Any) -> Any:
    if not isinstance(value, dict):
        return {} if value is None else value
    columns = {}
    for key, column in value.items():
        part = _PART_ALIASES.get(key, key)
        if part not in COLUMN_NAMES:
            hint = api.did_you_mean(str(part), COLUMN_NAMES)
            raise ValueError(
                f"has the unknown key {key!r}.{hint} The keys are {', '.join(COLUMN_NAMES)}"
            )
        columns[part] = str(column) if isinstance(column, int) else column
    named = [str(column) for column in columns.values() if column is not None]
    if len(columns) < len(value) or len(set(named)) < len(named):
        raise ValueError("should name each part once, and each column once")
    return columns


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("should be a text encoding, such as utf-8 or cp1251") from None
    return codecs.lookup(name).name


def _own_variables(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if taken := {"messages", "tools", "add_generation_prompt"} & set(options):
        raise ValueError(f"cannot set {min(taken)}, which comes from the rows")
    return options


def _count_or_share(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,9})?%", value):
        is_valid = 0 < float(value[:-1]) <= 100
    else:
        is_valid = type(value) is int and value > 0
    if not is_valid:
        raise ValueError("should be a number of rows such as 1000, or a share such as 20%")
    return value


RowCap = Annotated[int | str, BeforeValidator(_count_or_share)]
Location = Annotated[
    str, Field(min_length=1, pattern=r"^[^\x00]*$"), BeforeValidator(_path_as_text)
]
Columns = Annotated[
    dict[str, str | None],
    BeforeValidator(_columns, json_schema_input_type=dict[str, str | int | None] | None),
]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
TrainOn = Literal["all", "last"]


class SourceEntry(api.Section):
    """One source in a list. A key that is left out is the `data` section's."""

    path: Location
    weight: api.NonNegative | None = None
    """Its share of the examples. If no source has one, each example comes once an epoch."""
    weight_from_step: dict[api.Count, api.NonNegative] = Field(default_factory=dict)
    """Such as {1000: 0.2}: the weight from that step on."""
    columns: Columns | None = None
    train_on: TrainOn | None = None
    format: Format | None = None
    encoding: Encoding | None = None
    sheet: str | None = None
    image_root: Location | None = None
    token_dtype: TokenDtype | None = None
    max_rows: RowCap | None = None
    sample_rows: Annotated[api.Count, Field(le=10**9)] | None = None
    """Use this many rows, drawn at random once. If there are fewer, some come again."""
    sample_with_replacement: bool | None = None
    """Whether a row may be drawn again before all have been."""


_Written = str | SourceEntry | list[str | SourceEntry]
"""The ways in which a recipe file may name sources."""


def _entries(value: Any) -> list[SourceEntry]:
    items = value if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(i, str | os.PathLike | dict | SourceEntry) for i in items):
        raise ValueError(
            "should be a path, a URL, or a list of them or of {path: ..., weight: ...}"
        )
    entries = (i if isinstance(i, dict | SourceEntry) else {"path": i} for i in items)
    return [SourceEntry.model_validate(entry) for entry in entries]


def _are_rows(value: Any) -> bool:
    """A list of dicts is one of sources if any has a key that is, or looks like, a source's."""
    if not (isinstance(value, list | tuple) and value and all(isinstance(v, dict) for v in value)):
        return False
    keys = {key for row in value for key in row}
    is_source = any(
        key in SourceEntry.model_fields or api.did_you_mean(str(key), ["path"]) for key in keys
    )
    return not is_source or is_header(map(str, keys), {})


def _sources(value: Any) -> str | list[SourceEntry]:
    if not isinstance(value, str | os.PathLike):
        from meshloom.data.text.readers import in_memory

        if in_memory.is_table(value) or _are_rows(value):
            with as_user_errors():
                return in_memory.save_rows(value)
    entries = _entries(value)
    return entries[0].path if isinstance(value, str | os.PathLike) else entries


class FileData(api.DataSource):
    """Text and chat data in the files that people have, or in shard folders."""

    free_on_resume: ClassVar[frozenset[str]] = frozenset(
        {"train", "eval", "chat_template", "workers", "split_seed", "shuffle"} | _OPTIONS
    )
    """The fingerprint covers them all: it is of the examples themselves."""

    train: str | list[SourceEntry]
    """A file, glob, folder, shard folder or URL, or a list of them, with weights if wanted.
    From Python, also a table or a list of rows."""
    eval: str | float | list[SourceEntry] | None = None
    """The same without weights, or the fraction of `train` to hold out."""
    columns: Columns = Field(default_factory=dict)
    """Such as {prompt: question, response: answer}. Detected when absent. Null: not read."""
    chat_template: Location | None = None
    """A Jinja file, in place of the tokenizer's template."""
    max_rows: RowCap | None = None
    """Read only the first rows of each source in `train`: a number, or a share such as 20%."""
    shuffle: bool = True
    """False keeps the order of the files."""
    train_on: TrainOn = "all"
    """Which of the assistant's turns have labels."""
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    """What happens to a row with more than `max_length` tokens."""
    malformed: Literal["error", "skip"] = "error"
    """What happens to a row that cannot be read."""
    escape_delimiters: bool = True
    """Keep a turn delimiter that is typed in a user's, system or tool message as text."""
    template_options: Annotated[dict[str, JsonValue], AfterValidator(_own_variables)] = Field(
        default_factory=dict
    )
    """Variables for the chat template, such as {enable_thinking: false}."""
    template_date: datetime.date | None = None
    """The date that a chat template sees. Default: the day on which the data is tokenized."""
    pack: bool = True
    """Join documents of raw text. False: each starts an example of its own."""
    attend_across_documents: bool = False
    """Whether joined documents see each other."""
    split_seed: api.Natural = 0
    """Chooses the held-out fraction, so that runs with any `train.seed` share one."""
    format: Format | None = None
    """For files whose names do not say."""
    encoding: Encoding | None = None
    """For text that is not UTF-8, UTF-16, UTF-32 or Windows-1252."""
    sheet: str | None = None
    """For a workbook with several that could hold the data."""
    image_root: Location | None = None
    """The folder at which images' relative paths start, in place of the data file's."""
    token_dtype: TokenDtype | None = None
    """The type of the ids in a flat .bin file, where the ids and the vocabulary leave it open."""
    workers: Annotated[api.Natural, Field(le=256)] | None = None
    """Processes that tokenize. Default: up to 4, which share all cores."""

    @field_validator("train", mode="before", json_schema_input_type=_Written)
    @classmethod
    def _check_train(cls, value: Any) -> Any:
        sources = _sources(value)
        if isinstance(sources, list) and len({entry.weight is None for entry in sources}) > 1:
            raise ValueError("should give a weight to every source or to none")
        return sources

    @field_validator("eval", mode="before", json_schema_input_type=_Written | float | None)
    @classmethod
    def _check_eval(cls, value: Any) -> Any:
        if isinstance(value, int | float):
            if not 0 < value < 1:
                raise ValueError("should be a path, or a fraction between 0 and 1 such as 0.05")
            return value
        sources = None if value is None else _sources(value)
        if isinstance(sources, list) and any(
            e.weight is not None or e.weight_from_step for e in sources
        ):
            raise ValueError("should have no weights: each example is evaluated once")
        return sources

    def anchored(self) -> Self:
        keys = ("train", "eval", "chat_template")
        paths = {key: _anchored(getattr(self, key)) for key in keys}
        return self.model_copy(update={**paths, "image_root": _anchored_folder(self.image_root)})

    def build(self, context: api.DataContext) -> api.PreparedData:
        with as_user_errors():
            from meshloom.data.plugin.adapters import as_prepared_data

            tokenizer = self.load_tokenizer(context)
            options = self.options(**_asked_by(context))
            data = as_prepared_data(self.load(tokenizer, context), tokenizer, options)
        held = data.eval and partial(self._eval_prompts, data.eval, context)
        return dataclasses.replace(data, eval_prompts=held or None)

    def _eval_prompts(self, held: api.Examples, context: api.DataContext) -> list[api.Example]:
        if context.prompts:
            return list(_every(held))
        context = dataclasses.replace(context, pairs=False, target=None, prompts=api.Prompting())
        if not isinstance(self.eval, float):
            rows = {"train": self.eval, "eval": None, "shuffle": False, "max_rows": None}
            prompts = self.model_copy(update=rows).build(context)
            if any(prompts.report["dropped"].values()):
                logging.getLogger("meshloom").warning("For scoring: %s", " ".join(prompts.notes))
            return list(_every(prompts.train))
        wanted = {example.origin for example in _every(held)}
        unweighted: dict[str, Any] = {"weight": None, "weight_from_step": {}}
        sources = [entry.model_copy(update=unweighted) for entry in _entries(self.train)]
        whole = self.model_copy(update={"train": sources, "eval": None, "shuffle": False})
        found = (one for one in _every(whole.build(context).train) if one.origin in wanted)
        return list({prompt.origin: prompt for prompt in found}.values())

    def read_prompts(self, location: str, context: api.DataContext) -> api.PreparedData:
        rows = {"train": location, "eval": None, "shuffle": False, "max_rows": None}
        uncut = {"max_length": _LONGEST_PROMPT, "overlong": "error"}
        return self.model_copy(update=rows | uncut).build(context)

    def tokenizer(self, context: api.DataContext) -> api.Tokenizer:
        with as_user_errors():
            from meshloom.data.plugin.adapters import TokenizerAdapter

            return TokenizerAdapter(self.load_tokenizer(context), self.options())

    def load_tokenizer(self, context: api.DataContext) -> TextTokenizer:
        """Return the run's tokenizer with this section's chat template."""
        from meshloom.data.text.tokenize.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(context.tokenizer, self.chat_template, context.new_tokens)
        return dataclasses.replace(tokenizer, images=context.images, new_tokens=context.new_tokens)

    def load(self, tokenizer: TextTokenizer, context: api.DataContext) -> TextData:
        """Return the examples, from the cache if they are there."""
        from meshloom.data.text.dataset.load import load_data

        return load_data(
            self.sources(self.train, context),
            tokenizer,
            eval=self.model_copy(update={"max_rows": None}).sources(self.eval, context)
            if isinstance(self.eval, str | list)
            else self.eval,
            seed=context.seed,
            shuffle=self.shuffle,
            split_seed=self.split_seed,
            batch_size=context.batch_size,
            workers=self.workers,
            progress=context.show_progress,
        )

    def options(self, **overrides: Any) -> TextOptions:
        """Return the keys that decide which examples a file gives."""
        own = {name: getattr(self, name) for name in _OPTIONS}
        return TextOptions(**{**own, **overrides})

    def sources(self, value: str | list[SourceEntry], context: api.DataContext) -> list[TextSource]:
        """Return `train` or `eval` as sources, each with its options."""
        from meshloom.data.text.dataset.load import TextSource

        return [
            TextSource(
                entry.path,
                self.options(
                    **_asked_by(context),
                    **entry.model_dump(exclude=_NOT_OPTIONS, exclude_none=True),
                ),
                entry.weight,
                entry.weight_from_step,
            )
            for entry in _entries(value)
        ]


def _asked_by(context: api.DataContext) -> dict[str, Any]:
    """The options that the objective sets."""
    from meshloom.data.plugin.adapters import prompt_options

    kinds = {"pairs": context.pairs, "target": context.target, "scored": context.scored}
    return kinds | {"prompts": prompt_options(context.prompts)}


def _every(examples: api.Examples) -> Iterator[api.Example]:
    for start in range(0, len(examples), _EXAMPLES_PER_READ):
        yield from examples.read(0, start, start + _EXAMPLES_PER_READ)


def _anchored_folder(folder: str | None) -> str | None:
    return folder and str(expand_user(folder).absolute())


def _anchored(value: Any) -> Any:
    if isinstance(value, list):
        return [
            e.model_copy(
                update={"path": _anchored(e.path), "image_root": _anchored_folder(e.image_root)}
            )
            for e in value
        ]
    if not isinstance(value, str) or "://" in value:
        return value
    # The working folder's own name is no pattern.
    is_pattern = glob.escape(value) != value and not path_kind(value)
    return str(Path(glob.escape(str(Path.cwd())) if is_pattern else Path.cwd(), expand_user(value)))
