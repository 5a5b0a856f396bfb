"""`gen-plugins build`: from a catalog file to a trie file."""

import re
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich import filesize

from gen_plugins.catalog.collect import Catalog, read_catalog
from gen_plugins.catalog.columns import MissingColumns
from gen_plugins.catalog.options import IdType, Options, flag
from gen_plugins.errors import InputError
from gen_plugins.progress import Report, progress_bar
from gen_plugins.rows.encoder import Encoder
from gen_plugins.trie.facts import schema_of
from gen_plugins.trie.trie import Trie, build_trie, item_count

from .flags import integers
from .output import listed
from .writing import changing, check_output, echo, print_summary

_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}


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
        typer.Option(help="A trie to add the items to. They replace those with their ids."),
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
    prefix: Annotated[str | None, _tokens("Text before each item.", "TEXT")] = None,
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
    given = dict(locals())
    for name in "list_separator", "delimiter", "prefix", "suffix":
        given[name] = given[name] and _unescaped(given[name])
    for name in "offsets", "prefix_ids", "suffix_ids":
        given[name] = integers(given[name], flag(name))
    options = Options.among(
        given | {"prefix": given["prefix"] or "", "suffix": given["suffix"] or ""}
    )
    if (output := output or onto) is None:
        raise typer.BadParameter("name the trie file to write", param_hint="'--output' / '-o'")
    check_output(output, catalog, "the catalog")
    with ExitStack() as stack:
        if onto is not None:  # From before the old trie is read.
            stack.enter_context(changing(output))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        report = stack.enter_context(progress_bar(shown=True))
        old = None if onto is None else Trie.load(onto)
        rows = (
            read_catalog(catalog, tokenizer, options, report)
            if old is None
            else _read_for(old, catalog, tokenizer, options, report)
        )
        trie = new = build_trie(rows, report)
        if old is None:
            stack.enter_context(changing(output))
        else:
            report("Merging", None)
            trie = old.merge(new, tokenizer=rows.encoder)
        report("Writing", None)
        trie.save(output)
    account = rows.account
    for message in [*(warning.message for warning in caught), *filter(None, [account.doubt])]:
        echo(f"warning: {catalog}: {message}", err=True)
    summary = {
        "first item": account.first,
        **({"header": account.header[:200]} if account.header else {}),
        "rows read": f"{len(rows.sequences) + account.skipped:,}",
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
            summary["null in new"] = ", ".join(absent)
    if kinds := schema_of(trie)["attributes"]:
        summary["attributes"] = listed(kinds)
    if account.multiline:
        summary["line breaks"] = f"in {account.multiline:,} of the items; look for stray quotes"
    shown = [*summary.items(), *(("left out", line) for line in account.left_out)]
    print_summary(f"Wrote {output}", shown)


def _read_for(
    old: Trie, path: Path, tokenizer: str | None, options: Options, report: Report
) -> Catalog:
    """Reads the ids and the attributes as `old` has them, unless the options say otherwise."""
    id_type, kinds = schema_of(old)["id_type"], schema_of(old)["attributes"]
    id_type = options.id_type or (id_type if id_type in get_args(IdType) else None)
    texts = [name for name, kind in kinds.items() if kind == "string"]
    encoder = None if tokenizer is None else Encoder(tokenizer, options.revision)
    wanted, revision = options.attributes or list(kinds), None if encoder else options.revision
    while True:
        try:
            own = replace(options, id_type=id_type, attribute=wanted, revision=revision)
            rows = read_catalog(path, encoder, own, report, texts)
            break
        except MissingColumns as error:  # The merge gives nulls for an attribute that is not read.
            if options.attributes or not set(wanted) & set(error.columns):
                raise
            wanted = [name for name in wanted if name not in error.columns]
    if rows.is_numbered:
        raise InputError(
            f"{path} has no ids, so its row numbers would replace the first items of the trie. "
            "Name a column of ids with --id-column"
        )
    return rows


def _unescaped(text: str) -> str:
    return re.sub(r"\\[nt\\]", lambda escape: _ESCAPES[escape[0]], text)
