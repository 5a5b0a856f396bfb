"""JSON and JSON Lines."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gen_plugins.catalog.batch import Batch, places
from gen_plugins.catalog.cells import shape_of
from gen_plugins.catalog.columns import choose
from gen_plugins.catalog.formats.json_objects import (
    has_columns,
    is_keyed_by_item,
    is_one_item,
    wrapped_rows,
)
from gen_plugins.catalog.formats.json_stream import JsonStream
from gen_plugins.catalog.limits import BATCH_ROWS
from gen_plugins.catalog.options import Options
from gen_plugins.catalog.source import Text
from gen_plugins.errors import InputError
from gen_plugins.rows.sequences import Place


def read_lines(path: Path, options: Options) -> Iterator[Batch]:
    text, table, first = Text(path, options.encoding), _Table(path, options), 1
    for lines in text.blocks(options.comment):
        numbers = [number for number, line in enumerate(lines, first) if line.strip()]
        values = [_parse(path, number, lines[number - first]) for number in numbers]
        batch = table.batch(values, places(path, "line", numbers))
        batch.skipped, batch.done = len(lines) - len(values), text.done
        first += len(lines)
        yield batch


def _parse(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"{path}, line {number}: {line!r:.60} is not valid JSON: "
            f"{getattr(error, 'msg', error)}. If the file is one value, pass --format json"
        ) from None


def read(path: Path, options: Options) -> Iterator[Batch]:
    is_lines = options.comment or _is_json_lines(Text(path, options.encoding))
    text = Text(path, options.encoding)
    stream = JsonStream(
        text, lambda key, first: bool(options.wanted) or key == "index" or not is_one_item(first)
    )
    if options.transpose and (is_lines or stream.peek() != "{"):
        raise InputError(f"{path} is a list of rows, to which --transpose does not apply")
    if is_lines:
        yield from read_lines(path, options)
        return
    if opener := stream.peek():
        parts = _parts(stream.entries())
        for batch in (_list if opener == "[" else _object)(path, parts, options):
            batch.done = text.done
            yield batch


def _is_json_lines(text: Text) -> bool:
    """Many tools write JSON Lines into a .json file."""
    first, _, rest = next(text.chunks(), "").lstrip("\ufeff \t\n").partition("\n")
    try:
        return bool(rest.strip("\x1a \t\n")) and json.loads(first) is not None
    except (RecursionError, ValueError):
        return False


def _parts(values: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(values, BATCH_ROWS)), [])


def _list(path: Path, parts: Iterator[list[Any]], options: Options) -> Iterator[Batch]:
    table, first = _Table(path, options), 0
    for values in parts:
        yield table.batch(values, places(path, "row", range(first, first := first + len(values))))


def _object(path: Path, parts: Iterator[list[Any]], options: Options) -> Iterator[Batch]:
    if not (pairs := next(parts, None)):
        return
    if (rows := wrapped_rows(path, pairs, options)) is not None:
        yield from _list(path, _parts(iter(rows)), options)
        return
    key, value = pairs[0]
    chooses = has_columns(path, key, value, options)
    keyed_by_item = not chooses and is_keyed_by_item(path, pairs, options)
    fields = options if options.id_column != "key" else replace(options, id_column=None)
    table = _Table(path, fields if chooses else Options())
    for part in chain([pairs], parts):
        if keyed_by_item:
            yield _keyed_by_item(path, part, options)
            continue
        keys, values = map(list, zip(*part, strict=True))
        batch = table.batch(values, places(path, "key", keys))
        if batch.ids is None:
            batch.ids, batch.ids_are_untyped = keys, True
        yield batch


def _keyed_by_item(path: Path, pairs: list[tuple[str, Any]], options: Options) -> Batch:
    """A key's value is the id of its item, or a list of the ids of all that share it."""
    keys, ids = [], []
    for key, value in pairs:
        shared = value if isinstance(value, list) else [value]
        keys += [key] * len(shared)
        ids += shared
    # As a key, "3,200,41" is the only way to write a list.
    listed = options.kind != "text" and all(shape_of(key) == "numbers" for key in keys[:10])
    items = [f"[{key}]" for key in keys] if listed else keys
    skipped = sum(value == [] for _, value in pairs)
    return Batch(items, places(path, "key", keys), ids, skipped=skipped)


class _Table:
    """Takes the chosen fields from objects. Any other value is the item itself."""

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options
        self._names: list[str] | None = None

    def batch(self, values: list[Any], place: Place) -> Batch:
        if not values:
            return Batch([], place)
        if self._names is None:
            objects = (value for value in values if isinstance(value, dict))
            self._names = list(dict.fromkeys(chain.from_iterable(objects)))
        if not self._names and not self._options.wanted:
            return Batch(values, place)
        kind = dict if self._names else list
        for row, value in enumerate(values):
            if not isinstance(value, kind):
                raise InputError(f"{place(row)}: {value!r:.60} has no columns to choose from")
        names = self._names
        if names:
            choice = choose(self._path, names, self._options)
            return choice.batch(lambda at: [value.get(names[at]) for value in values], place)
        choice = choose(self._path, [None] * max(map(len, values)), self._options)
        return choice.batch(lambda at: [_at(value, at) for value in values], place)


def _at(values: Sequence[Any], at: int) -> Any:
    return values[at] if at < len(values) else None
