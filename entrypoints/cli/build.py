"""`gen-plugins build`: from a catalog file to a trie file."""

import warnings
from contextlib import ExitStack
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

_EITHER_WAY = ("header", "escape", "transpose")  # For other flags, False means "not given".


def _file(help: str, *names: str, metavar: str | None = None) -> Any:
    panel = "Reading the file"
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


def _tokens(help: str, metavar: str | None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Making tokens")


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
    tokenizer: Annotated[
        str | None, _tokens("The model's tokenizer: a Hub name, a folder or a file.", "NAME")
    ] = None,
    revision: Annotated[str | None, _tokens("Of --tokenizer, on the Hub.", "NAME")] = None,
    column: Annotated[
        list[str] | None,
        _file("The items' column, by name or number from 1. Repeat for a column a level."),
    ] = None,
    id_column: Annotated[str | None, _file("The column of item ids.")] = None,
    id_type: Annotated[str | None, _file("The type of every id.", metavar="int|text")] = None,
    attribute: Annotated[
        list[str] | None,
        _file("A column to filter or boost by. Repeat for more. NAME=3 names column 3."),
    ] = None,
    aliases: Annotated[
        list[str] | None, _file("A column of more names for the row's id. Repeat for more.")
    ] = None,
    date_format: Annotated[
        str | None, _file("How dates are written, such as %d/%m/%Y.", metavar="TEXT")
    ] = None,
    decimal: Annotated[
        str | None, _file("The decimal mark of a table's numbers.", metavar=".|,")
    ] = None,
    list_separator: Annotated[
        str | None, _file("What stands between the entries of an attribute.", metavar="TEXT")
    ] = None,
    header: Annotated[
        bool | None, _file("Whether a table has a header.", "--header/--no-header")
    ] = None,
    delimiter: Annotated[str | None, _file("What separates cells.", metavar="TEXT")] = None,
    escape: Annotated[
        bool | None, _file("Whether a backslash escapes a quote.", "--escape/--no-escape")
    ] = None,
    comment: Annotated[
        str | None, _file("What starts a line to leave out.", metavar="TEXT")
    ] = None,
    encoding: Annotated[str | None, _file("For text that is not Unicode, such as cp1252.")] = None,
    transpose: Annotated[
        bool | None, _file("Whether an array is levels x items.", "--transpose/--no-transpose")
    ] = None,
    skip_empty: Annotated[
        bool, _file("Leave out rows that have no item or no id.", "--skip-empty")
    ] = False,
    skip_unknown: Annotated[
        bool, _file("Leave out items with a character that the tokenizer lacks.", "--skip-unknown")
    ] = False,
    format: Annotated[str | None, _file("The reader, if not the extension's.")] = None,
    kind: Annotated[str | None, _tokens("What the items are.", "text|tokens|ids")] = None,
    padding: Annotated[
        str | None, _tokens("What fills up shorter items, such as -1.", "N|nan|TOKEN")
    ] = None,
    template: Annotated[
        list[str] | None,
        _tokens("A code's token, such as '<s_{level}_{code}>'. Repeat for one a level.", "TEXT"),
    ] = None,
    offsets: Annotated[str | None, _tokens("What to add to each level's codes.", "N,N")] = None,
    prefix: Annotated[
        list[str] | None, _tokens("Text before each item. Repeat for more spellings.", "TEXT")
    ] = None,
    suffix: Annotated[
        str | None, _tokens(r"Text after each item; \n is a newline.", "TEXT")
    ] = None,
    mid_text: Annotated[
        bool, _tokens("Add no space before an item, as Llama 2's would.", None, "--mid-text")
    ] = False,
    prefix_ids: Annotated[str | None, _tokens("Token ids before each item.", "N,N")] = None,
    suffix_ids: Annotated[str | None, _tokens("Token ids after each item.", "N,N")] = None,
) -> None:
    """Build a trie from a catalog."""
    given = {name: value for name, value in locals().items() if name in vars(Options())}
    for name in "list_separator", "delimiter", "suffix":
        given[name] = given[name] and unescaped(given[name])
    for name in "offsets", "prefix_ids", "suffix_ids":
        given[name] = None if given[name] is None else integers(given[name], flag(name))
    given["prefix"] = prefix and list(map(unescaped, prefix))
    given = {
        n: v
        for n, v in given.items()
        if v not in (None, []) and (v is not False or n in _EITHER_WAY)
    }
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
        "items": f"{item_count(trie):,}",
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
