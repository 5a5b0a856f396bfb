"""One item a line, alone or after its id."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gen_plugins.catalog.batch import Account, Batch, as_list, places
from gen_plugins.catalog.cells import shape_of
from gen_plugins.catalog.columns import choose
from gen_plugins.catalog.formats import json_files
from gen_plugins.catalog.formats.delimited import read_table, with_nulls
from gen_plugins.catalog.options import Options, RowOptions
from gen_plugins.catalog.source import Text, content_lines

# An object, a list of lists or objects, or a list that goes on in the next line.
_KEY = r'\{\s*+"(?:[^"\\\n]|\\.)*+"\s*+:'
_JSON = re.compile(rf"[\s\ufeff]*+(?:\[?\s*+{_KEY}|\[\s*+\[[^\[\]]*+\]\s*+,|\[ *+\n)")
# What the lines of another format look like, and the flag that reads it.
_LOOKALIKES = {
    r'".*"': "JSON; pass --format json",
    r".*::.*": "a table; pass --delimiter :: and --column",
    r"[^\t\x01]*+[\t\x01].*|[0-9]++[,;|].*|[^,;|]*+[,;|]\S.*": "a table; pass --column",
    r"\S++\s++(?:<\S*>|\[[0-9]++,.*\])": "an id and an item on each line; pass --format id-text",
}


def read(path: Path, options: Options, account: Account) -> Iterator[Batch]:
    """A file is read as lines, unless the options ask for columns."""
    text = Text(path, options.encoding)
    if isinstance(options, RowOptions) and not options.delimiter:
        name, lines = options.columns[0], _lines(text, options, account)
        return (replace(own, items=[{name: line} for line in as_list(own.items)]) for own in lines)
    if not options.wanted and not options.delimiter:
        return _lines(text, options, account)
    is_open = options.format is None and options.delimiter is None and options.header is None
    start = next(text.chunks(), "") if is_open else ""
    if _JSON.match(start) and "\t" not in start.partition("\n")[0]:
        return json_files.read(path, options, account)
    return read_table(path, options, account, "\t")


def read_with_ids(path: Path, options: Options, account: Account) -> Iterator[Batch]:
    """The first word of a line is the column `id`, and the rest the column `text`."""
    if options.id_column is None and not options.columns:
        options = replace(options, id_column="id")
    choice = choose(path, ["id", "text"], options)
    for lines in _lines(Text(path, options.encoding), options, account):
        pairs = [[*line.split(maxsplit=1), ""] for line in as_list(lines.items)]
        columns = [with_nulls([pair[at] for pair in pairs]) for at in range(2)]
        batch = choice.batch(columns.__getitem__, lines.place)
        batch.ids_are_untyped, batch.done = True, lines.done
        yield batch


def _lines(text: Text, options: Options, account: Account) -> Iterator[Batch]:
    for block, (numbers, lines) in enumerate(content_lines(text, options.comment, account)):
        if block == 0 and options.format is None and (other := _lookalike(lines[:100])):
            account.suspect(
                f"each line is read as one item, but the file looks like {other} to read it so, "
                "or --format text to keep the lines"
            )
        if block == 0 and options.header:
            account.header, numbers, lines = repr(lines[0]), numbers[1:], lines[1:]
        yield Batch(lines, places(text.path, "line", numbers), may_hold_header=True, done=text.done)


def _lookalike(lines: list[str]) -> str | None:
    """The format that these lines may really be in."""
    if _JSON.match("\n".join(lines)) or (len(lines) == 1 and re.match(r'\[\s*+".*",', lines[0])):
        return "JSON; pass --format json"
    texts = [line for line in lines if "\t" in line or shape_of(line) in ("text", "list")]
    for pattern, advice in _LOOKALIKES.items():
        if sum(bool(re.fullmatch(pattern, line[:1000])) for line in texts) > max(len(lines), 2) / 2:
            return advice
    return None
