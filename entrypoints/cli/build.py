# ruff: noqa: B008
"""`gen-plugins build`: from a catalog file to a trie file."""

import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize

from gen_plugins.catalog.collect import read_catalog
from gen_plugins.catalog.options import Options, flag
from gen_plugins.progress import progress_bar
from gen_plugins.trie.facts import schema_of
from gen_plugins.trie.trie import Trie, build_trie, item_count
from gen_plugins.trie.update import update

from .flags import integers, unescaped
from .output import listed
from .writing import changing, check_output, echo, print_summary


def _option(panel: str, help: str, metavar: str | None = None, *, names: str = "") -> Any:
    """An option that is None unless it is given. Only a switch needs its `names`."""
    return typer.Option(None, *names.split(), help=help, metavar=metavar, rich_help_panel=panel)


_file, _tokens = partial(_option, "Reading the file"), partial(_option, "Making tokens")


def build(
    catalog: Annotated[
        Path,
        typer.Argument(help="Text, CSV, Parquet, Arrow, JSON or arrays; or a folder of Parquet."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The trie file to write. Default: that of --onto."),
    ] = None,
    *,
    onto: Annotated[
        Path | None,
        typer.Option(help="A trie to update as it was built. Items replace those with their ids."),
    ] = None,
    tokenizer: str | None = _tokens(
        "The model's tokenizer: a Hub name, a folder or a file.", "NAME"
    ),
    revision: str | None = _tokens("Of --tokenizer, on the Hub.", "NAME"),
    column: list[str] | None = _file(
        "The items' column, by name or number from 1. Repeat for a column a level."
    ),
    id_column: str | None = _file("The column of item ids."),
    id_type: str | None = _file("The type of every id.", "int|text"),
    attribute: list[str] | None = _file(
        "A column to filter or boost by. Repeat for more. NAME=3 names column 3."
    ),
    aliases: list[str] | None = _file("A column of more names for the row's id. Repeat for more."),
    date_format: str | None = _file("How dates are written, such as %d/%m/%Y.", "TEXT"),
    decimal: str | None = _file("The decimal mark of a table's numbers.", ".|,"),
    list_separator: str | None = _file("What stands between the entries of an attribute.", "TEXT"),
    header: bool | None = _file("Whether a table has a header.", names="--header/--no-header"),
    delimiter: str | None = _file("What separates cells.", "TEXT"),
    escape: bool | None = _file(
        "Whether a backslash escapes a quote.", names="--escape/--no-escape"
    ),
    comment: str | None = _file("What starts a line to leave out.", "TEXT"),
    encoding: str | None = _file("For text that is not Unicode, such as cp1252."),
    transpose: bool | None = _file(
        "Whether an array is levels x items.", names="--transpose/--no-transpose"
    ),
    skip_empty: bool | None = _file(
        "Leave out rows that have no item or no id.", names="--skip-empty"
    ),
    skip_unknown: bool | None = _file(
        "Leave out items with a character that the tokenizer lacks.", names="--skip-unknown"
    ),
    format: str | None = _file("The reader, if not the extension's."),
    kind: str | None = _tokens("What the items are.", "text|tokens|ids"),
    padding: str | None = _tokens("What fills up shorter items, such as -1.", "N|nan|TOKEN"),
    template: list[str] | None = _tokens(
        "A code's token, such as '<s_{level}_{code}>'. Repeat for one a level.", "TEXT"
    ),
    offsets: str | None = _tokens("What to add to each level's codes.", "N,N"),
    prefix: list[str] | None = _tokens("Text before each item. Repeat for more spellings.", "TEXT"),
    suffix: str | None = _tokens(r"Text after each item; \n is a newline.", "TEXT"),
    mid_text: bool | None = _tokens(
        "Add no space before an item, as Llama 2's would.", names="--mid-text"
    ),
    prefix_ids: str | None = _tokens("Token ids before each item.", "N,N"),
    suffix_ids: str | None = _tokens("Token ids after each item.", "N,N"),
) -> None:
    """Build a trie from a catalog."""
    given = {name: value for name, value in locals().items() if name in vars(Options())}
    for name in "list_separator", "delimiter", "suffix":
        given[name] = given[name] and unescaped(given[name])
    for name in "offsets", "prefix_ids", "suffix_ids":
        given[name] = None if given[name] is None else integers(given[name], flag(name))
    given["prefix"] = prefix and list(map(unescaped, prefix))
    for name in "skip_empty", "skip_unknown", "mid_text":  # For these, False means "not given".
        given[name] = given[name] or None
    given = {name: value for name, value in given.items() if value not in (None, [])}
    options = Options(**given)
    if (output := output or onto) is None:
        raise typer.BadParameter("name the trie file to write", param_hint="'--output' / '-o'")
    check_output(output, catalog, "the catalog")
    with ExitStack() as stack:
        if onto is not None:  # From before the old trie is read.
            stack.enter_context(changing(output))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        report = stack.enter_context(progress_bar(shown=True))
        old = None if onto is None else Trie.load(onto)
        if old is None:
            rows = read_catalog(catalog, tokenizer, options, report)
            trie = new = build_trie(rows, report)
            stack.enter_context(changing(output))
        else:
            trie, new, rows = update(old, catalog, tokenizer, given, report)
        report("Writing", None)
        trie.save(output)
    account = rows.account
    for message in [*(warning.message for warning in caught), *filter(None, [account.doubt])]:
        echo(f"warning: {catalog}: {message}", err=True)
    summary = {
        "first item": account.first,
        **({"header": account.header[:200]} if account.header else {}),
        "rows read": f"{len(rows.sequences) - account.added + account.skipped:,}",
        **({"more names": f"{account.added:,}"} if account.added else {}),
        "names in all" if account.added else "items": f"{item_count(trie):,}",
        "duplicates": f"{len(rows.sequences) - item_count(new):,}",
        "collisions": f"{item_count(trie) - len(trie):,}",
        "skipped rows": f"{account.skipped:,}",
        "size": filesize.decimal(output.stat().st_size),
    }
    if old is not None:
        replaced = item_count(old) + item_count(new) - item_count(trie)
        summary["merged"] = f"{item_count(new):,} items in, {replaced:,} out"
        if absent := [name for name in schema_of(old)["attributes"] if name not in rows.attributes]:
            summary["not in file"] = ", ".join(absent) + " (a replaced id keeps its value)"
    if kinds := schema_of(trie)["attributes"]:
        summary["attributes"] = listed(kinds)
    if account.multiline:
        summary["line breaks"] = f"in {account.multiline:,} of the items; look for stray quotes"
    shown = [*summary.items(), *(("left out", line) for line in account.left_out)]
    print_summary(f"Wrote {output}", shown)
