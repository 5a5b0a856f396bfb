"""CSV and TSV. Every cell is text, so `007` and `NA` stay as they are."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from gen_plugins.catalog.batch import Account, Batch, in_batches, places
from gen_plugins.catalog.columns import choose
from gen_plugins.catalog.formats.layout import Layout, layout_of
from gen_plugins.catalog.formats.records import Records, records
from gen_plugins.catalog.limits import SAMPLE_ROWS
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import Text
from gen_plugins.errors import InputError


def read_csv(path: Path, options: Options, account: Account) -> Iterator[Batch]:
    return read_table(path, options, account, ",")


def read_tsv(path: Path, options: Options, account: Account) -> Iterator[Batch]:
    """Read a TSV. If only one column is wanted, commas are never taken for the delimiter."""
    if options.delimiter is None and set(options.wanted) <= {1, "1"}:
        options = replace(options, delimiter="\t")
    return read_table(path, options, account, "\t")


def read_table(path: Path, options: Options, account: Account, usual: str) -> Iterator[Batch]:
    """Read a table. `usual` is the delimiter of a file that shows none."""
    text = Text(path, options.encoding)
    lines = chain.from_iterable(text.blocks())
    sample: list[str] = []
    while not any(map(str.strip, sample[-SAMPLE_ROWS:])):
        if not (more := list(islice(lines, SAMPLE_ROWS))):
            return
        sample += more
    layout = layout_of(path, sample, options, account, usual)
    hint = f". It is split at {layout.delimiter!r}, which --delimiter changes"
    choice = choose(path, layout.names, options, hint=hint)
    body = islice(chain(sample, lines), layout.top - 1, None)
    split = layout.delimiter, options, account, layout.top
    rows = records(path, body, *split, one_column=layout.one_column)
    tidy = str.strip if choice.keys is None else str  # A prompt keeps its last space or newline.
    for kept in in_batches(_data_rows(path, rows, layout, account)):
        columns = {at: with_nulls([tidy(cells[at]) for _, cells in kept]) for at in choice.used}
        batch = choice.batch(columns.__getitem__, places(path, "line", [n for n, _ in kept]))
        batch.ids_are_untyped, batch.delimiter, batch.done = True, layout.delimiter, text.done
        batch.may_hold_header = layout.header is None
        yield batch


def with_nulls(cells: list[str]) -> list[str]:
    """Hive, MySQL and PostgreSQL write \\N for an empty cell."""
    return ["" if cell == "\\N" else cell for cell in cells] if "\\N" in cells else cells


def _data_rows(path: Path, rows: Records, layout: Layout, account: Account) -> Records:
    """Leave out the header, titles and empty rows, and hold the rest to the table's width."""
    width, named = layout.width, len(layout.names)
    # A repeated header is skipped, except in a single column, where it could be an item.
    header = layout.header if named > 1 else None
    fewest = named if header is None else 2  # Some programs leave out a row's last empty cells.
    for row in rows:
        line, cells = row
        if line == layout.header_line:
            account.header = ", ".join(map(repr, layout.names))
        elif cells == header or not (cells[0].strip() or "".join(cells).strip()):
            account.skipped += 1
        elif line < layout.header_line:
            account.leave_out([layout.delimiter.join(cells)], "above the header")
        elif len(cells) == width:
            yield row
        elif fewest <= len(cells) < width or (
            layout.is_full and len(cells) > width and not "".join(cells[width:]).strip()
        ):
            yield line, cells + [""] * width
        else:
            other = "id-text" if layout.delimiter == " " else "text"
            raise InputError(
                f"{path}, line {line}: {layout.delimiter.join(cells)!r:.80} has {len(cells)} "
                f"cells, where the table has {width}. Quote any cell that holds "
                f"{layout.delimiter!r}, name another --delimiter, or read lines: --format {other}"
            )
