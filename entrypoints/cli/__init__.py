"""The `gen-plugins` command."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from gen_plugins import GenPluginsError

from .build import build
from .doctor import doctor
from .info import info
from .search import search

app = typer.Typer(
    help="Build, inspect and search the tries that guide decoding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (build, info, search, doctor):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print("gen-plugins", metadata.version("gen-plugins"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except GenPluginsError as error:
        sys.exit(f"error: {error}")
