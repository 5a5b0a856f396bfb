"""The `gen-plugins` command."""

import sys

import typer
from gen_plugins.entrypoints.cli.build import build
from gen_plugins.entrypoints.cli.doctor import doctor
from gen_plugins.entrypoints.cli.info import info
from gen_plugins.entrypoints.cli.search import search

from gen_plugins import GenPluginsError

app = typer.Typer(
    help="Build, inspect and search the tries that guide decoding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (build, info, search, doctor):
    app.command()(command)


def main() -> None:
    try:
        app()
    except GenPluginsError as error:
        sys.exit(f"error: {error}")
