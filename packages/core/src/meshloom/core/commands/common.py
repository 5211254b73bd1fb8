"""What several commands declare alike."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from meshloom.core import api

RecipeArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE] [key=value]...", help="A recipe file, then keys to set."),
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run folder or a checkpoint.")]
Nproc = Annotated[int, typer.Option(min=1, help="Ranks on this host.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DtypeOption = Annotated[
    api.ExportDtype,
    typer.Option(help="auto: the source's dtype if that loses nothing, else float32."),
]
ShardSize = Annotated[str, typer.Option(help="The largest weights file.")]


def command(summary: str, *functions: Callable[..., Any]) -> type[api.Command]:
    """Return the plugin for one function, or for a group with a subcommand for each function."""

    class BuiltinCommand(api.Command):
        __doc__ = summary

        def build(self) -> typer.Typer:
            app = typer.Typer(
                help=summary if len(functions) > 1 else None,
                add_completion=False,
                pretty_exceptions_enable=False,
                rich_markup_mode=None,
            )
            for function in functions:
                app.command(function.__name__.strip("_"))(function)
            return app

    return BuiltinCommand
