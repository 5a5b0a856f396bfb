"""One item a line."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gen_plugins.catalog.batch import Batch, places
from gen_plugins.catalog.formats.delimited import read_table
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import Text
from gen_plugins.errors import InputError


def read(path: Path, options: Options) -> Iterator[Batch]:
    """Asking for a column makes the file a table, since many are saved as .txt."""
    if options.wanted or options.delimiter:
        return read_table(path, options, "\t")
    return _lines(path, options)


def _lines(path: Path, options: Options) -> Iterator[Batch]:
    text, first, at_top = Text(path, options.encoding), 1, True
    for lines in text.blocks():
        items = list(map(str.strip, lines))
        numbers: Sequence[int] = range(first, first := first + len(lines))
        if not all(items):
            numbers = [number for number, item in zip(numbers, items, strict=True) if item]
            items = list(filter(None, items))
        if at_top and items:
            at_top = False
            if options.format is None and sum("\t" in item for item in items) > len(items) / 2:
                raise InputError(
                    f"{path} has columns separated by tabs. Pick one with --column and a name or a "
                    "number from 1, or take whole lines as the items with --format text"
                )
            if options.header:
                items, numbers = items[1:], numbers[1:]
        skipped = len(lines) - len(items)
        yield Batch(items, places(path, "line", numbers), skipped=skipped, done=text.done)
