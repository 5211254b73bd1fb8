"""`meshloom data`."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from meshloom.core import api
from meshloom.data.plugin.errors import as_user_errors
from meshloom.data.plugin.source import FileData
from meshloom.data.text.rows import printable
from meshloom.data.urls import public_url

Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE] [KEY=VALUE]...", help="As for `meshloom train`."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a data set that is there.")]
Compression = Annotated[str | None, typer.Option(help="zstd, or none by default.")]


class DataCommand(api.Command):
    """Inspect training data, prepare, verify or convert shard folders, and clear the cache."""

    def build(self) -> typer.Typer:
        app = typer.Typer(
            help=type(self).__doc__,
            add_completion=False,
            no_args_is_help=True,
            pretty_exceptions_enable=False,
        )
        for command in (inspect, prepare, verify, convert, cache):
            app.command()(as_user_errors()(command))
        return app


def inspect(
    arguments: Arguments = None,
    show: Annotated[int, typer.Option(min=0, help="How many examples to show.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Show examples with their trained tokens, lengths, duplicates and dropped rows."""
    from rich.console import Console

    from meshloom.data.text.dataset.display import show_inspection
    from meshloom.data.text.dataset.inspection import inspect_data

    section, context = _section(arguments or [])
    tokenizer = section.load_tokenizer(context)
    result = inspect_data(section.load(tokenizer, context), show)
    if as_json:
        print(json.dumps(result))
    else:
        show_inspection(result, tokenizer, Console())
    _warn(result["notes"])


def prepare(
    arguments: Arguments = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="A folder or URL for data.train's shards."),
    ] = None,
    overwrite: Overwrite = False,
    compression: Compression = None,
) -> None:
    """Tokenize ahead of training: into the cache, or into a shard folder of its own."""
    from meshloom.data.text.dataset.load import prepare as prepare_shards

    arguments = arguments or []
    # A recipe's `output` is its run folder, but on this command line it can mean only the shards.
    typed = [word.removeprefix("output=") for word in arguments if word.startswith("output=")]
    output = output or (typed[-1] if typed else None)
    section, context = _section(arguments)
    sources = section.sources(section.train, context)
    if output and len(sources) > 1:
        raise api.UserError(
            "data.train lists several sources, and a shard folder holds one. Prepare each into "
            "its own folder and list those, or leave out --output to fill the cache."
        )
    if not output and (overwrite or compression):
        raise api.UserError("--overwrite and --compression apply to a folder: add --output.")
    tokenizer = section.load_tokenizer(context)
    if output:
        corpus = prepare_shards(
            sources[0],
            tokenizer,
            output,
            overwrite=overwrite,
            compression=compression,
            workers=section.workers,
            progress=True,
        )
        corpora, notes = [corpus], corpus.notes
    else:
        data = section.load(tokenizer, context)
        corpora, notes = data.corpora, data.notes
    _warn(notes)
    for corpus in corpora:
        print(printable(f"{corpus.reader.url}: {len(corpus):,} examples, {corpus.tokens:,} tokens"))


def verify(
    folder: Annotated[str, typer.Argument(help="A shard folder or URL.")], as_json: AsJson = False
) -> None:
    """Check every shard. Exits with 2 if one is missing or damaged."""
    from meshloom.data.reading.verify import verify as verify_shards

    found = verify_shards(folder, verbose=not as_json)
    if as_json:
        print(json.dumps({"ok": found.ok, **dataclasses.asdict(found)}))
    elif found.ok:
        checked = "checksums" if found.kind == "meshloom" else f"the structure of {found.kind}"
        print(f"Sound: {found.shards:,} shards, {found.rows:,} samples ({checked} checked).")
    if not found.ok:
        count = f"{len(found.problems):,} of {found.shards:,} shards are missing or damaged:"
        raise api.UserError(printable("\n".join([count, *found.problems])))


def convert(
    source: Annotated[str, typer.Argument(help="LitData, Parquet or a shard folder.")],
    output: Annotated[str, typer.Argument(help="The shard folder or URL to write.")],
    chunk_bytes: Annotated[str, typer.Option(help="The size of a shard.")] = "64MB",
    compression: Compression = None,
    block_size: Annotated[
        int | None, typer.Option(min=1, help="Tokens in a sample, for LitData's token shards.")
    ] = None,
    allow_pickle: Annotated[
        bool, typer.Option("--allow-pickle", help="Unpickle samples, which can run code.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Copy a data set's samples, in order, into a shard folder."""
    from meshloom.data.writing.convert import convert as convert_shards

    rows = convert_shards(
        source,
        output,
        chunk_bytes=chunk_bytes,
        compression=compression,
        mode="overwrite" if overwrite else None,
        block_size=block_size,
        allow_pickle=allow_pickle,
    )
    print(printable(f"{public_url(output)}: {rows:,} samples"))


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove downloads, and tokens that no job is using.")
    ] = False,
) -> None:
    """Show where the cache is, and how much it holds."""
    from rich.filesize import decimal

    from meshloom.data.storage.cleanup import cache_usage, clear_cache

    if clear:
        print(f"Freed {decimal(clear_cache())}.")
    for folder, size in cache_usage().items():
        print(printable(f"{decimal(size):>10}  {folder}"))


def _section(arguments: list[str]) -> tuple[FileData, api.DataContext]:
    # A recipe must name a model, but here a tokenizer is enough.
    try:
        recipe = api.load_recipe(arguments)
    except api.UserError:
        recipe = api.load_recipe([*arguments, "model.source=unused"])
        if not recipe.model.tokenizer:
            raise
    if not isinstance(recipe.data, FileData):
        raise api.UserError(
            f"This command reads files, but data.type is {recipe.data.type!r}. Remove data.type."
        )
    return recipe.data, api.data_context(recipe)


def _warn(notes: Iterable[str]) -> None:
    for note in notes:
        print(printable(note), file=sys.stderr)
