"""`gen-plugins remove`: drops items from a trie file."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from gen_plugins.catalog.batch import Account, as_list, shortened
from gen_plugins.catalog.columns import MissingColumns
from gen_plugins.catalog.formats.layout import HeaderQuestion
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.readers import batches
from gen_plugins.errors import InputError
from gen_plugins.rows.ids import INTEGER, as_ids
from gen_plugins.trie.facts import schema_of
from gen_plugins.trie.trie import Trie, from_view, item_count, record_of, view_of

from . import flags
from .writing import changing, check_output, echo, print_summary

_MOST_NAMED = 100  # Of the ids that the trie lacks. The others are counted.


def remove(
    trie: Annotated[Path, typer.Argument(help="The trie file.")],
    ids: Annotated[Path, typer.Argument(help="The ids: one on each line, or any catalog file.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The trie file to write. Default: replace TRIE."),
    ] = None,
    *,
    id_column: Annotated[
        str | None, typer.Option(help="The column of ids. Default: the build's, or the only one.")
    ] = None,
    format: flags.Format = None,
    encoding: flags.Encoding = None,
    delimiter: flags.Delimiter = None,
    header: flags.Header = None,
) -> None:
    """Remove the items with some ids from a trie. Ids that it lacks are named, and passed over."""
    check_output(target := output or trie, ids, "the list of ids")
    options = Options(format=format, encoding=encoding, delimiter=delimiter, header=header)
    with changing(target):
        view = view_of(old := Trie.load(trie))
        names = _read_ids(ids, old, replace(options, column=() if id_column is None else id_column))
        wanted = as_ids(list(dict.fromkeys(names)))
        gone, unknown = view.named(wanted), wanted.tolist(view.unknown(wanted))
        if len(gone) == view.count:
            raise InputError(f"{ids} names every item of {trie}, and a trie needs at least one")
        new = from_view(view.without(gone))
        if is_written := bool(len(gone) or output):
            new.save(target)
        size = target.stat().st_size
    if unknown:
        named = ", ".join(map(shortened, unknown[:_MOST_NAMED]))
        more = f" and {len(unknown) - _MOST_NAMED:,} more" * (len(unknown) > _MOST_NAMED)
        echo(f"warning: {ids}: the trie has no item {named}{more}", err=True)
    summary = {
        "removed": f"{len(gone):,}",
        "unknown ids": f"{len(unknown):,}",
        "items": f"{item_count(new):,}",
        "size": filesize.decimal(size),
    }
    print_summary(f"Wrote {target}" if is_written else f"Left {target} as it was", summary.items())


def _read_ids(path: Path, trie: Trie, options: Options) -> list[str]:
    """The ids in a file, each as the trie writes it."""
    names, record, account = None, record_of(trie), Account()
    built = record.options.id_column if record else None
    if not options.columns and isinstance(built, str) and not built.isdecimal():
        with suppress(MissingColumns):
            names = _column(path, replace(options, column=built), Account())
    names = _column(path, options, account) if names is None else names
    # A CSV of one column may be named .txt, and then keeps its quotes.
    names = [n[1:-1] if re.fullmatch('".+"', n) and not trie.sequences(n) else n for n in names]
    if schema_of(trie)["id_type"] == "int":  # pandas writes 17.0 in a column that had a gap.
        names = [name.removesuffix(".0") for name in names]
        are_no_ids = not any(map(INTEGER.fullmatch, names))
    else:
        are_no_ids = "a table" in account.doubt and not any(map(trie.sequences, names))
    if names and are_no_ids:
        raise InputError(
            f"{path} does not list ids such as the trie has: its first is {names[0]!r:.60}. "
            "Name the column of ids with --id-column"
        )
    return names


def _column(path: Path, options: Options, account: Account) -> list[str]:
    names: list[str] = []
    try:
        for batch in batches(path, options, account, usual="text"):
            cells = as_list(batch.items if options.columns or batch.ids is None else batch.ids)
            for row, cell in enumerate(cells):
                if isinstance(cell, list | dict):
                    raise InputError(f"{batch.place(row)}: {cell!r:.60} is no id. Pass --column")
            names += [str(cell) for cell in cells if cell not in (None, "") and cell == cell]
    except HeaderQuestion:  # A header that is read as an id is unknown, and does no harm.
        return _column(path, replace(options, header=False), account)
    except InputError as error:  # The readers take the ids for items, and name that flag.
        message = re.sub("the items with --column,.*? own", "the ids with --column", str(error))
        error.args = (message.replace("--column", "--id-column"),)
        raise
    return names
