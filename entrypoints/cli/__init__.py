"""The `gen-plugins` command."""

import sys
import warnings
from importlib import metadata
from typing import Annotated

import typer

from gen_plugins import GenPluginsError

from .bench import bench
from .build import build
from .doctor import doctor
from .eval import eval_command
from .info import info
from .remove import remove
from .search import search

app = typer.Typer(
    help="Build, inspect and search the tries that guide decoding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (build, remove, info, search, bench, doctor):
    app.command()(command)
app.command("eval")(eval_command)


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
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app()
    except GenPluginsError as error:
        sys.exit(f"error: {error}")
