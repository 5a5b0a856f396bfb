"""`gen-plugins remove`: drops items from a trie file."""

from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from gen_plugins.catalog.batch import Account, shortened
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import Text, content_lines
from gen_plugins.errors import InputError
from gen_plugins.rows.ids import as_ids
from gen_plugins.trie.facts import schema_of
from gen_plugins.trie.trie import Trie, from_view, item_count, view_of

from .writing import changing, check_output, echo, print_summary

_MOST_NAMED = 100  # Of the ids that the trie lacks. The others are counted.


def remove(
    trie: Annotated[Path, typer.Argument(help="The trie file.")],
    ids: Annotated[Path, typer.Argument(help="A text file with one item id on each line.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The trie file to write. Default: replace TRIE."),
    ] = None,
    *,
    encoding: Annotated[
        str | None, typer.Option(help="For text that is not Unicode, such as cp1252.")
    ] = None,
) -> None:
    """Remove the items with some ids from a trie. Ids that it lacks are named, and passed over."""
    check_output(target := output or trie, ids, "the list of ids")
    text = Text(ids, Options(encoding=encoding).encoding)
    names = [line for _, lines in content_lines(text, None, Account()) for line in lines]
    with changing(target):
        view = view_of(old := Trie.load(trie))
        if schema_of(old)["id_type"] == "int":  # pandas writes 17.0 in a column that had a gap.
            names = [name.removesuffix(".0") for name in names]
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
