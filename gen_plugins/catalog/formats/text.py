"""One item a line, alone or after its id."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gen_plugins.catalog.batch import Batch, as_list, places
from gen_plugins.catalog.columns import choose
from gen_plugins.catalog.formats import json_files
from gen_plugins.catalog.formats.delimited import id_text_advice, read_table, with_nulls
from gen_plugins.catalog.formats.layout import SAMPLE_LINES, may_be_numbered, splits_evenly
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import Text
from gen_plugins.errors import InputError

# An object, a list of lists or objects, or a list that goes on in the next line.
_KEY = r'\{\s*+"(?:[^"\\\n]|\\.)*+"\s*+:'
_JSON = re.compile(rf"[\s\ufeff]*+(?:\[?\s*+{_KEY}|\[\s*+\[[^\[\]]*+\]\s*+,|\[ *+\n)")
_NAMES = {"\t": "tabs", " ": "a space"}


def read(path: Path, options: Options) -> Iterator[Batch]:
    """Many tables and JSON files are saved as .txt, or with no extension."""
    is_open = options.format is None and options.delimiter is None and options.header is None
    if is_open and _JSON.match(next(Text(path, options.encoding).chunks(), "")):
        return json_files.read(path, options)
    if options.wanted or options.delimiter:
        return read_table(path, options, "\t")
    return _lines(path, options)


def read_with_ids(path: Path, options: Options) -> Iterator[Batch]:
    """The first word of a line is the column `id`, and the rest the column `text`."""
    if options.id_column is None and not options.columns:
        options = replace(options, id_column="id")
    choice = choose(path, ["id", "text"], options)
    for lines in _lines(path, options):
        pairs = [[*line.split(maxsplit=1), "", ""] for line in as_list(lines.items)]
        columns = [with_nulls([pair[at] for pair in pairs]) for at in range(2)]
        batch = choice.batch(columns.__getitem__, lines.place)
        batch.ids_are_untyped, batch.skipped, batch.done = True, lines.skipped, lines.done
        yield batch


def _lines(path: Path, options: Options) -> Iterator[Batch]:
    text, first, at_top = Text(path, options.encoding), 1, True
    for lines in text.blocks(options.comment):
        items = list(map(str.strip, lines))
        numbers: Sequence[int] = range(first, first := first + len(lines))
        if not all(items):
            numbers = [number for number, item in zip(numbers, items, strict=True) if item]
            items = list(filter(None, items))
        if at_top and items:
            at_top = False
            if options.format is None:
                _refuse_a_table(path, items[:SAMPLE_LINES], numbers[0], options)
            if options.header:
                items, numbers = items[1:], numbers[1:]
        skipped = len(lines) - len(items)
        yield Batch(
            with_nulls(items), places(path, "line", numbers), skipped=skipped, done=text.done
        )


def _refuse_a_table(path: Path, lines: list[str], first: int, options: Options) -> None:
    as_lines = "take whole lines as the items with --format text"
    if delimiter := splits_evenly(path, lines, options):
        raise InputError(
            f"{path} has columns separated by {_NAMES.get(delimiter, repr(delimiter))}. Pick one "
            f"with --column and a name or a number from 1, or {as_lines}"
            + id_text_advice(delimiter)
        )
    if options.header is None and may_be_numbered(lines[:1], [[line] for line in lines[1:]]):
        raise InputError(f"{path}, line {first}: is '0' a header? Say with --header or --no-header")
    if len(lines) > 1 and all(line[0] == line[-1] == '"' for line in lines):
        raise InputError(
            f"{path}: every line is in quotes. To leave them out, pass --format jsonl or "
            f"--format csv; or {as_lines}"
        )
